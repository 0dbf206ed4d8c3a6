//! Drawing facts from a conversation.

use emelex_agent::{Cancel, LanguageModel, Message, Options, Role, ask_briefly, pieces};
use serde::Deserialize;
use serde_json::json;

use crate::{Error, Result};

const MOST_FACTS: usize = 5;
const KEY_CHARS: usize = 60;
const TEXT_CHARS: usize = 300;
const INSTRUCTION: &str = "List the lasting facts in this conversation that would help with later \
    work on the same project: the user's preferences and rules, decisions, commands and \
    conventions. Leave out passing details, guesses and credentials. Answer in JSON, as \
    {\"facts\": [{\"key\": \"short-name\", \"text\": \"One full sentence.\"}]}. The list may be empty.";

#[derive(Deserialize)]
struct Facts {
    facts: Vec<Fact>,
}

#[derive(Deserialize)]
pub struct Fact {
    pub key: String,
    pub text: String,
}

/// Only what the user and the assistant said is read. A file or a page must not write to memory.
pub async fn distill(
    model: &dyn LanguageModel,
    session: &str,
    messages: &[Message],
    cancel: &Cancel,
) -> Result<Vec<Fact>> {
    let is_speech = |message: &&Message| {
        matches!(message.role, Role::User | Role::Assistant) && !message.content.is_empty()
    };
    let speech = messages.iter().filter(is_speech);
    let speech: Vec<_> =
        speech.map(|message| Message::new(message.role, &message.content)).collect();
    let object = |properties: serde_json::Value, required: &[&str]| json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
    let text = |most: usize| json!({"type": "string", "maxLength": most});
    let fact = object(json!({"key": text(KEY_CHARS), "text": text(TEXT_CHARS)}), &["key", "text"]);
    let facts = json!({"facts": {"type": "array", "items": fact, "maxItems": MOST_FACTS}});
    let options = Options {
        max_tokens: Some((model.context_tokens() / 3).min(2048)),
        temperature: Some(0.0),
        schema: Some(object(facts, &["facts"])),
        conversation: Some(session.into()),
        ..Options::default()
    };
    let mut found = Vec::new();
    for piece in pieces(model, &speech, model.context_tokens() / 2) {
        let prompt = format!("<conversation>\n{piece}</conversation>\n\n{INSTRUCTION}");
        let answer = ask_briefly(model, prompt, options.clone(), cancel).await?;
        let Facts { facts } = serde_json::from_str(&answer).map_err(|error| {
            Error::Invalid(format!("the model did not answer with a list of facts: {error}"))
        })?;
        found.extend(facts.into_iter().take(MOST_FACTS).filter_map(Fact::tidy));
    }
    Ok(found)
}

impl Fact {
    /// Keys take one spelling, so that a fact that comes up again becomes a new version.
    fn tidy(self) -> Option<Self> {
        let words =
            self.key.split(|char: char| !char.is_alphanumeric()).filter(|word| !word.is_empty());
        let key: String =
            words.collect::<Vec<_>>().join("-").to_lowercase().chars().take(KEY_CHARS).collect();
        let text: String = self.text.trim().chars().take(4 * TEXT_CHARS).collect();
        (!key.is_empty() && !text.is_empty()).then_some(Self { key, text })
    }
}
