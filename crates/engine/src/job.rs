//! One request's tokens and settings, which outlast any state that it runs on.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::SystemTime;

use crate::cache::Owner;
use crate::output::Output;
use crate::sampler::Sampler;
use crate::speculation::{Drafter, Earlier};
use crate::{Error, FinishReason, Result};

/// A snapshot splits a step, so it must save more tokens than that costs.
const SNAPSHOT_GAP: usize = 32;

/// A request that is ready to run.
pub(crate) struct Job {
    /// The prompt, then the reply so far.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    /// The prefix that the conversation's next prompt is likely to share.
    pub history: usize,
    pub message_starts: Vec<usize>,
    /// The first token to score, which makes this a request that writes nothing.
    pub score_from: Option<usize>,
    pub owner: Owner,
    pub made: SystemTime,
    pub sampler: Sampler,
    pub drafter: Option<Drafter>,
    pub output: Output,
    /// Held until the job first runs.
    pub place: Option<Place>,
}

/// A place in the bounded queue.
pub(crate) struct Place(Arc<AtomicUsize>);

impl Job {
    /// The greatest length that the sequence can reach.
    pub fn capacity(&self) -> usize {
        self.tokens.len() + self.output.remaining()
    }

    /// The tokens whose logits nobody needs, so that a cached state may stand for them.
    pub fn skippable(&self) -> &[u32] {
        &self.tokens[..self.score_from.unwrap_or(self.tokens.len()) - 1]
    }

    pub fn reply(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    pub fn needs_logits(&self) -> bool {
        self.sampler.needs_logits() || self.output.is_constrained()
    }

    /// Where later prompts are likely to branch off, in descending order: before the generation
    /// prompt, before the last message, after the opening ones, and where this prompt `diverged`.
    pub fn branch_points(&self, cached: usize, diverged: Option<usize>) -> Vec<usize> {
        let starts = &self.message_starts;
        let end = self.skippable().len().min(self.prompt_len - 1);
        let mut points =
            Vec::from_iter(Some(self.history.min(end)).filter(|&point| point > cached));
        for &point in diverged.iter().chain(starts.iter().take(2)).chain(starts.last()) {
            let is_apart = |other: &usize| other.abs_diff(point) >= SNAPSHOT_GAP;
            if (cached + SNAPSHOT_GAP..=end).contains(&point) && points.iter().all(is_apart) {
                points.push(point);
            }
        }
        points.sort_by(|a, b| b.cmp(a));
        points
    }

    /// Adds a token to the reply, and says why that ends it, if it does.
    pub fn write(&mut self, token: u32, earlier: &Earlier) -> Option<FinishReason> {
        self.tokens.push(token);
        self.sampler.record(token);
        if let Some(drafter) = &mut self.drafter {
            drafter.follow(&self.tokens, earlier);
        }
        self.output.write(token)
    }

    pub fn complete(&mut self, reason: FinishReason, scores: Vec<f32>) {
        self.output.complete(reason, self.tokens[self.prompt_len..].into(), scores);
    }
}

impl Place {
    pub fn take(taken: &Arc<AtomicUsize>, limit: usize) -> Result<Self> {
        let more = |count| (count < limit).then_some(count + 1);
        match taken.fetch_update(Ordering::Relaxed, Ordering::Relaxed, more) {
            Ok(_) => Ok(Self(taken.clone())),
            Err(_) => Err(Error::QueueFull { limit }),
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
