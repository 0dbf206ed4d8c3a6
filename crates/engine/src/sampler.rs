//! The sampling that needs the logits on the host: penalties and log-probabilities.

use std::collections::HashMap;

use emelex_plan::Sampling;
use emelex_prompt::SamplingDefaults;

use crate::{Candidate, Error, Logprobs, Options, Result};

pub(crate) struct Sampler {
    pub sampling: Sampling,
    penalties: Option<Penalties>,
    top_logprobs: Option<usize>,
}

struct Penalties {
    repetition: f32,
    presence: f32,
    frequency: f32,
    /// How often each token is in the reply. Those that are only in the prompt count zero.
    counts: HashMap<u32, u32>,
}

impl Sampler {
    pub fn new(options: &Options, defaults: SamplingDefaults, prompt: &[u32]) -> Result<Self> {
        let sampling = Sampling {
            temperature: options.temperature.unwrap_or(defaults.temperature),
            top_k: options.top_k.unwrap_or(defaults.top_k),
            top_p: options.top_p.unwrap_or(defaults.top_p),
            min_p: options.min_p.unwrap_or(defaults.min_p),
            seed: options.seed.unwrap_or_else(|| fastrand::u64(..)),
        };
        let repetition = options.repetition_penalty.unwrap_or(defaults.repetition_penalty);
        // A checkpoint's defaults are checked like a caller's values.
        let resolved = Options {
            temperature: Some(sampling.temperature),
            top_p: Some(sampling.top_p),
            min_p: Some(sampling.min_p),
            repetition_penalty: Some(repetition),
            ..options.clone()
        };
        resolved.validate()?;
        let (presence, frequency) = (options.presence_penalty, options.frequency_penalty);
        let penalties = ((repetition, presence, frequency) != (1.0, 0.0, 0.0)).then(|| {
            let counts =
                prompt.iter().filter(|_| repetition != 1.0).map(|&token| (token, 0)).collect();
            Penalties { repetition, presence, frequency, counts }
        });
        Ok(Self { sampling, penalties, top_logprobs: options.logprobs })
    }

    pub fn needs_logits(&self) -> bool {
        self.penalties.is_some() || self.top_logprobs.is_some()
    }

    /// Draws from `logits`, after the penalties and `mask` have changed them.
    pub fn draw(
        &self,
        logits: &mut [f32],
        position: usize,
        mask: impl FnOnce(&mut [f32]) -> Result<()>,
    ) -> Result<(u32, Option<Logprobs>)> {
        let unpenalized = self.top_logprobs.map(|count| (count, logits.to_vec()));
        if let Some(penalties) = &self.penalties {
            penalties.apply(logits);
        }
        mask(logits)?;
        let token = self.sampling.sample(logits, position);
        let Some((count, logits)) = unpenalized else { return Ok((token, None)) };
        let candidate = candidates(&logits, position)?;
        let top = likeliest(&logits, count).into_iter().map(&candidate).collect::<Result<_>>()?;
        Ok((token, Some(Logprobs { chosen: candidate(token)?, top })))
    }

    pub fn record(&mut self, token: u32) {
        if let Some(penalties) = &mut self.penalties {
            *penalties.counts.entry(token).or_default() += 1;
        }
    }
}

impl Penalties {
    fn apply(&self, logits: &mut [f32]) {
        for (&token, &count) in &self.counts {
            let Some(logit) = logits.get_mut(token as usize) else { continue };
            *logit = if *logit > 0.0 { *logit / self.repetition } else { *logit * self.repetition };
            if count > 0 {
                *logit -= self.presence + self.frequency * count as f32;
            }
        }
    }
}

/// Looks up log-probabilities in the row of logits that predicts `position`.
pub(crate) fn candidates(
    logits: &[f32],
    position: usize,
) -> Result<impl Fn(u32) -> Result<Candidate>> {
    let normalizer = Sampling::log_normalizer(logits).ok_or(Error::InvalidLogits { position })?;
    Ok(move |token: u32| {
        let logit = logits.get(token as usize).ok_or(Error::InvalidLogits { position })?;
        Ok(Candidate { token, logprob: logit - normalizer })
    })
}

fn likeliest(logits: &[f32], count: usize) -> Vec<u32> {
    let mut best: Vec<u32> = Vec::with_capacity(count + 1);
    let mut floor = if count == 0 { f32::INFINITY } else { f32::NEG_INFINITY };
    for (token, &logit) in (0..).zip(logits) {
        if logit > floor {
            best.insert(best.partition_point(|&other| logits[other as usize] >= logit), token);
            best.truncate(count);
            floor = best.get(count - 1).map_or(floor, |&last| logits[last as usize]);
        }
    }
    best
}
