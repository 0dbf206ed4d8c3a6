//! Chat templates, rendered as `transformers` renders them.

mod adapt;
mod context;
mod generic;
mod jinja;
mod probe;
mod python;

use serde_json::{Map, Value};

use self::jinja::Jinja;
pub use self::probe::Capabilities;
use self::probe::Traits;
use crate::dialect::{Calls, Dialect};
use crate::escape::Escaper;
use crate::{Chat, Error, Files, Result, Thinking};

/// A checkpoint's chat template, and what it was found to support.
pub struct Template {
    jinja: Jinja,
    traits: Traits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    GenerationPrompt,
    LastMessage,
}

impl Template {
    /// Reads a checkpoint's template, if it has one. This needs no `tokenizer.json`.
    pub fn load(files: &Files) -> Result<Option<Self>> {
        Self::with_config(files, &files.json("tokenizer_config.json")?)
    }

    pub(crate) fn with_config(files: &Files, config: &Value) -> Result<Option<Self>> {
        let (default, for_tools) = match files.text("chat_template.jinja")? {
            Some(source) => (
                Some(source.into()),
                files.text("additional_chat_templates/tool_use.jinja")?.map(Into::into),
            ),
            None => {
                let legacy = files.json("chat_template.json")?;
                let field = legacy.get("chat_template").unwrap_or(&config["chat_template"]);
                (
                    field.as_str().map(Into::into).or_else(|| named(field, "default")),
                    named(field, "tool_use"),
                )
            }
        };
        let Some(default) = default.or_else(|| for_tools.clone()) else { return Ok(None) };
        Self::new(&default, for_tools.as_deref(), files.named_tokens(config)?).map(Some)
    }

    fn new(
        default: &str,
        for_tools: Option<&str>,
        named_tokens: Map<String, Value>,
    ) -> Result<Self> {
        let jinja = Jinja::new(default, for_tools, named_tokens)?;
        Ok(Self { traits: Traits::probe(&jinja), jinja })
    }

    /// What the template supports.
    pub fn capabilities(&self) -> Capabilities {
        self.traits.capabilities
    }

    /// The prompt for the next answer, as text.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        self.render_with(chat, Ending::GenerationPrompt, None)
    }

    pub(crate) fn render_with(
        &self,
        chat: &Chat,
        ending: Ending,
        escaper: Option<&Escaper>,
    ) -> Result<String> {
        let capabilities = self.capabilities();
        if chat.messages.is_empty() {
            return Err(Error::NoMessages);
        }
        if chat.thinking == Thinking::On && !capabilities.thinking_toggle && !capabilities.reasoning
        {
            return Err(Error::NoThinking);
        }
        let mut variables = Map::from_iter(
            self.traits.toggle.map(|name| (name.into(), (chat.thinking != Thinking::Off).into())),
        );
        variables.extend(chat.variables.clone());
        let (messages, tools) = if self.dialect().calls == Some(Calls::Generic) {
            let spelled = generic::spell_out(&chat.messages, &chat.tools)?;
            (adapt::adapt(&spelled, &self.traits), &[][..])
        } else {
            (adapt::adapt(&chat.messages, &self.traits), &chat.tools[..])
        };
        self.jinja.render(
            context::build(&messages, tools, variables, self.dialect().reasoning),
            ending,
            escaper,
        )
    }

    pub(crate) fn dialect(&self) -> Dialect {
        self.traits.dialect
    }

    /// What the template writes after the last answer, less leading whitespace.
    pub(crate) fn after_answer(&self) -> &str {
        &self.traits.after_answer
    }

    /// Whether the template or its dialect gives this spelling a meaning.
    pub(crate) fn uses(&self, spelling: &str) -> bool {
        self.jinja.source().contains(spelling)
            || self.dialect().native().markers().any(|marker| marker == spelling)
    }
}

fn named(templates: &Value, name: &str) -> Option<String> {
    let listed =
        templates.as_array().and_then(|list| list.iter().find(|entry| entry["name"] == name));
    listed.map_or(&templates[name], |entry| &entry["template"]).as_str().map(Into::into)
}
