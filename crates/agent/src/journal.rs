//! Where an agent keeps its conversation.

use crate::{BoxError, Message, Summary, ToolCall};

/// Makes a conversation durable. Each method is all or nothing, and returns once it is safe.
///
/// Calls run one at a time, in order. An assistant's message plans its calls, [`Self::start`]
/// comes before a call has any effect, and a tool message completes the first open call.
pub trait Journal: Send + Sync {
    /// Adds messages at the end.
    fn append(&mut self, messages: &[Message]) -> Result<(), BoxError>;

    /// Notes that the first open call is about to run. If this fails, it does not run.
    fn start(&mut self, call: &ToolCall) -> Result<(), BoxError>;

    /// Keeps a summary that stands for the first messages from now on.
    fn summarize(&mut self, summary: &Summary) -> Result<(), BoxError>;
}
