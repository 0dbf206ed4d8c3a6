//! Reads a request for a chat completion.

use emelex_engine::{Options, Prompt};
use emelex_prompt::{Chat, Message, Thinking, ToolCall};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::api::Fields;
use crate::api::fields::TextOrList;
use crate::api::openai::{self, Choice, Content, Format, Speaker};
use crate::api::shared::{self, Effort};
use crate::ask::Ask;
use crate::error::Result;

#[derive(Deserialize)]
struct Turn {
    role: Speaker,
    #[serde(default)]
    content: Content,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<Call>>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize)]
struct Call {
    #[serde(default)]
    id: String,
    function: Called,
}

#[derive(Deserialize)]
struct Called {
    name: String,
    /// JSON text, though some clients send the object itself.
    #[serde(default)]
    arguments: Value,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Offer {
    Function { function: Function },
}

#[derive(Deserialize)]
struct Function {
    name: String,
    description: Option<String>,
    parameters: Option<Value>,
}

pub(super) fn read(fields: &Fields) -> Result<Ask> {
    fields.refuse("functions", json!([]), "give them as `tools`")?;
    fields.refuse("modalities", json!(["text"]), "the model writes only text")?;
    let turns: Vec<Turn> = fields.require("messages")?;
    let tools = fields.or_default::<Vec<Offer>>("tools")?.into_iter().map(
        |Offer::Function { function }| {
            shared::tool(function.name, function.description, function.parameters)
        },
    );
    let mut chat = Chat {
        tools: tools.collect(),
        variables: fields.or_default::<Map<_, _>>("chat_template_kwargs")?,
        ..Chat::new(turns.into_iter().map(Turn::into_message).collect::<Result<_>>()?)
    };
    if chat.variables.get("enable_thinking") == Some(&json!(false)) {
        chat.thinking = Thinking::Off;
    }
    Effort::apply(fields.get("reasoning_effort")?, &mut chat);
    let options = Options {
        max_tokens: fields.get("max_completion_tokens")?.or(fields.get("max_tokens")?),
        stop: fields.or_default::<TextOrList<String>>("stop")?.0,
        logprobs: match (fields.or_default("logprobs")?, fields.or_default("top_logprobs")?) {
            (false, 0) => None,
            (_, count) => Some(count),
        },
        schema: Format::schema(fields.get("response_format")?, "response_format")?,
        tool_choice: fields.or_default::<Choice>("tool_choice")?.apply(&mut chat.tools),
        single_call: fields.get("parallel_tool_calls")? == Some(false),
        ..Options::default()
    };
    shared::ask(fields, Prompt::Chat(chat), options)
}

impl Turn {
    fn into_message(self) -> Result<Message> {
        let role = self.role.into();
        let calls = self.tool_calls.into_iter().flatten().map(|Call { id, function }| {
            let arguments = match function.arguments {
                Value::String(text) => text,
                Value::Null => String::new(),
                object => object.to_string(),
            };
            ToolCall::from_json_text(id, function.name, &arguments)
        });
        Ok(Message {
            reasoning: self.reasoning_content.or(self.reasoning).unwrap_or_default(),
            tool_calls: calls.collect(),
            tool_call_id: self.tool_call_id,
            ..Message::new(role, openai::text(self.content, role, "messages")?)
        })
    }
}
