//! How far the program has got with one job.

use emelex_plan::{Entry, Feed, Output, Program, Sampling, StateId, Want};

use crate::cache::Contents;
use crate::job::Job;
use crate::sampler::candidates;
use crate::scheduler::{Demand, Grant, Outputs};
use crate::speculation::{Client, Earlier, Prices, Trail};
use crate::{Error, Event, FinishReason, Result};

/// A job that has a state.
pub(crate) struct Sequence {
    pub job: Job,
    pub state: StateId,
    /// The tokens submitted. Some are not known yet while a step runs ahead or checks a draft.
    fed: usize,
    /// The entries that were submitted to draw tokens and are still wanted.
    draws: usize,
    /// Changes when the draws under way become void.
    epoch: usize,
    /// The lengths at which to copy the state, the next one last.
    snapshot_points: Vec<usize>,
    /// The last token and a draft, for the next step.
    proposal: Vec<u32>,
    /// The draft that is being checked.
    draft: Vec<u32>,
    pub scores: Vec<f32>,
    pub trail: Trail,
    /// Whether the proposal, and then the draft, came from the head.
    is_from_head: bool,
    /// How long the head's last draft was and how much of it was right, until the head is told.
    pub verdict: Option<(usize, usize)>,
}

/// What a sequence put into a step, which is needed to read the step's output.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    /// None once the sequence has ended, since its state may then go to another.
    pub state: Option<StateId>,
    start: usize,
    end: usize,
    rows: usize,
    epoch: usize,
}

impl Ticket {
    pub fn tokens(&self) -> usize {
        self.end - self.start
    }
}

impl Sequence {
    pub fn new(job: Job, state: StateId, cached: usize, snapshot_points: Vec<usize>) -> Self {
        Self {
            job,
            state,
            fed: cached,
            draws: 0,
            epoch: 0,
            snapshot_points,
            proposal: Vec::new(),
            draft: Vec::new(),
            scores: Vec::new(),
            trail: Trail::default(),
            is_from_head: false,
            verdict: None,
        }
    }

    /// The number of tokens submitted.
    pub fn length(&self) -> usize {
        self.fed
    }

    pub fn is_decoding(&self) -> bool {
        self.fed >= self.job.prompt_len
    }

    /// The known tokens that the state begins with.
    pub fn held(&self) -> &[u32] {
        &self.job.tokens[..self.fed.min(self.job.tokens.len())]
    }

    pub fn contents(&self) -> Contents<'_> {
        Contents { tokens: self.held(), owner: self.job.owner, made: self.job.made }
    }

    /// Says, once, that the state has reached a place where it should be copied.
    pub fn take_snapshot_point(&mut self) -> bool {
        self.snapshot_points.pop_if(|length| *length == self.fed).is_some()
    }

    /// What this sequence would feed now, with a draft of at most `longest` tokens.
    pub fn demand(
        &mut self,
        earlier: &Earlier,
        prices: Prices,
        longest: usize,
        has_head: bool,
    ) -> Option<Demand> {
        let (job, is_decoding) = (&self.job, self.is_decoding());
        let pending = job.tokens.len().saturating_sub(self.fed);
        let drafter =
            job.drafter.as_ref().filter(|_| is_decoding && pending <= 1 && self.draft.is_empty());
        let longest = longest.min(job.output.remaining().saturating_sub(1));
        let draft = drafter.map(|drafter| drafter.draft(&job.tokens, earlier, prices, longest));
        let draft = draft.unwrap_or_default();
        if pending == 0 {
            // Waiting for the draw is what allows a draft in the step after it.
            let runs_ahead = self.draws == 1
                && self.draft.is_empty()
                && draft.is_empty()
                && !has_head
                && job.output.remaining() > 1
                && !job.needs_logits();
            let demand = Demand { tokens: 1, draft: 0, outputs: Outputs::Last, is_decoding: true };
            return runs_ahead.then_some(demand);
        }
        let (end, outputs) = match (self.snapshot_points.last(), job.score_from) {
            (Some(&length), _) => (length, Outputs::None),
            (_, Some(first)) if self.fed + 1 < first => (first - 1, Outputs::None),
            (_, Some(_)) => (job.prompt_len, Outputs::Each),
            _ if job.output.remaining() == 0 => (job.tokens.len(), Outputs::None),
            _ => (job.tokens.len(), Outputs::Last),
        };
        self.proposal = [&job.tokens[self.fed..][..1], &draft].concat();
        self.is_from_head = false;
        Some(Demand { tokens: end - self.fed, draft: draft.len(), outputs, is_decoding })
    }

    /// Asks for a draft from the head, unless repeated text has given one longer than `depth`.
    pub fn client(&mut self, demand: &Demand, depth: usize) -> Option<Client<'_>> {
        let Job { tokens, sampler, output, .. } = &self.job;
        let is_ready = demand.is_decoding && self.draws == 0 && self.fed + 1 == tokens.len();
        (is_ready
            && demand.draft <= depth
            && output.remaining() > 1
            && self.trail.reaches(tokens.len()))
        .then_some(Client { trail: &mut self.trail, tokens, sampling: sampler.sampling })
    }

    /// Proposes the head's draft instead of any other.
    pub fn adopt(&mut self, draft: &[u32], demand: &mut Demand) {
        demand.draft = draft.len().min(self.job.output.remaining() - 1);
        self.proposal.truncate(1);
        self.proposal.extend(&draft[..demand.draft]);
        self.is_from_head = true;
    }

    /// Keeps, for the head, the features of a step in which this sequence's rows begin at `first`.
    pub fn record_features(&mut self, ticket: Ticket, program: &dyn Program, first: usize) {
        let rows = (first..first + ticket.tokens()).map(|row| program.features(row));
        self.trail.record(ticket.start, rows, self.job.tokens.len());
    }

    pub fn entry(&self, grant: Grant, rewinds_freely: bool) -> Entry<'_> {
        let known = match grant.draft {
            0 => self.job.tokens.get(self.fed..self.fed + grant.tokens),
            _ => self.proposal.get(..grant.tokens),
        };
        let want = match grant.rows {
            0 => Want::Nothing,
            rows if self.job.score_from.is_some() || self.job.needs_logits() => {
                Want::Logits { rows }
            }
            rows => Want::Tokens { rows, sampling: self.job.sampler.sampling },
        };
        // A token that is fed unseen may turn out to be one that must be replaced or fed again.
        let may_undo = grant.draft > 0 || known.is_none() && self.job.output.may_intervene();
        Entry {
            state: self.state,
            feed: known.map_or(Feed::Sampled, Feed::Tokens),
            want,
            tentative: may_undo && !rewinds_freely,
        }
    }

    pub fn submitted(&mut self, grant: Grant) -> Ticket {
        self.fed += grant.tokens;
        self.draws += usize::from(grant.rows > 0 && self.job.score_from.is_none());
        self.draft.extend(self.proposal.drain(..).skip(1).take(grant.draft));
        Ticket {
            state: Some(self.state),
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
        output: Output,
        program: &mut dyn Program,
        earlier: &Earlier,
    ) -> Result<Option<FinishReason>> {
        if ticket.start < self.job.prompt_len {
            self.job.output.progress(ticket.end.min(self.job.prompt_len));
        }
        match output {
            _ if ticket.epoch != self.epoch => return Ok(None),
            Output::Nothing if ticket.rows == 0 => {}
            Output::Logits(logits) if self.job.score_from.is_some() => {
                self.score(ticket, &logits)?
            }
            output => return self.accept(ticket, output, program, earlier),
        }
        Ok((ticket.end == self.job.capacity()).then_some(FinishReason::Length))
    }

    /// Writes the tokens that must come next, if there are any.
    pub fn steer(&mut self, earlier: &Earlier) -> Option<FinishReason> {
        let forced = self.job.output.forced().filter(|_| self.job.output.remaining() > 0)?;
        self.force(forced, earlier)
    }

    /// Takes the draws for as long as the token that was fed before each is the one that was drawn.
    ///
    /// The noise of a draw depends only on its position, so this gives what plain decoding gives.
    fn accept(
        &mut self,
        ticket: Ticket,
        mut output: Output,
        program: &mut dyn Program,
        earlier: &Earlier,
    ) -> Result<Option<FinishReason>> {
        self.draws -= 1;
        self.job.output.note_draw();
        let draft = std::mem::take(&mut self.draft);
        let first = ticket.end - draft.len();
        let (mut sound, mut ending) = (first, None);
        for row in 0..ticket.rows {
            let token = self.draw(&mut output, row, ticket.rows)?;
            if let Some(replacement) = self.job.output.replacement(token) {
                ending = self.force(replacement, earlier);
                break;
            }
            ending = self.job.write(token, earlier).or_else(|| self.steer(earlier));
            let was_fed = draft.is_empty() || draft.get(row) == Some(&token);
            // The device has drawn the next token without the grammar that this one began.
            let needs_mask = matches!(output, Output::Tokens(_)) && self.job.needs_logits();
            if !was_fed || needs_mask {
                break;
            }
            sound += 1;
            if ending.is_some() || ticket.epoch != self.epoch {
                break;
            }
        }
        let accepted = draft.len().min(sound - first);
        self.job.output.note_draft(draft.len(), accepted);
        self.verdict = (self.is_from_head && !draft.is_empty()).then_some((draft.len(), accepted));
        if self.fed > sound {
            program.truncate(self.state, sound)?;
            self.fed = sound;
            self.trail.cut(sound);
            self.void_draws();
        }
        Ok(ending)
    }

    fn draw(&mut self, output: &mut Output, row: usize, rows: usize) -> Result<u32> {
        let Job { tokens, sampler, output: events, .. } = &mut self.job;
        let position = tokens.len();
        let token = match output {
            Output::Tokens(tokens) if tokens.len() == rows => tokens[row],
            Output::Logits(logits) if rows > 0 => {
                let width = logits.len() / rows;
                let logits = &mut logits[row * width..][..width];
                let (token, logprobs) =
                    sampler.draw(logits, position, |logits| events.mask(logits))?;
                logprobs.into_iter().for_each(|logprobs| events.send(Event::Logprobs(logprobs)));
                token
            }
            _ => {
                return Err(Error::Internal(
                    "the backend's output is not what the step asked for".into(),
                ));
            }
        };
        if token == Sampling::NO_TOKEN { Err(Error::InvalidLogits { position }) } else { Ok(token) }
    }

    fn force(&mut self, tokens: Vec<u32>, earlier: &Earlier) -> Option<FinishReason> {
        self.void_draws();
        tokens.into_iter().find_map(|token| self.job.write(token, earlier))
    }

    fn void_draws(&mut self) {
        self.epoch += 1;
        self.draws = 0;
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
