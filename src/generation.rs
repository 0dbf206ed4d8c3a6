//! Requests to a model, and what comes back.

pub use emelex_engine::{
    Canceller, Candidate, Completion, Drafts, Error, Event, FinishReason, Generation, Logprobs,
    Options, Reply, Timings, Usage,
};
use emelex_engine::{Prompt, Request};
use emelex_prompt::Chat;
pub use emelex_prompt::{Message, Role, Thinking, ToolCall, ToolChoice};
use serde_json::Value;

use crate::config::InferenceConfig;

/// What to ask a model. Whatever is unset comes from the settings, and then from the checkpoint.
#[derive(Clone, Debug)]
#[must_use]
pub struct GenerationRequest {
    input: Input,
    thinking: Option<Thinking>,
    options: Options,
    schema: Option<Value>,
}

#[derive(Clone, Debug)]
enum Input {
    Text(String),
    Raw(String),
    Chat(Vec<Message>),
}

impl GenerationRequest {
    /// Asks for an answer to one message. A model without a chat template continues the text instead.
    pub fn text(text: impl Into<String>) -> Self {
        Self::new(Input::Text(text.into()))
    }

    /// Asks for the next message of a conversation.
    pub fn chat(messages: impl Into<Vec<Message>>) -> Self {
        Self::new(Input::Chat(messages.into()))
    }

    /// Asks for a continuation of `text`, with no template. Control tokens spelled out in it are real.
    pub fn raw(text: impl Into<String>) -> Self {
        Self::new(Input::Raw(text.into()))
    }

    /// Replaces all options of sampling and stopping.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Whether the model reasons before it answers.
    pub fn thinking(self, thinking: Thinking) -> Self {
        Self { thinking: Some(thinking), ..self }
    }

    /// Shows the model a JSON Schema after the last message, and holds its answer to it.
    pub fn schema(self, schema: Value) -> Self {
        Self { schema: Some(schema), ..self }
    }

    fn new(input: Input) -> Self {
        Self { input, thinking: None, options: Options::default(), schema: None }
    }

    pub(crate) fn resolve(self, config: &InferenceConfig, has_template: bool) -> Request {
        let thinking = self.thinking.or(config.thinking).unwrap_or_default();
        let chat = |messages| {
            let mut chat = Chat { thinking, ..Chat::new(messages) };
            self.schema.iter().for_each(|schema| chat.show_schema(schema));
            Prompt::Chat(chat)
        };
        let prompt = match self.input {
            Input::Text(text) if has_template || thinking == Thinking::On => {
                chat(vec![Message::user(text)])
            }
            Input::Text(text) | Input::Raw(text) => Prompt::Text(text),
            Input::Chat(messages) => chat(messages),
        };
        let options = Options { schema: self.schema.or(self.options.schema), ..self.options };
        Request { prompt, options: with_defaults(options, config) }
    }
}

/// Fills in what `asked` leaves to the user's settings.
pub(crate) fn with_defaults(asked: Options, config: &InferenceConfig) -> Options {
    Options {
        max_tokens: asked.max_tokens.or(config.max_tokens.map(Into::into)),
        temperature: asked.temperature.or(config.temperature),
        top_p: asked.top_p.or(config.top_p),
        top_k: asked.top_k.or(config.top_k),
        min_p: asked.min_p.or(config.min_p),
        seed: asked.seed.or(config.seed),
        ..asked
    }
}
