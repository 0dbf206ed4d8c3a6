//! What a request gives back.

use std::time::{Duration, Instant};

use emelex_prompt::{Part, ToolCall};
use serde::{Deserialize, Serialize};

/// Something that happened to a request. The last one is [`Event::Completed`], unless it fails.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The request has started, or more of its prompt has been read.
    Progress {
        /// The prompt tokens that are done, the cached ones included.
        processed: usize,
        /// All prompt tokens.
        total: usize,
        /// The prompt tokens that came from the cache.
        cached: usize,
    },
    /// More of the answer, in whole characters.
    Text(String),
    /// More of the reasoning, in whole characters.
    Reasoning(String),
    /// A call has begun. Its arguments follow, and then [`Event::ToolCall`] or [`Event::BrokenCall`].
    CallStarted {
        /// The id that the call will have.
        id: String,
        /// The tool's name.
        name: String,
    },
    /// More of the JSON of the open call's arguments.
    CallArguments(String),
    /// A complete call.
    ToolCall(ToolCall),
    /// The text of a call that was cut off or cannot be read. It must not be run.
    BrokenCall(String),
    /// A token was sampled. This comes before the token's text.
    Logprobs(Logprobs),
    /// Something that the user should know, though the request goes on.
    Warning(String),
    /// The request has ended.
    Completed(Completion),
}

impl From<Part> for Event {
    fn from(part: Part) -> Self {
        match part {
            Part::Text(text) => Self::Text(text),
            Part::Reasoning(text) => Self::Reasoning(text),
            Part::CallStarted { id, name } => Self::CallStarted { id, name },
            Part::CallArguments(json) => Self::CallArguments(json),
            Part::ToolCall(call) => Self::ToolCall(call),
            Part::BrokenCall(text) => Self::BrokenCall(text),
        }
    }
}

/// The model's own distribution at one token, before penalties, temperature and filters.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Logprobs {
    /// The token that was drawn.
    pub chosen: Candidate,
    /// The likeliest tokens, in descending order.
    pub top: Vec<Candidate>,
}

/// A token and how likely it was.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Candidate {
    /// The token's id.
    pub token: u32,
    /// The natural logarithm of its probability.
    pub logprob: f32,
}

/// How a request ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Completion {
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The tokens that it read and wrote.
    pub usage: Usage,
    /// When its phases began.
    pub timings: Timings,
    /// The tokens that it wrote, with the stop token.
    pub tokens: Vec<u32>,
    /// What [`Engine::score`](crate::Engine::score) found; empty for other requests.
    pub prompt_logprobs: Vec<f32>,
    /// The stop string that ended it, if one did.
    pub stop_string: Option<String>,
    /// How many of the tokens that it wrote were reasoning.
    pub reasoning_tokens: usize,
    /// What speculation did.
    pub drafts: Drafts,
    /// The first prompt token that differs from the closest cached sequence, if one does. It shows
    /// where a client or a template has rewritten history.
    pub diverged_at: Option<usize>,
}

/// The tokens that were guessed ahead of the model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Drafts {
    /// All that were checked.
    pub proposed: usize,
    /// Those that the model drew too.
    pub accepted: usize,
}

/// Why a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    /// The model wrote a stop token or a stop string.
    Stop,
    /// The model stopped, and waits for the results of its calls.
    ToolCalls,
    /// The reply reached `max_tokens` or the end of the context.
    Length,
    /// The caller cancelled it.
    Cancelled,
}

/// The tokens of one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// The whole prompt, the cached tokens included.
    pub prompt_tokens: usize,
    /// The prompt tokens that came from the cache.
    pub cached_tokens: usize,
    /// The reply, with its reasoning and its stop token.
    pub completion_tokens: usize,
}

/// When a request's phases began. A phase that it never reached begins at `finished`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timings {
    /// It was handed to the engine, not yet tokenized.
    pub submitted: Instant,
    /// It left the queue.
    pub started: Instant,
    /// Its prompt had been read and its first token drawn.
    pub first_token: Instant,
    /// It ended.
    pub finished: Instant,
}

impl Timings {
    /// The time spent on the prompt tokens that were not cached.
    pub fn prefill(&self) -> Duration {
        self.first_token - self.started
    }

    /// The time spent on the tokens after the first.
    pub fn decode(&self) -> Duration {
        self.finished - self.first_token
    }
}
