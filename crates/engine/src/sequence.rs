//! One request's tokens, and how far the program has got with them.

use emelex_plan::{Entry, Feed, Program, Sampling, StateId, Want};

use crate::output::Output;
use crate::sampler::{Sampler, candidates};
use crate::scheduler::{Demand, Grant, Outputs};
use crate::{Error, Event, FinishReason, Result};

/// A request that is ready to run.
pub(crate) struct Job {
    /// The prompt, then the reply so far.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    /// The prefix that the conversation's next prompt is likely to share.
    pub history: usize,
    /// The first token to score, which makes this a request that writes nothing.
    pub score_from: Option<usize>,
    pub sampler: Sampler,
    pub output: Output,
}

/// A job that has a state.
pub(crate) struct Sequence {
    pub job: Job,
    pub state: StateId,
    /// The bytes that the state may grow to.
    pub reserved: u64,
    /// The tokens submitted. This is one more than are known while a step runs ahead.
    fed: usize,
    /// The draws that were submitted and are still wanted.
    draws: usize,
    /// Changes when the engine writes tokens itself, which voids the draws under way.
    epoch: usize,
    snapshot_at: Option<usize>,
    scores: Vec<f32>,
}

/// What a sequence put into a step, which is needed to read the step's output.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    pub state: StateId,
    start: usize,
    end: usize,
    rows: usize,
    epoch: usize,
}

impl Job {
    /// The greatest length that the sequence can reach.
    pub fn capacity(&self) -> usize {
        self.tokens.len() + self.output.remaining()
    }

    /// The tokens whose logits nobody needs, so that a cached state may stand for them.
    pub fn skippable(&self) -> &[u32] {
        &self.tokens[..self.score_from.unwrap_or(self.prompt_len) - 1]
    }
}

impl Sequence {
    pub fn new(
        mut job: Job,
        state: StateId,
        cached: usize,
        reserved: u64,
        snapshots: bool,
    ) -> Self {
        job.output.start(cached);
        let snapshot_at = Some(job.history.min(job.skippable().len()))
            .filter(|&length| snapshots && length > cached);
        Self {
            job,
            state,
            reserved,
            fed: cached,
            draws: 0,
            epoch: 0,
            snapshot_at,
            scores: Vec::new(),
        }
    }

    /// The number of tokens submitted.
    pub fn length(&self) -> usize {
        self.fed
    }

    /// The tokens that the state holds, unless its last one has not been collected.
    pub fn held(&self) -> Option<&[u32]> {
        self.job.tokens.get(..self.fed)
    }

    /// Says, once, that the state has reached the place where it should be copied.
    pub fn take_snapshot_point(&mut self) -> bool {
        self.snapshot_at.take_if(|length| *length == self.fed).is_some()
    }

    pub fn demand(&self) -> Option<Demand> {
        let job = &self.job;
        if self.fed >= job.tokens.len() {
            let runs_ahead =
                self.draws == 1 && job.output.remaining() > 1 && !job.sampler.needs_logits();
            return runs_ahead.then_some(Demand {
                tokens: 1,
                outputs: Outputs::Last,
                is_decoding: true,
            });
        }
        let (end, outputs) = match (self.snapshot_at, job.score_from) {
            (Some(length), _) => (length, Outputs::None),
            (_, Some(first)) if self.fed + 1 < first => (first - 1, Outputs::None),
            (_, Some(_)) => (job.prompt_len, Outputs::Each),
            _ if job.output.remaining() == 0 => (job.tokens.len(), Outputs::None),
            _ => (job.tokens.len(), Outputs::Last),
        };
        Some(Demand { tokens: end - self.fed, outputs, is_decoding: self.fed >= job.prompt_len })
    }

    pub fn entry(&self, grant: Grant, rewinds_freely: bool) -> Entry<'_> {
        let known = self.job.tokens.get(self.fed..self.fed + grant.tokens);
        let want = match grant.rows {
            0 => Want::Nothing,
            rows if self.job.score_from.is_some() => Want::Logits { rows },
            _ => self.job.sampler.want(),
        };
        // A token that is fed unseen may turn out to be one that must be replaced.
        let tentative = known.is_none() && !rewinds_freely && self.job.output.replaces_stop();
        Entry {
            state: self.state,
            feed: known.map_or(Feed::Sampled, Feed::Tokens),
            want,
            tentative,
        }
    }

    pub fn submitted(&mut self, grant: Grant) -> Ticket {
        self.fed += grant.tokens;
        self.draws += usize::from(grant.rows > 0 && self.job.score_from.is_none());
        Ticket {
            state: self.state,
            start: self.fed - grant.tokens,
            end: self.fed,
            rows: grant.rows,
            epoch: self.epoch,
        }
    }

    /// Reads this sequence's output of a step, and says why that ends it, if it does.
    pub fn collected(
        &mut self,
        ticket: Ticket,
        output: emelex_plan::Output,
        program: &mut dyn Program,
    ) -> Result<Option<FinishReason>> {
        if ticket.start < self.job.prompt_len {
            self.job.output.progress(ticket.end.min(self.job.prompt_len));
        }
        let token = match output {
            _ if ticket.epoch != self.epoch => return Ok(None),
            emelex_plan::Output::Nothing if ticket.rows == 0 => None,
            emelex_plan::Output::Logits(logits) if self.job.score_from.is_some() => {
                self.score(ticket, &logits).map(|()| None)?
            }
            emelex_plan::Output::Logits(logits) => {
                let (token, logprobs) = self.job.sampler.draw(logits, ticket.end)?;
                logprobs
                    .into_iter()
                    .for_each(|logprobs| self.job.output.send(Event::Logprobs(logprobs)));
                Some(token)
            }
            emelex_plan::Output::Tokens(tokens) if tokens.len() == 1 => Some(tokens[0]),
            _ => {
                return Err(Error::Internal(
                    "the backend's output is not what the step asked for".into(),
                ));
            }
        };
        match token {
            Some(Sampling::NO_TOKEN) => Err(Error::InvalidLogits { position: ticket.end }),
            Some(token) => self.accept(token, program),
            None => Ok((ticket.end == self.job.capacity()).then_some(FinishReason::Length)),
        }
    }

    /// Writes the tokens that must come next, if there are any.
    pub fn steer(&mut self) -> Option<FinishReason> {
        let forced = self.job.output.forced().filter(|_| self.job.output.remaining() > 0)?;
        self.force(forced)
    }

    pub fn complete(&mut self, reason: FinishReason) {
        self.job.output.complete(
            reason,
            self.job.tokens[self.job.prompt_len..].into(),
            std::mem::take(&mut self.scores),
        );
    }

    fn accept(&mut self, token: u32, program: &mut dyn Program) -> Result<Option<FinishReason>> {
        self.draws -= 1;
        self.job.output.note_draw();
        let Some(replacement) = self.job.output.replacement(token) else {
            return Ok(self.write(token).or_else(|| self.steer()));
        };
        if self.fed > self.job.tokens.len() {
            self.fed = self.job.tokens.len();
            program.truncate(self.state, self.fed)?;
        }
        Ok(self.force(replacement))
    }

    fn force(&mut self, tokens: Vec<u32>) -> Option<FinishReason> {
        self.epoch += 1;
        self.draws = 0;
        tokens.into_iter().find_map(|token| self.write(token))
    }

    fn write(&mut self, token: u32) -> Option<FinishReason> {
        self.job.tokens.push(token);
        self.job.sampler.record(token);
        self.job.output.write(token)
    }

    fn score(&mut self, ticket: Ticket, logits: &[f32]) -> Result<()> {
        let first = ticket.end + 1 - ticket.rows;
        for (position, row) in
            (first..self.job.prompt_len).zip(logits.chunks(logits.len() / ticket.rows))
        {
            self.scores.push(candidates(row, position)?(self.job.tokens[position])?.logprob);
        }
        Ok(())
    }
}
