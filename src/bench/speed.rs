//! Prefill and decode rates, through the engine and with sampling.

use std::num::NonZeroUsize;

use emelex_architectures::Model;
use emelex_engine::{Completion, Engine, Options, Prompt, Request};
use emelex_models::{Lock, Runnable};
use serde::Serialize;

use crate::model::{self, Sizing, Snapshot};
use crate::{Emelex, Error, Result};

/// What to measure.
#[derive(Clone, Copy, Debug)]
pub enum Subject<'a> {
    /// An installed model.
    Model(&'a Snapshot),
    /// Seeded random weights in the shape of a well-known model.
    Shape {
        /// The shape, such as `qwen3-4b`.
        name: &'a str,
        /// The bits of a weight.
        bits: u8,
    },
}

/// The work of one run, for each stream.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Workload {
    /// Tokens that are read first, untimed.
    pub depth: usize,
    /// Tokens whose prefill is timed.
    pub prompt_tokens: usize,
    /// Decoding steps that are timed.
    pub output_tokens: usize,
    /// Streams at once, each with tokens of its own.
    pub concurrency: NonZeroUsize,
}

/// Rates summed over streams. A phase without tokens has none.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Speed {
    /// Prompt tokens per second, up to the first sampled token.
    pub prefill_tokens_per_second: Option<f64>,
    /// Sampled tokens per second.
    pub decode_tokens_per_second: Option<f64>,
}

/// A loaded subject, ready for runs of one workload.
pub struct Bench {
    engine: Engine,
    workload: Workload,
    vocabulary: u32,
    weight_bytes_per_token: u64,
    random: fastrand::Rng,
    streams_made: u32,
    _lease: Option<Lock>,
}

impl Workload {
    /// Whether the phases must be separate requests, to keep one's time out of the next.
    fn is_staged(&self) -> bool {
        self.depth > 0 || self.concurrency.get() > 1
    }
}

impl Speed {
    /// The median of each rate.
    pub fn median(runs: &[Self]) -> Self {
        let median = |rate: fn(&Self) -> Option<f64>| {
            let mut rates: Vec<_> = runs.iter().filter_map(rate).collect();
            rates.sort_by(f64::total_cmp);
            Some(rates.get(rates.len() / 2)?.midpoint(rates[(rates.len() - 1) / 2]))
        };
        Self {
            prefill_tokens_per_second: median(|run| run.prefill_tokens_per_second),
            decode_tokens_per_second: median(|run| run.decode_tokens_per_second),
        }
    }
}

impl Bench {
    /// Loads the subject with room for the workload.
    pub fn load(emelex: &Emelex, subject: Subject<'_>, workload: Workload) -> Result<Self> {
        match subject {
            Subject::Model(snapshot) => {
                let lease = snapshot.lease()?;
                Self::start(emelex, &Runnable::open(&snapshot.path())?.model, workload, Some(lease))
            }
            Subject::Shape { name, bits } => Self::start(
                emelex,
                &Model::shape(name, bits).map_err(model::Error::from)?,
                workload,
                None,
            ),
        }
    }

    /// The weights that decoding one token reads, which memory bandwidth must carry.
    pub fn weight_bytes_per_token(&self) -> u64 {
        self.weight_bytes_per_token
    }

    /// Runs the workload once, on tokens that no earlier run has seen.
    pub fn run(&mut self) -> Result<Speed> {
        let Workload { depth, prompt_tokens, output_tokens, concurrency } = self.workload;
        let prefilled = depth + prompt_tokens;
        let streams: Vec<_> =
            (0..concurrency.get()).map(|_| self.fresh_tokens(prefilled + 1)).collect();

        let (prefill, decode) = if self.workload.is_staged() {
            self.phase(&streams, 0, depth, 0)?;
            let prefill = self.phase(&streams, depth, prefilled, 1)?;
            (
                prefill,
                if output_tokens > 0 {
                    self.phase(&streams, prefilled, prefilled + 1, output_tokens)?
                } else {
                    0.0
                },
            )
        } else {
            let timings =
                self.complete(&streams, 0, prefilled.max(1), output_tokens + 1)?[0].timings;
            (timings.prefill().as_secs_f64(), timings.decode().as_secs_f64())
        };
        let rate = |tokens: usize, seconds: f64| {
            (tokens > 0).then(|| (tokens * concurrency.get()) as f64 / seconds)
        };
        Ok(Speed {
            prefill_tokens_per_second: rate(prompt_tokens, prefill),
            decode_tokens_per_second: rate(output_tokens, decode),
        })
    }

    fn start(
        emelex: &Emelex,
        model: &Model,
        workload: Workload,
        lease: Option<Lock>,
    ) -> Result<Self> {
        if workload.prompt_tokens == 0 && workload.output_tokens == 0 {
            return Err(Error::Bench(
                "there is nothing to time; ask for prompt tokens or output tokens".into(),
            ));
        }
        let lengths = [workload.depth, workload.prompt_tokens, workload.output_tokens, 2];
        let context = lengths.into_iter().fold(0, usize::saturating_add);
        let sizing = Sizing {
            context: Some(context),
            sequences: workload.concurrency.get(),
            prompt_cache: workload.is_staged(),
        };
        let plan = &model.plan;
        let fit = sizing.fit(emelex, plan, model.context)?;
        Ok(Self {
            engine: Engine::start(
                sizing.compile(emelex, plan, &fit)?,
                None,
                sizing.settings(emelex, plan, &fit)?,
            )?,
            workload,
            vocabulary: plan.vocabulary() as u32,
            weight_bytes_per_token: plan.footprint().weights_per_token,
            random: fastrand::Rng::with_seed(0),
            streams_made: 0,
            _lease: lease,
        })
    }

    /// Random tokens behind a first one that counts the streams, so that no two share a prefix.
    fn fresh_tokens(&mut self, len: usize) -> Vec<u32> {
        self.streams_made += 1;
        [self.streams_made % self.vocabulary]
            .into_iter()
            .chain((1..len).map(|_| self.random.u32(..self.vocabulary)))
            .collect()
    }

    /// The seconds that it takes all streams to go from `held` tokens to `len`, and to draw `outputs` more.
    fn phase(&self, streams: &[Vec<u32>], held: usize, len: usize, outputs: usize) -> Result<f64> {
        if len == held {
            return Ok(0.0);
        }
        let completions = self.complete(streams, held, len, outputs)?;
        let start = completions.iter().map(|completion| completion.timings.started).min();
        let end = completions.iter().map(|completion| completion.timings.finished).max();
        Ok(start.zip(end).map_or(0.0, |(start, end)| end.duration_since(start).as_secs_f64()))
    }

    fn complete(
        &self,
        streams: &[Vec<u32>],
        held: usize,
        len: usize,
        outputs: usize,
    ) -> Result<Vec<Completion>> {
        let options = Options {
            max_tokens: Some(outputs),
            temperature: Some(0.7),
            top_k: Some(40),
            top_p: Some(0.95),
            seed: Some(0),
            ignore_stop_tokens: true,
            ..Options::default()
        };
        let submit = |tokens: &Vec<u32>| {
            self.engine.submit(Request {
                prompt: Prompt::Tokens(tokens[..len].into()),
                options: options.clone(),
            })
        };
        let generations = streams.iter().map(submit).collect::<Result<Vec<_>, _>>()?;
        let mut completions = Vec::new();
        for generation in generations {
            let completion = generation.blocking_reply()?.completion;
            let usage = completion.usage;
            if (usage.cached_tokens, usage.completion_tokens) != (held, outputs) {
                return Err(Error::Bench(format!(
                    "the engine reused {} tokens and drew {} instead of {held} and {outputs}, so the rates would be wrong; use a smaller workload",
                    usage.cached_tokens, usage.completion_tokens
                )));
            }
            completions.push(completion);
        }
        Ok(completions)
    }
}
