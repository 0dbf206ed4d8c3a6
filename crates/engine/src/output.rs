//! The engine's end of a request: turns its tokens into events, and says when it is over.

use std::time::Instant;

use emelex_prompt::{Part, ReplyParser};

use crate::{
    Canceller, Completion, Error, Event, FinishReason, Generation, Result, Timings, Usage,
};

/// When a reply ends, and when its reasoning does.
pub(crate) struct Bounds {
    pub max_tokens: usize,
    pub stop_tokens: Vec<u32>,
    pub thinking_budget: Option<usize>,
}

pub(crate) struct Output {
    events: flume::Sender<Result<Event>>,
    canceller: Canceller,
    parser: Option<ReplyParser>,
    bounds: Bounds,
    usage: Usage,
    reasoning_tokens: usize,
    has_replaced_stop: bool,
    has_calls: bool,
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
            parser,
            bounds,
            usage: Usage { prompt_tokens, ..Usage::default() },
            reasoning_tokens: 0,
            has_replaced_stop: false,
            has_calls: false,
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

    pub fn start(&mut self, cached: usize) {
        self.usage.cached_tokens = cached;
        self.started = Some(Instant::now());
        self.progress(cached);
    }

    pub fn progress(&self, processed: usize) {
        self.send(Event::Progress {
            processed,
            total: self.usage.prompt_tokens,
            cached: self.usage.cached_tokens,
        });
    }

    pub fn note_draw(&mut self) {
        self.first_token.get_or_insert_with(Instant::now);
    }

    /// Whether a stop token would be replaced now. A model that stops mid-thought would leave the
    /// answer empty, so once it is made to end its reasoning instead.
    pub fn replaces_stop(&self) -> bool {
        self.is_reasoning() && !self.has_replaced_stop && !self.bounds.stop_tokens.is_empty()
    }

    /// The tokens to write instead of a drawn one.
    pub fn replacement(&mut self, token: u32) -> Option<Vec<u32>> {
        let parser = self
            .parser
            .as_ref()
            .filter(|_| self.replaces_stop() && self.bounds.stop_tokens.contains(&token))?;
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
        let finish_reason = if reason == FinishReason::Stop && self.has_calls {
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
        }));
    }

    pub fn fail(&self, error: Error) {
        self.events.send(Err(error)).ok();
    }

    /// A reader that has gone has also cancelled the request, so a failure needs no handling.
    pub fn send(&self, event: Event) {
        self.events.send(Ok(event)).ok();
    }

    fn send_parts(&mut self, parts: Option<Vec<Part>>) {
        for part in parts.into_iter().flatten() {
            self.has_calls |= matches!(part, Part::ToolCall(_));
            self.send(part.into());
        }
    }

    fn is_reasoning(&self) -> bool {
        self.parser.as_ref().is_some_and(ReplyParser::is_reasoning)
    }
}
