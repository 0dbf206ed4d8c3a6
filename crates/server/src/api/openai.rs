//! What OpenAI's three APIs have in common.

use emelex_prompt::{Role, Tool, ToolChoice};
use serde::Deserialize;
use serde_json::{Value, json};

use super::fields::TextOrList;
use super::{Fields, Frames, merged, shared};
use crate::error::{Error, Kind, Result};
use crate::reply::{Ending, Reply, Sample, Token};

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Speaker {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

impl From<Speaker> for Role {
    fn from(speaker: Speaker) -> Self {
        match speaker {
            Speaker::System => Self::System,
            Speaker::User => Self::User,
            Speaker::Assistant => Self::Assistant,
            Speaker::Tool => Self::Tool,
        }
    }
}

/// A piece of a message.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Part {
    #[serde(alias = "input_text", alias = "output_text")]
    #[serde(alias = "reasoning_text", alias = "summary_text", alias = "refusal")]
    Text {
        #[serde(alias = "refusal")]
        text: String,
    },
    #[serde(alias = "input_image", alias = "input_audio", alias = "input_file", alias = "file")]
    ImageUrl,
}

impl From<String> for Part {
    fn from(text: String) -> Self {
        Self::Text { text }
    }
}

pub(super) type Content = TextOrList<Part>;

pub(super) fn text(content: Content, role: Role, field: &str) -> Result<String> {
    let mut joined = String::new();
    for part in content.0 {
        match part {
            Part::Text { text } => shared::append(&mut joined, &text),
            Part::ImageUrl => shared::append(&mut joined, &shared::media(role, field)?),
        }
    }
    Ok(joined)
}

/// The form of the answer. Chat completions nest the schema one level deeper than responses.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Format {
    Text,
    JsonObject { schema: Option<Value> },
    JsonSchema { schema: Option<Value>, json_schema: Option<Nested> },
}

#[derive(Deserialize)]
pub(super) struct Nested {
    schema: Option<Value>,
}

impl Format {
    pub fn schema(format: Option<Self>, field: &str) -> Result<Option<Value>> {
        match format {
            None | Some(Self::Text) => Ok(None),
            Some(Self::JsonObject { schema }) => Ok(schema.or(Some(json!({"type": "object"})))),
            Some(Self::JsonSchema { schema, json_schema }) => {
                let schema = schema.or(json_schema.and_then(|nested| nested.schema));
                schema.map(Some).ok_or_else(|| Error::invalid(field, "the schema is missing"))
            }
        }
    }
}

/// Which tool to call. Chat completions nest the name one level deeper than responses.
#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase", expecting = "auto, none, required, or a function by its name")]
pub(super) enum Choice {
    #[default]
    Auto,
    None,
    Required,
    #[serde(untagged)]
    Named(Named),
    #[serde(untagged)]
    Nested {
        function: Named,
    },
}

#[derive(Deserialize)]
pub(super) struct Named {
    name: String,
}

impl Choice {
    /// Gives the engine's choice. A model that must not call is shown no tools.
    pub fn apply(self, tools: &mut Vec<Tool>) -> ToolChoice {
        match self {
            Self::Auto => {}
            Self::None => tools.clear(),
            Self::Required => return ToolChoice::Required,
            Self::Named(named) | Self::Nested { function: named } => {
                return ToolChoice::Named(named.name);
            }
        }
        ToolChoice::Auto
    }
}

/// The envelope of chat completions and of plain ones.
pub(super) struct Envelope {
    id_prefix: &'static str,
    streams_usage: bool,
    wants_samples: bool,
    samples_sent: usize,
}

impl Envelope {
    pub fn read(fields: &Fields, id_prefix: &'static str, wants_samples: bool) -> Result<Self> {
        #[derive(Default, Deserialize)]
        struct StreamOptions {
            include_usage: Option<bool>,
        }
        fields.refuse("n", json!(1), "send a request for each choice")?;
        fields.refuse("logit_bias", json!({}), "constrain the answer with a schema")?;
        let StreamOptions { include_usage } = fields.or_default("stream_options")?;
        let streams_usage = include_usage == Some(true);
        Ok(Self { id_prefix, streams_usage, wants_samples, samples_sent: 0 })
    }

    pub fn samples<'a>(&self, reply: &'a Reply) -> Option<&'a [Sample]> {
        self.wants_samples.then_some(&reply.samples)
    }

    /// The samples since the last call, if there are any.
    pub fn new_samples<'a>(&mut self, reply: &'a Reply) -> Option<&'a [Sample]> {
        let from = std::mem::replace(&mut self.samples_sent, reply.samples.len());
        Some(&reply.samples[from..]).filter(|samples| !samples.is_empty())
    }

    pub fn whole(&self, reply: &Reply, object: &str, choice: Value) -> Value {
        merged(self.wrap(reply, object, Some(choice)), usage(reply))
    }

    /// Sends a choice and, once the reply has ended, what closes the stream.
    pub fn send(&self, reply: &Reply, object: &str, choice: Value, frames: &mut Frames) {
        frames.data(self.wrap(reply, object, Some(choice)));
        if reply.ending.is_some() {
            if self.streams_usage {
                frames.data(merged(self.wrap(reply, object, None), usage(reply)));
            }
            frames.data("[DONE]");
        }
    }

    fn wrap(&self, reply: &Reply, object: &str, choice: Option<Value>) -> Value {
        let finish_reason = reply.ending.as_ref().map(|ending| match ending {
            Ending::Stop | Ending::StopString(_) => "stop",
            Ending::Calls => "tool_calls",
            Ending::Length => "length",
        });
        let complete = |choice| merged(choice, json!({"index": 0, "finish_reason": finish_reason}));
        json!({
            "id": format!("{}{}", self.id_prefix, reply.id),
            "object": object,
            "created": reply.created,
            "model": reply.model,
            "choices": Vec::from_iter(choice.map(complete)),
        })
    }
}

fn usage(reply: &Reply) -> Value {
    let usage = reply.usage;
    json!({"usage": {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
    }})
}

pub(super) fn logprobs(samples: &[Sample]) -> Value {
    let spell = |token: &Token| json!({"token": token.text(), "bytes": token.bytes, "logprob": token.logprob});
    let entry = |sample: &Sample| {
        let top: Value = sample.top.iter().map(spell).collect();
        merged(spell(&sample.chosen), json!({"top_logprobs": top}))
    };
    samples.iter().map(entry).collect()
}

pub(crate) fn error(error: &Error) -> Value {
    let (kind, code) = match error.kind {
        Kind::Overflow => ("invalid_request_error", Some("context_length_exceeded")),
        Kind::Unauthorized => ("invalid_request_error", Some("invalid_api_key")),
        Kind::UnknownModel => ("invalid_request_error", Some("model_not_found")),
        Kind::TooLarge => ("invalid_request_error", Some("request_too_large")),
        Kind::Invalid | Kind::UnknownRoute | Kind::WrongMethod | Kind::TooSlow => {
            ("invalid_request_error", None)
        }
        Kind::QueueFull => ("rate_limit_error", Some("rate_limit_exceeded")),
        Kind::Unavailable | Kind::Internal => ("server_error", Some("server_error")),
    };
    json!({"error": {"message": error.message, "type": kind, "param": error.field, "code": code}})
}
