//! The engine's end of a request: turns its tokens into events, and says when it is over.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use emelex_prompt::{Part, ReplyParser};

use crate::{
    Canceller, Completion, Drafts, Error, Event, FinishReason, Generation, Result, Timings, Usage,
};

/// A shorter prompt says little about the speed of reading.
const TIMED_TOKENS: usize = 256;

/// When a reply ends, and when its reasoning does.
pub(crate) struct Bounds {
    pub max_tokens: usize,
    pub stop_tokens: Vec<u32>,
    pub thinking_budget: Option<usize>,
}

pub(crate) struct Output {
    events: flume::Sender<Result<Event>>,
    canceller: Canceller,
    written: Arc<AtomicUsize>,
    parser: Option<ReplyParser>,
    bounds: Bounds,
    usage: Usage,
    reasoning_tokens: usize,
    has_replaced_stop: bool,
    drafts: Drafts,
    diverged_at: Option<usize>,
    processed: Option<usize>,
    submitted: Instant,
    started: Option<Instant>,
    first_token: Option<Instant>,
}

impl Output {
    pub fn new(
        parser: Option<ReplyParser>,
        bounds: Bounds,
        prompt_tokens: usize,
        submitted: Instant,
    ) -> (Self, Generation) {
        let (events, receiver) = flume::unbounded();
        let canceller = Canceller::default();
        let generation = Generation::new(receiver, canceller.clone());
        let output = Self {
            events,
            canceller,
            written: generation.written.clone(),
            parser,
            bounds,
            usage: Usage { prompt_tokens, ..Usage::default() },
            reasoning_tokens: 0,
            has_replaced_stop: false,
            drafts: Drafts::default(),
            diverged_at: None,
            processed: None,
            submitted,
            started: None,
            first_token: None,
        };
        (output, generation)
    }

    pub fn is_cancelled(&self) -> bool {
        self.canceller.is_cancelled()
    }

    /// The tokens that the reply may still take.
    pub fn remaining(&self) -> usize {
        self.bounds.max_tokens - self.usage.completion_tokens
    }

    /// Notes the first start of a request, which may be set aside and started again.
    pub fn start(&mut self, cached: usize, diverged_at: Option<usize>) {
        if self.started.is_none() {
            (self.usage.cached_tokens, self.diverged_at) = (cached, diverged_at);
            self.started = Some(Instant::now());
            self.progress(cached);
        }
    }

    pub fn progress(&mut self, processed: usize) {
        if Some(processed) > self.processed {
            self.processed = Some(processed);
            let Usage { prompt_tokens: total, cached_tokens: cached, .. } = self.usage;
            self.send(Event::Progress { processed, total, cached });
        }
    }

    pub fn note_draw(&mut self) {
        self.first_token.get_or_insert_with(Instant::now);
    }

    pub fn note_draft(&mut self, proposed: usize, accepted: usize) {
        self.drafts.proposed += proposed;
        self.drafts.accepted += accepted;
    }

    /// How long each token of a long prompt took.
    pub fn seconds_per_token(&self) -> Option<f64> {
        let read = self.usage.prompt_tokens - self.usage.cached_tokens;
        let seconds = (self.first_token? - self.started?).as_secs_f64();
        (read >= TIMED_TOKENS).then(|| seconds / read as f64)
    }

    pub fn is_constrained(&self) -> bool {
        self.parser.as_ref().is_some_and(ReplyParser::is_constrained)
    }

    /// Rules out the tokens that the grammar in force forbids.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        Ok(self.parser.as_mut().map_or(Ok(()), |parser| parser.mask(logits))?)
    }

    /// Whether the next token may be replaced, or may begin a grammar.
    pub fn may_intervene(&self) -> bool {
        self.replaces_stop() || self.parser.as_ref().is_some_and(ReplyParser::has_grammars)
    }

    /// Whether a stop token would be replaced now. A model that stops mid-thought would leave the
    /// answer empty, so once it is made to end its reasoning instead.
    fn replaces_stop(&self) -> bool {
        self.is_reasoning() && !self.has_replaced_stop && !self.bounds.stop_tokens.is_empty()
    }

    /// The tokens to write instead of a drawn one.
    pub fn replacement(&mut self, token: u32) -> Option<Vec<u32>> {
        let parser = self.parser.as_ref()?;
        if !(self.replaces_stop() && self.bounds.stop_tokens.contains(&token)) {
            return parser.amendment(token);
        }
        self.has_replaced_stop = true;
        Some(parser.end_of_reasoning().into())
    }

    /// The tokens that must be written next, whatever the model would draw.
    pub fn forced(&self) -> Option<Vec<u32>> {
        let parser = self.parser.as_ref().filter(|parser| parser.can_end_reasoning())?;
        (self.reasoning_tokens >= self.bounds.thinking_budget?)
            .then(|| parser.end_of_reasoning().into())
    }

    /// Adds a token to the reply, and says why that ends it, if it does.
    pub fn write(&mut self, token: u32) -> Option<FinishReason> {
        self.usage.completion_tokens += 1;
        self.written.store(self.usage.completion_tokens, Ordering::Relaxed);
        if self.bounds.stop_tokens.contains(&token) {
            return Some(FinishReason::Stop);
        }
        self.reasoning_tokens += usize::from(self.is_reasoning());
        let parts = self.parser.as_mut().map(|parser| parser.push(token));
        self.send_parts(parts);
        if self.parser.as_ref().is_some_and(ReplyParser::stopped) {
            Some(FinishReason::Stop)
        } else {
            (self.remaining() == 0).then_some(FinishReason::Length)
        }
    }

    pub fn complete(&mut self, reason: FinishReason, tokens: Vec<u32>, prompt_logprobs: Vec<f32>) {
        let finished = Instant::now();
        let parts = self.parser.as_mut().map(|parser| parser.finish(reason != FinishReason::Stop));
        self.send_parts(parts);
        let has_calls = self.parser.as_ref().is_some_and(ReplyParser::has_calls);
        let finish_reason = if reason == FinishReason::Stop && has_calls {
            FinishReason::ToolCalls
        } else {
            reason
        };
        let timings = Timings {
            submitted: self.submitted,
            started: self.started.unwrap_or(finished),
            first_token: self.first_token.unwrap_or(finished),
            finished,
        };
        self.send(Event::Completed(Completion {
            finish_reason,
            usage: self.usage,
            timings,
            tokens,
            prompt_logprobs,
            stop_string: self.parser.as_ref().and_then(ReplyParser::stop_string).map(Into::into),
            reasoning_tokens: self.reasoning_tokens,
            drafts: self.drafts,
            diverged_at: self.diverged_at,
        }));
    }

    pub fn fail(&self, error: Error) {
        self.events.send(Err(error)).ok();
    }

    /// A reader that has gone has also cancelled the request, so a failure needs no handling.
    pub fn send(&self, event: Event) {
        self.events.send(Ok(event)).ok();
    }

    fn send_parts(&self, parts: Option<Vec<Part>>) {
        parts.into_iter().flatten().for_each(|part| self.send(part.into()));
    }

    fn is_reasoning(&self) -> bool {
        self.parser.as_ref().is_some_and(ReplyParser::is_reasoning)
    }
}
