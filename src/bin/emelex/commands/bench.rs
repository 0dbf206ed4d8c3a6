//! `emelex bench`

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use emelex::Emelex;
use emelex::bench::{self, PerplexityOptions, Speed, Subject, Workload};
use emelex::model::Selector;
use serde_json::json;

use crate::terminal::{Terminal, input, size};
use crate::{count_up_to, record, select};

#[derive(Args)]
pub struct Bench {
    /// The model; a missing Hub model is downloaded
    #[arg(short, long, value_name = "REF")]
    model: Option<Selector>,
    /// Use seeded random weights in this shape instead
    #[arg(long, value_name = "NAME", conflicts_with_all = ["model", "perplexity"], value_parser = bench::SHAPES)]
    shape: Option<String>,
    /// The bits of a shape's weights; 16 means bf16
    #[arg(long, value_name = "N", default_value = "4", requires = "shape")]
    bits: u8,
    /// First measure the device's memory bandwidth and peak arithmetic
    #[arg(long)]
    limits: bool,
    #[command(flatten)]
    speed: SpeedArgs,
    #[command(flatten)]
    accuracy: AccuracyArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Speed")]
#[group(conflicts_with = "perplexity")]
struct SpeedArgs {
    /// Tokens whose prefill is timed
    #[arg(long, value_name = "N", default_value = "512")]
    prompt_tokens: usize,
    /// Decoding steps that are timed, after the prompt
    #[arg(long, value_name = "N", default_value = "128")]
    output_tokens: usize,
    /// Tokens that are read before the prompt, untimed
    #[arg(long, value_name = "N", default_value = "0")]
    depth: usize,
    /// Streams at once
    #[arg(long, value_name = "N", default_value = "1", value_parser = count_up_to(1024))]
    concurrency: NonZeroUsize,
    /// Runs to take the median of, after one that warms up
    #[arg(long, value_name = "N", default_value = "3")]
    repetitions: NonZeroUsize,
}

#[derive(Args)]
#[command(next_help_heading = "Accuracy")]
struct AccuracyArgs {
    /// Score this text file instead, as llama-perplexity does
    #[arg(long, value_name = "FILE")]
    perplexity: Option<PathBuf>,
    /// The length of a chunk, of which the second half is scored
    #[arg(long, value_name = "N", default_value = "512", requires = "perplexity")]
    chunk_tokens: usize,
    /// Stop after this many chunks
    #[arg(long, value_name = "N", requires = "perplexity")]
    chunks: Option<NonZeroUsize>,
}

impl Bench {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        if self.limits {
            show_limits(emelex, terminal)?;
            if self.model.is_none() && self.shape.is_none() && self.accuracy.perplexity.is_none() {
                return Ok(());
            }
        }
        match (&self.accuracy.perplexity, &self.shape) {
            (Some(path), _) => self.perplexity(emelex, terminal, path),
            (None, Some(name)) => self.speed(
                emelex,
                terminal,
                Subject::Shape { name, bits: self.bits },
                &format!("{name} at {} bits", self.bits),
            ),
            (None, None) => {
                let snapshot = select::model(emelex, terminal, self.model.as_ref())?;
                self.speed(emelex, terminal, Subject::Model(&snapshot), &snapshot.id().to_string())
            }
        }
    }

    fn speed(
        &self,
        emelex: &Emelex,
        terminal: Terminal,
        subject: Subject<'_>,
        name: &str,
    ) -> Result<()> {
        let SpeedArgs { prompt_tokens, output_tokens, depth, concurrency, repetitions } =
            self.speed;
        let workload = Workload { depth, prompt_tokens, output_tokens, concurrency };
        let device = emelex.hardware()?.backend().describe();
        terminal.note(format!("{name} on {device}"));
        let mut bench = bench::Bench::load(emelex, subject, workload)?;
        bench.run()?;
        let mut runs = Vec::new();
        for run in 1..=repetitions.get() {
            let speed = bench.run()?;
            terminal.record(&record("bench_run", [json!({"run": run}), json!(speed)]))?;
            terminal.note(format!("run {run}: {}", rates(speed)));
            runs.push(speed);
        }
        let median = Speed::median(&runs);
        let setting = json!({
            "model": name, "device": device, "repetitions": repetitions, "weight_bytes_per_token": bench.weight_bytes_per_token(),
        });
        terminal.result(&record("bench", [setting, json!(workload), json!(median)]), rates(median))
    }

    fn perplexity(&self, emelex: &Emelex, terminal: Terminal, path: &Path) -> Result<()> {
        let text = input::file(path)?;
        let snapshot = select::model(emelex, terminal, self.model.as_ref())?;
        let options = PerplexityOptions {
            chunk_tokens: self.accuracy.chunk_tokens,
            max_chunks: self.accuracy.chunks,
        };
        let spinner = terminal.spinner("Scoring");
        let score = bench::perplexity(emelex, &snapshot, &text, options, |so_far| {
            spinner.say(&format!("{:.4} after {} chunks", so_far.perplexity, so_far.chunks));
        })?;
        drop(spinner);
        let device = emelex.hardware()?.backend().describe();
        let setting =
            json!({"model": snapshot.id(), "device": device, "chunk_tokens": options.chunk_tokens});
        let line = format!(
            "perplexity {:.4} ± {:.4} ({} tokens scored in {} chunks)",
            score.perplexity, score.standard_error, score.scored_tokens, score.chunks
        );
        terminal.result(&record("perplexity", [setting, json!(score)]), line)
    }
}

fn show_limits(emelex: &Emelex, terminal: Terminal) -> Result<()> {
    let hardware = emelex.hardware()?;
    let limits = hardware.measure_limits()?;
    let record = json!({
        "type": "limits",
        "device": hardware.backend().describe(),
        "bytes_per_second": limits.bytes_per_second,
        "int8_operations_per_second": limits.int8_operations_per_second,
        "float_operations_per_second": limits.float_operations_per_second,
    });
    let line = format!(
        "limits: memory {}/s, int8 {:.2} TOP/s, float {:.2} TFLOP/s",
        size(limits.bytes_per_second as u64),
        limits.int8_operations_per_second / 1e12,
        limits.float_operations_per_second / 1e12
    );
    terminal.result(&record, line)
}

fn rates(speed: Speed) -> String {
    let rates =
        [("prefill", speed.prefill_tokens_per_second), ("decode", speed.decode_tokens_per_second)];
    let parts: Vec<_> = rates
        .into_iter()
        .filter_map(|(phase, rate)| Some(format!("{phase} {:.1} tokens/s", rate?)))
        .collect();
    parts.join(", ")
}
