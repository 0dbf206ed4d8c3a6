//! Counters, in the text format of Prometheus.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use emelex_engine::Completion;

#[derive(Default)]
pub(crate) struct Metrics {
    pub started: Counter,
    pub completed: Counter,
    pub abandoned: Counter,
    pub failed: Counter,
    pub refused: Counter,
    prompt_tokens: Counter,
    cached_tokens: Counter,
    completion_tokens: Counter,
    proposed_tokens: Counter,
    accepted_tokens: Counter,
    queue_micros: Counter,
    prefill_micros: Counter,
    decode_micros: Counter,
}

#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    fn get(&self) -> f64 {
        self.0.load(Relaxed) as f64
    }
}

impl Metrics {
    pub fn complete(&self, Completion { usage, timings, drafts, .. }: &Completion) {
        self.completed.add(1);
        self.prompt_tokens.add(usage.prompt_tokens as u64);
        self.cached_tokens.add(usage.cached_tokens as u64);
        self.completion_tokens.add(usage.completion_tokens as u64);
        self.proposed_tokens.add(drafts.proposed as u64);
        self.accepted_tokens.add(drafts.accepted as u64);
        self.queue_micros.add((timings.started - timings.submitted).as_micros() as u64);
        self.prefill_micros.add(timings.prefill().as_micros() as u64);
        self.decode_micros.add(timings.decode().as_micros() as u64);
    }

    pub fn render(&self, models_loaded: usize) -> String {
        let ended = self.completed.get() + self.abandoned.get() + self.failed.get();
        let seconds = |micros: &Counter| micros.get() / 1e6;
        let rows = [
            ("models_loaded", "Models in memory", models_loaded as f64),
            ("requests_active", "Requests queued or running", self.started.get() - ended),
            ("requests_completed_total", "Requests answered", self.completed.get()),
            ("requests_abandoned_total", "Requests whose client left", self.abandoned.get()),
            ("requests_failed_total", "Requests that failed once queued", self.failed.get()),
            ("requests_refused_total", "Responses with an error status", self.refused.get()),
            ("prompt_tokens_total", "Prompt tokens, cached or not", self.prompt_tokens.get()),
            ("cached_tokens_total", "Prompt tokens from the cache", self.cached_tokens.get()),
            ("completion_tokens_total", "Tokens written", self.completion_tokens.get()),
            ("draft_tokens_total", "Tokens guessed ahead", self.proposed_tokens.get()),
            ("draft_accepted_total", "Guessed tokens that were right", self.accepted_tokens.get()),
            ("queue_seconds_total", "Time spent waiting", seconds(&self.queue_micros)),
            ("prefill_seconds_total", "Time spent on prompts", seconds(&self.prefill_micros)),
            ("decode_seconds_total", "Time spent on replies", seconds(&self.decode_micros)),
        ];
        let lines = rows.map(|(name, help, value)| {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let name = format!("emelex_{name}");
            format!("# HELP {name} {help}.\n# TYPE {name} {kind}\n{name} {value}\n")
        });
        lines.concat()
    }
}
