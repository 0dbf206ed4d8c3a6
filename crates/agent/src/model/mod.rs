//! Whatever answers: a model in this process, or one behind a URL.

mod endpoint;
mod local;
mod wire;

use async_trait::async_trait;
use emelex_engine::Generation;

pub use self::endpoint::Endpoint;
use crate::{Cancel, Chat, Event, FinishReason, Message, Options, Progress, Result, Usage};

/// A model that can continue a conversation.
#[async_trait]
pub trait LanguageModel: Send + Sync {
    /// The tokens that a prompt and its reply may have together.
    fn context_tokens(&self) -> usize;

    /// The tokens of a text. Without a tokenizer, this is a cautious guess.
    fn count_tokens(&self, text: &str) -> usize {
        text.len().div_ceil(3)
    }

    /// Whether it must be shown worked examples of the built-in tools before the conversation.
    fn needs_examples(&self) -> bool {
        false
    }

    /// Starts reading a prompt that the next one will begin with, if that saves time later.
    /// Dropping the result stops it.
    fn read_ahead(&self, _request: Request) -> Option<Generation> {
        None
    }

    /// Writes the next message, and reports its parts as they come.
    ///
    /// Once `cancel` fires, this stops the work and gives [`Error::Cancelled`](crate::Error).
    async fn reply(&self, request: Request, cancel: &Cancel, report: OnDelta<'_>) -> Result<Reply>;
}

/// Takes the parts of a reply.
pub type OnDelta<'a> = &'a mut (dyn FnMut(Delta) + Send);

/// A conversation to continue.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// The messages and the tools.
    pub chat: Chat,
    /// How to write.
    pub options: Options,
}

/// Part of a reply.
#[derive(Clone, Debug, PartialEq)]
pub enum Delta {
    /// More tokens have been read or written.
    Progress(Progress),
    /// More of the answer.
    Text(String),
    /// More of the reasoning.
    Reasoning(String),
    /// More of a call's arguments.
    Arguments(String),
    /// Something that the user should know.
    Warning(String),
    /// A model that runs tools of its own has called or finished one.
    Tool(Event),
}

/// A whole reply.
#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    /// The assistant's message, with its complete calls.
    pub message: Message,
    /// Whether it also had a call that was cut off or cannot be read.
    pub has_broken_call: bool,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The tokens that it read and wrote, or zeros if they are not known.
    pub usage: Usage,
}

impl From<Message> for Reply {
    /// A reply that ended of its own accord.
    fn from(message: Message) -> Self {
        let has_calls = !message.tool_calls.is_empty();
        let finish_reason = if has_calls { FinishReason::ToolCalls } else { FinishReason::Stop };
        Self { message, has_broken_call: false, finish_reason, usage: Usage::default() }
    }
}

/// Waits for one reply.
pub async fn ask(
    model: &dyn LanguageModel,
    chat: Chat,
    options: Options,
    cancel: &Cancel,
) -> Result<Reply> {
    model.reply(Request { chat, options }, cancel, &mut drop).await
}
