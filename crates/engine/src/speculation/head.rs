//! Drafts with the checkpoint's own head for multi-token prediction, for as long as that pays.
//!
//! The head's state is not cached. It starts afresh with the last tokens that the model has read.

use std::collections::VecDeque;

use emelex_plan::{DraftHead, Entry, Feed, Limits, Output, Program, Rows, Sampling, StateId, Want};

use super::{Odds, Prices};
use crate::Result;

/// The head reads at most this many tokens at once, and forgets all when it holds [`Head::CONTEXT`].
const BACKLOG: usize = 1024;
const LONGEST_DRAFT: usize = 4;
const PRIOR_ODDS: f32 = 0.7;
/// A step of the head costs this much beyond its weights, where one of the model costs 1.
const STEP_OVERHEAD: f32 = 0.03;
/// How much faster than plain decoding a draft must promise to be.
const LEAST_SPEEDUP: f32 = 1.05;
/// The tokens for which a head that keeps missing is switched off: at first, and at most.
const FIRST_REST: usize = 256;
const LONGEST_REST: usize = 65_536;

/// A compiled [`DraftHead`].
pub struct Head {
    program: Box<dyn Program>,
    embedding: Rows,
    embedding_width: usize,
    step_tokens: usize,
    /// What a step of the head costs, where a step of the model costs 1.
    pub cost: f32,
    /// That a guess is right if those before it are.
    odds: Odds,
    resting: usize,
    next_rest: usize,
}

/// What the head knows of one sequence.
#[derive(Default)]
pub(crate) struct Trail {
    /// It holds only what the model has confirmed, between drafts.
    state: Option<StateId>,
    /// The position up to which `state` has read features.
    read: usize,
    /// The model's features at the positions before `end`, which the head has yet to read.
    features: VecDeque<Box<[f32]>>,
    end: usize,
}

/// A sequence whose last token has been drawn and not fed.
pub(crate) struct Client<'a> {
    pub trail: &'a mut Trail,
    pub tokens: &'a [u32],
    pub sampling: Sampling,
}

impl Head {
    /// The most tokens that the head holds for one sequence.
    pub const CONTEXT: usize = 8192;

    /// What to compile a head for, beside a model with these limits.
    pub fn limits(model: &Limits) -> Limits {
        let step_tokens = model.step_tokens.min(BACKLOG).max(model.step_outputs);
        Limits { step_tokens, context: Self::CONTEXT, ..*model }
    }

    /// Takes a program that was compiled from `head.plan` for `limits`.
    pub fn new(program: Box<dyn Program>, head: &DraftHead, limits: &Limits) -> Result<Self> {
        let [own, model] = [&head.plan, &head.trunk].map(|plan| plan.footprint().weights_per_token);
        Ok(Self {
            program,
            embedding: head.embedding.open()?,
            embedding_width: head.embedding.cols(),
            step_tokens: limits.step_tokens,
            cost: STEP_OVERHEAD + own as f32 / model as f32,
            odds: Odds::new(PRIOR_ODDS),
            resting: 0,
            next_rest: FIRST_REST,
        })
    }

    /// The length of draft that gives most tokens for the time, which may be none.
    pub(crate) fn depth(&self, prices: Prices) -> usize {
        if self.resting > 0 { 0 } else { self.best_depth(prices) }
    }

    fn best_depth(&self, prices: Prices) -> usize {
        let streams = prices.streams.max(1) as f32;
        let step = |tokens: f32| 1.0 + prices.token * (tokens - 1.0);
        let rate = |depth: usize| {
            let gained: f32 = (0..=depth as i32).map(|power| self.odds.chance.powi(power)).sum();
            let depth = depth as f32;
            gained / (step(streams * (depth + 1.0)) + depth * self.cost * step(streams))
        };
        let best = (1..=LONGEST_DRAFT).max_by(|&a, &b| rate(a).total_cmp(&rate(b)));
        best.filter(|&depth| rate(depth) > LEAST_SPEEDUP * rate(0)).unwrap_or(0)
    }

    /// Learns from a draft. A head that would not pay even for one stream rests, ever longer.
    pub(crate) fn judge(&mut self, proposed: usize, accepted: usize, prices: Prices) {
        (0..proposed.min(accepted + 1)).for_each(|guess| self.odds.observe(guess < accepted));
        if self.best_depth(Prices { streams: 1, ..prices }) == 0 {
            (self.odds, self.resting) = (Odds::new(PRIOR_ODDS), self.next_rest);
            self.next_rest = LONGEST_REST.min(4 * self.next_rest);
        } else {
            self.next_rest = FIRST_REST.max(self.next_rest.saturating_sub(16 * accepted));
        }
    }

    /// Counts a token that was decoded.
    pub(crate) fn tick(&mut self) {
        self.resting = self.resting.saturating_sub(1);
    }

    pub(crate) fn release(&mut self, trail: &mut Trail) {
        trail.state.take().into_iter().for_each(|state| self.program.release(state));
    }

    /// Guesses `depth` tokens for each client.
    ///
    /// A guess is drawn with the noise that the model's own draw will have, so the two agree as far
    /// as their distributions do.
    pub(crate) fn draft(
        &mut self,
        clients: &mut [Client<'_>],
        depth: usize,
    ) -> Result<Vec<Vec<u32>>> {
        let share = self.step_tokens / clients.len();
        let caught_up = clients.iter_mut().map(|client| self.catch_up(client, share));
        let (states, mut feeds): (Vec<_>, Vec<_>) = caught_up.collect::<Result<_>>()?;
        let mut drafts = vec![Vec::new(); clients.len()];
        for _ in 0..depth {
            let entries = states.iter().zip(&feeds).map(|(&state, (count, values))| Entry {
                state,
                feed: Feed::Rows { count: *count, values },
                want: Want::Logits { rows: 1 },
                tentative: false,
            });
            self.program.submit(&entries.collect::<Vec<_>>())?;
            for (index, output) in self.program.collect()?.into_iter().enumerate() {
                let (Client { tokens, sampling, .. }, draft) =
                    (&clients[index], &mut drafts[index]);
                let Output::Logits(logits) = output else { unreachable!("logits were wanted") };
                let token = sampling.sample(&logits, tokens.len() + draft.len());
                // Broken numbers are a wrong guess like any other.
                let token = if token == Sampling::NO_TOKEN { 0 } else { token };
                draft.push(token);
                feeds[index] = (1, self.row(token, self.program.features(index)));
            }
        }
        for state in states {
            self.program.truncate(state, self.program.length(state)? + 1 - depth)?;
        }
        Ok(drafts)
    }

    /// Reads a client's backlog but for its last `share` rows or fewer, which it returns.
    fn catch_up(
        &mut self,
        client: &mut Client<'_>,
        share: usize,
    ) -> Result<(StateId, (usize, Vec<f32>))> {
        let Client { trail, tokens, .. } = client;
        let (count, length) =
            (trail.features.len(), trail.state.map(|state| self.program.length(state)));
        let is_full = length.unwrap_or(Ok(0))? + count + LONGEST_DRAFT > Self::CONTEXT;
        if is_full || trail.read + count != trail.end {
            self.release(trail);
        }
        let state = *trail.state.insert(trail.state.map_or_else(|| self.program.create(), Ok)?);
        let pairs = tokens[tokens.len() - count..].iter().zip(trail.features.drain(..));
        let rows: Vec<_> = pairs.map(|(&token, features)| self.row(token, &features)).collect();
        trail.read = trail.end;
        let (earlier, last) = rows.split_at(count.saturating_sub(share));
        for rows in earlier.chunks(self.step_tokens) {
            let feed = Feed::Rows { count: rows.len(), values: &rows.concat() };
            self.program.submit(&[Entry { state, feed, want: Want::Nothing, tentative: false }])?;
            self.program.collect()?;
        }
        Ok((state, (last.len(), last.concat())))
    }

    fn row(&self, token: u32, features: &[f32]) -> Vec<f32> {
        let mut row = vec![0.0; self.embedding_width];
        self.embedding.decode(token as usize, &mut row);
        row.extend_from_slice(features);
        row
    }
}

impl Trail {
    /// Notes the model's features from `position` on, in place of any that were there.
    ///
    /// Those that lie too far before the `last` known token would never be read.
    pub fn record<'a>(
        &mut self,
        position: usize,
        rows: impl Iterator<Item = &'a [f32]>,
        last: usize,
    ) {
        self.cut(position);
        if self.end < position {
            self.features.clear();
        }
        self.end = position;
        for row in rows {
            self.end += 1;
            self.features.extend((self.end + BACKLOG > last).then(|| row.into()));
        }
        self.features.drain(..self.features.len().saturating_sub(BACKLOG));
    }

    /// Forgets the features from `position` on.
    pub fn cut(&mut self, position: usize) {
        let excess = self.end.saturating_sub(position);
        self.features.truncate(self.features.len().saturating_sub(excess));
        self.end -= excess;
    }

    /// Whether there are new features, up to those that predicted the last of `length` tokens.
    pub fn reaches(&self, length: usize) -> bool {
        self.end + 1 == length && !self.features.is_empty()
    }
}
