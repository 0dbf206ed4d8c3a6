//! What a turn reports as it goes.

use serde::Serialize;

use crate::{ApprovalRequest, ToolCall, Turn};

/// Something that happened in a turn. The last is `TurnCompleted`, `TurnFailed` or `Cancelled`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "the variants explain their fields")]
pub enum Event {
    /// The message has been taken.
    TurnStarted,
    /// The model has read or written more of this step's tokens.
    ModelProgress(Progress),
    /// More of the answer.
    TextDelta { text: String },
    /// More of the reasoning.
    ReasoningDelta { text: String },
    /// The model has made a call, which is dealt with next.
    ToolCall(ToolCall),
    /// The approver is about to be asked.
    ApprovalRequested(ApprovalRequest),
    /// The approver has answered.
    ApprovalResolved { id: String, approved: bool },
    /// A call is running. One that is refused or invalid never starts.
    ToolStarted { id: String, name: String },
    /// A call's result has been saved. `output` is what the model is told.
    ToolCompleted { id: String, name: String, output: String, is_error: bool },
    /// The context is nearly full, so earlier messages are being summarized.
    Compacting,
    /// A summary now stands for this many messages.
    Compacted { messages: usize },
    /// Something that the user should know, though the turn goes on.
    Warning { message: String },
    /// The answer has been saved.
    TurnCompleted(Turn),
    /// The turn ended without an answer.
    TurnFailed { message: String },
    /// The caller stopped the turn.
    Cancelled,
}

/// The tokens of one request to the model, so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Progress {
    /// The prompt tokens that are done, the cached ones included.
    pub processed: usize,
    /// All prompt tokens.
    pub total: usize,
    /// The prompt tokens that came from the cache.
    pub cached: usize,
    /// The tokens of the reply.
    pub written: usize,
}
