//! Reads a request for a response.

use emelex_engine::{Options, Prompt};
use emelex_prompt::{Chat, Message, Role, ToolCall};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::tools::{self, Offer, Toolbox};
use crate::api::Fields;
use crate::api::fields::TextOrList;
use crate::api::openai::{self, Choice, Content, Format, Speaker};
use crate::api::shared::{self, Effort};
use crate::ask::Ask;
use crate::error::Result;

/// An item, which is a message if it has no type.
#[derive(Deserialize)]
#[serde(try_from = "Map<String, Value>")]
struct Untyped(Item);

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Item {
    Message {
        role: Speaker,
        content: Content,
    },
    Reasoning {
        #[serde(default)]
        content: Content,
        #[serde(default)]
        summary: Content,
    },
    FunctionCall {
        call_id: String,
        namespace: Option<String>,
        name: String,
        arguments: String,
    },
    CustomToolCall {
        call_id: String,
        namespace: Option<String>,
        name: String,
        input: String,
    },
    #[serde(alias = "custom_tool_call_output")]
    FunctionCallOutput {
        call_id: String,
        output: Content,
    },
    AdditionalTools {
        tools: Vec<Offer>,
    },
    /// The trace of a hosted tool in a conversation that began elsewhere.
    WebSearchCall,
}

impl TryFrom<Map<String, Value>> for Untyped {
    type Error = serde_json::Error;

    fn try_from(mut fields: Map<String, Value>) -> serde_json::Result<Self> {
        fields.entry("type").or_insert(json!("message"));
        serde_json::from_value(fields.into()).map(Self)
    }
}

impl From<String> for Untyped {
    fn from(text: String) -> Self {
        Self(Item::Message { role: Speaker::User, content: TextOrList(vec![text.into()]) })
    }
}

#[derive(Default, Deserialize)]
struct Reasoning {
    effort: Option<Effort>,
}

#[derive(Default, Deserialize)]
struct Text {
    format: Option<Format>,
}

pub(super) fn read(fields: &Fields) -> Result<(Ask, Toolbox)> {
    for name in ["previous_response_id", "conversation", "prompt"] {
        fields.refuse(name, Value::Null, "nothing is stored, so send the whole conversation")?;
    }
    fields.refuse("background", json!(false), "stream the response")?;

    let (mut chat, mut toolbox) = (Chat::default(), Toolbox::default());
    toolbox.add(fields.or_default("tools")?, None, &mut chat.tools)?;
    let instructions = fields.get("instructions")?.filter(|text: &String| !text.is_empty());
    chat.messages.extend(instructions.map(Message::system));
    for Untyped(item) in fields.require::<TextOrList<Untyped>>("input")?.0 {
        item.add_to(&mut chat, &mut toolbox)?;
    }
    Effort::apply(fields.or_default::<Reasoning>("reasoning")?.effort, &mut chat);

    let included: Vec<String> = fields.or_default("include")?;
    let top = fields.or_default("top_logprobs")?;
    let wants_samples =
        top > 0 || included.iter().any(|name| name == "message.output_text.logprobs");
    let options = Options {
        max_tokens: fields.get("max_output_tokens")?,
        logprobs: wants_samples.then_some(top),
        schema: Format::schema(fields.or_default::<Text>("text")?.format, "text.format")?,
        tool_choice: fields.or_default::<Choice>("tool_choice")?.apply(&mut chat.tools),
        single_call: fields.get("parallel_tool_calls")? == Some(false),
        ..Options::default()
    };
    Ok((shared::ask(fields, Prompt::Chat(chat), options)?, toolbox))
}

impl Item {
    fn add_to(self, chat: &mut Chat, toolbox: &mut Toolbox) -> Result<()> {
        let text = |content, role| openai::text(content, role, "input");
        let messages = &mut chat.messages;
        match self {
            Self::Message { role: Speaker::Assistant, content } => {
                shared::append(&mut answer(messages).content, &text(content, Role::Assistant)?)
            }
            Self::Message { role, content } => {
                messages.push(Message::new(role.into(), text(content, role.into())?))
            }
            Self::Reasoning { content, summary } => {
                let parts = if content.0.is_empty() { summary } else { content };
                shared::append(&mut answer(messages).reasoning, &text(parts, Role::Assistant)?)
            }
            Self::FunctionCall { call_id, namespace, name, arguments } => {
                let name = tools::flat_name(namespace.as_deref(), &name);
                answer(messages)
                    .tool_calls
                    .push(ToolCall::from_json_text(call_id, name, &arguments))
            }
            Self::CustomToolCall { call_id, namespace, name, input } => {
                let name = tools::flat_name(namespace.as_deref(), &name);
                answer(messages).tool_calls.push(tools::freeform_call(call_id, name, input))
            }
            Self::FunctionCallOutput { call_id, output } => {
                messages.push(Message::tool(call_id, text(output, Role::Tool)?))
            }
            Self::AdditionalTools { tools } => toolbox.add(tools, None, &mut chat.tools)?,
            Self::WebSearchCall => {}
        }
        Ok(())
    }
}

/// The assistant's turn under way. Its reasoning, text and calls come as separate items.
fn answer(messages: &mut Vec<Message>) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != Role::Assistant) {
        messages.push(Message::assistant(""));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}
