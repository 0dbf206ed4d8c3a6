//! The parts of a request that mean the same in every API.

use emelex_engine::{Options, Prompt, Request};
use emelex_prompt::{Chat, Role, Thinking, Tool};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Fields;
use crate::ask::Ask;
use crate::error::{Error, Result};

/// Completes a request with the model's name and the sampling, which is spelled alike everywhere.
pub(super) fn ask(fields: &Fields, mut prompt: Prompt, options: Options) -> Result<Ask> {
    if let (Prompt::Chat(chat), Some(schema)) = (&mut prompt, &options.schema) {
        chat.show_schema(schema);
    }
    let seed: Option<i128> = fields.get("seed")?;
    let top_k: Option<i64> = fields.get("top_k")?;
    let options = Options {
        temperature: fields.get("temperature")?,
        top_p: fields.get("top_p")?,
        min_p: fields.get("min_p")?,
        // Other local servers take -1 for "all tokens" and for "any seed".
        top_k: top_k.map(|count| count.try_into().unwrap_or(0)),
        seed: seed.filter(|&seed| seed != -1).map(|seed| seed as u64),
        repetition_penalty: fields.get("repetition_penalty")?,
        presence_penalty: fields.or_default("presence_penalty")?,
        frequency_penalty: fields.or_default("frequency_penalty")?,
        ignore_stop_tokens: fields.or_default("ignore_eos")?,
        ..options
    };
    Ok(Ask {
        model: fields.get("model")?.filter(|name: &String| !name.is_empty()),
        request: Request { prompt, options },
        is_streamed: fields.or_default("stream")?,
    })
}

pub(super) fn tool(name: String, description: Option<String>, parameters: Option<Value>) -> Tool {
    let parameters = parameters.unwrap_or_else(|| json!({"type": "object", "properties": {}}));
    Tool { name, description: description.unwrap_or_default(), parameters }
}

/// How hard to think.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Effort {
    None,
    #[serde(alias = "minimal")]
    Low,
    Medium,
    #[serde(alias = "xhigh", alias = "max")]
    High,
}

impl Effort {
    pub fn apply(effort: Option<Self>, chat: &mut Chat) {
        let level = match effort {
            None => return,
            Some(Self::None) => return chat.thinking = Thinking::Off,
            Some(Self::Low) => "low",
            Some(Self::Medium) => "medium",
            Some(Self::High) => "high",
        };
        chat.variables.insert("reasoning_effort".into(), level.into());
    }
}

/// What stands for an image, a sound or a file in a message from `role`.
///
/// An agent cannot take a tool's result out of its history, so refusing one would end its session.
pub(super) fn media(role: Role, field: &str) -> Result<String> {
    if role == Role::Tool {
        Ok("[The tool gave an image or a file, which this model cannot read.]".into())
    } else {
        Err(Error::invalid(field, "the model reads only text; leave out images, sounds and files"))
    }
}

/// Adds one more part to a message's text.
pub(super) fn append(text: &mut String, part: &str) {
    if !text.is_empty() && !part.is_empty() {
        text.push('\n');
    }
    text.push_str(part);
}
