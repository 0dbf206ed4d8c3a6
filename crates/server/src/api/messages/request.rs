//! Reads a request of the Anthropic API.

use emelex_engine::{Options, Prompt};
use emelex_prompt::{Chat, Message, Role, Thinking, ToolCall, ToolChoice};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::api::Fields;
use crate::api::fields::TextOrList;
use crate::api::shared::{self, Effort};
use crate::ask::Ask;
use crate::error::{Error, Result};

/// Claude Code opens its system prompt with a line that changes, which would void the cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Deserialize)]
struct Turn {
    role: Role,
    content: TextOrList<Part>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
    },
    RedactedThinking,
    ToolUse {
        id: String,
        name: String,
        input: Map<String, Value>,
    },
    ToolResult {
        tool_use_id: String,
        #[serde(default)]
        content: TextOrList<Part>,
        is_error: Option<bool>,
    },
    ToolReference {
        tool_name: String,
    },
    #[serde(alias = "document")]
    Image {
        source: Value,
    },
}

impl From<String> for Part {
    fn from(text: String) -> Self {
        Self::Text { text }
    }
}

/// A tool without a schema is one that Anthropic hosts or defines, and is left out.
#[derive(Deserialize)]
struct Offer {
    #[serde(default)]
    name: String,
    #[serde(rename = "type")]
    kind: Option<String>,
    description: Option<String>,
    input_schema: Option<Value>,
}

#[derive(Default, Deserialize)]
struct Choice {
    #[serde(flatten)]
    kind: ChoiceKind,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum ChoiceKind {
    #[default]
    Auto,
    Any,
    Tool {
        name: String,
    },
    None,
}

#[derive(Deserialize)]
struct ThinkingConfig {
    #[serde(rename = "type")]
    kind: String,
    budget_tokens: Option<usize>,
}

#[derive(Default, Deserialize)]
struct OutputConfig {
    effort: Option<Effort>,
    format: Option<Format>,
}

#[derive(Deserialize)]
struct Format {
    schema: Value,
}

pub(super) fn read(fields: &Fields) -> Result<Ask> {
    let mut chat = Chat::default();
    let system = Turn { role: Role::System, content: fields.or_default("system")? };
    for turn in [system].into_iter().chain(fields.require::<Vec<Turn>>("messages")?) {
        turn.add_to(&mut chat.messages)?;
    }
    for offer in fields.or_default::<Vec<Offer>>("tools")? {
        if offer.kind.is_none_or(|kind| kind == "custom") {
            if offer.name.is_empty() {
                return Err(Error::invalid("tools", "each tool needs a name"));
            }
            chat.tools.push(shared::tool(offer.name, offer.description, offer.input_schema));
        }
    }
    let choice: Choice = fields.or_default("tool_choice")?;
    let tool_choice = match choice.kind {
        ChoiceKind::Any => ToolChoice::Required,
        ChoiceKind::Tool { name } => ToolChoice::Named(name),
        ChoiceKind::Auto => ToolChoice::Auto,
        ChoiceKind::None => {
            chat.tools.clear();
            ToolChoice::Auto
        }
    };
    // Clients that do not ask for reasoning take the first block for the answer.
    let thinking =
        fields.get::<ThinkingConfig>("thinking")?.filter(|asked| asked.kind != "disabled");
    if thinking.is_none() {
        chat.thinking = Thinking::Off;
    }
    let output: OutputConfig = fields.or_default("output_config")?;
    Effort::apply(output.effort, &mut chat);
    let options = Options {
        stop: fields.or_default("stop_sequences")?,
        thinking_budget: thinking.and_then(|asked| asked.budget_tokens),
        schema: output.format.or(fields.get("output_format")?).map(|format| format.schema),
        tool_choice,
        single_call: choice.disable_parallel_tool_use == Some(true),
        ..Options::default()
    };
    shared::ask(fields, Prompt::Chat(chat), options)
}

impl Turn {
    /// Each tool's result becomes a message of its own, before the rest of the turn.
    fn add_to(self, messages: &mut Vec<Message>) -> Result<()> {
        let count = messages.len();
        let message = gather(self.role, self.content, messages)?;
        let is_blank = message == Message::new(self.role, "");
        if !is_blank || (messages.len() == count && self.role != Role::System) {
            messages.push(message);
        }
        Ok(())
    }
}

fn gather(role: Role, parts: TextOrList<Part>, results: &mut Vec<Message>) -> Result<Message> {
    let mut message = Message::new(role, "");
    let content = &mut message.content;
    for part in parts.0 {
        match part {
            Part::Text { text } if role == Role::System && text.starts_with(BILLING_HEADER) => {
                shared::append(content, text.split_once('\n').unwrap_or_default().1)
            }
            Part::Text { text } => shared::append(content, &text),
            Part::Thinking { thinking } => shared::append(&mut message.reasoning, &thinking),
            Part::RedactedThinking => {}
            Part::ToolUse { id, name, input } => {
                message.tool_calls.push(ToolCall { id, name, arguments: input })
            }
            Part::ToolResult { tool_use_id, content, is_error } => {
                let text = gather(Role::Tool, content, results)?.content;
                let label = if is_error == Some(true) { "Error: " } else { "" };
                results.push(Message::tool(tool_use_id, format!("{label}{text}")));
            }
            Part::ToolReference { tool_name } => {
                shared::append(content, &format!("The tool {tool_name} is available."))
            }
            Part::Image { source } => match source["data"].as_str() {
                Some(text) if source["type"] == "text" => shared::append(content, text),
                _ => shared::append(content, &shared::media(role, "messages")?),
            },
        }
    }
    Ok(message)
}
