//! What a turn is doing and how fast, in one line.

use std::time::{Duration, Instant};

use emelex::agent::{Progress, Turn, Usage};

pub struct Status {
    pub activity: String,
    started: Instant,
    /// The requests that have ended.
    earlier: Usage,
    current: Progress,
    timed_tokens: usize,
    timed: Duration,
    last_count_at: Instant,
}

impl Status {
    pub fn new() -> Self {
        Self {
            activity: String::new(),
            started: Instant::now(),
            earlier: Usage::default(),
            current: Progress::default(),
            timed_tokens: 0,
            timed: Duration::ZERO,
            last_count_at: Instant::now(),
        }
    }

    pub fn advance(&mut self, progress: Progress) {
        let (now, before) = (Instant::now(), std::mem::replace(&mut self.current, progress));
        if before.written > 0 && progress.written > before.written {
            self.timed_tokens += progress.written - before.written;
            self.timed += now - self.last_count_at;
        }
        self.last_count_at = now;
    }

    pub fn end_request(&mut self) {
        let Progress { total, cached, written, .. } = std::mem::take(&mut self.current);
        self.earlier.prompt_tokens += total;
        self.earlier.cached_tokens += cached;
        self.earlier.completion_tokens += written;
    }

    pub fn line(&self) -> String {
        let usage = Usage {
            prompt_tokens: self.earlier.prompt_tokens + self.current.total,
            cached_tokens: self.earlier.cached_tokens + self.current.cached,
            completion_tokens: self.earlier.completion_tokens + self.current.written,
        };
        match usage.prompt_tokens {
            0 => self.activity.clone(),
            _ => format!("{} · {}", self.activity, self.counts(usage)),
        }
    }

    pub fn footer(&self, turn: &Turn) -> String {
        let (counts, seconds) = (self.counts(turn.usage), self.started.elapsed().as_secs_f64());
        format!(
            "{counts} · {seconds:.1} s · context {} of {}",
            turn.context_used, turn.context_tokens
        )
    }

    fn counts(&self, usage: Usage) -> String {
        let Usage { prompt_tokens, cached_tokens, completion_tokens } = usage;
        let rate = self.timed_tokens as f64 / self.timed.as_secs_f64();
        let rate =
            if self.timed_tokens > 0 { format!(" at {rate:.1} a second") } else { String::new() };
        format!(
            "{prompt_tokens} prompt tokens ({cached_tokens} cached), {completion_tokens} output{rate}"
        )
    }
}
