//! Conversations, as callers give them.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Everything that a chat template is given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Chat {
    /// The conversation so far.
    pub messages: Vec<Message>,
    /// What the model may call.
    pub tools: Vec<Tool>,
    /// Whether the model reasons before it answers.
    pub thinking: Thinking,
    /// Further template variables, such as `reasoning_effort`.
    pub variables: Map<String, Value>,
}

/// Whether a model reasons before it answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Thinking {
    /// On where the template has a switch; otherwise as the model likes.
    #[default]
    Auto,
    /// On. A model that cannot reason is an error.
    On,
    /// Off. Where the template has no switch, reasoning is closed as soon as it opens.
    Off,
}

/// Who wrote a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Standing instructions.
    System,
    /// The person or program that asks.
    User,
    /// The model.
    Assistant,
    /// The result of a call.
    Tool,
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    /// Who wrote it.
    pub role: Role,
    /// Plain text. Control tokens that are spelled out in it stay text.
    #[serde(default)]
    pub content: String,
    /// What the assistant thought first.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reasoning: String,
    /// What the assistant called.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool message answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
}

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tool {
    /// The name that calls use.
    pub name: String,
    /// What it does, for the model.
    pub description: String,
    /// The JSON Schema of its arguments.
    pub parameters: Value,
}

/// A complete call by the model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    /// Ties the call to its result.
    pub id: String,
    /// The tool's name, as the model wrote it. It need not be among the tools.
    pub name: String,
    /// The arguments, in the model's order.
    pub arguments: Map<String, Value>,
}

impl Chat {
    /// A conversation without tools.
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// Tells the model, after the last message, the JSON Schema that its answer will be held to.
    pub fn show_schema(&mut self, schema: &Value) {
        if let Some(last) = self.messages.last_mut() {
            last.content +=
                &format!("\n\nAnswer with JSON that matches this JSON Schema:\n{schema}");
        }
    }
}

impl Message {
    /// A message that holds only text.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            reasoning: String::new(),
            tool_calls: Vec::new(),
            tool_call_id: None,
        }
    }

    /// Standing instructions.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new(Role::System, content)
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content)
    }

    /// What the model answered.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content)
    }

    /// The result of the call with the given id.
    pub fn tool(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { tool_call_id: Some(call_id.into()), ..Self::new(Role::Tool, content) }
    }
}

impl ToolCall {
    /// The length of the ids that every template accepts.
    pub(crate) const ID_LENGTH: usize = 9;

    /// A call whose arguments are JSON text, as API clients send them back.
    ///
    /// Text that is no JSON object, such as a call that was cut off, becomes the one argument
    /// `unparsed`, so that the conversation can go on.
    pub fn from_json_text(id: impl Into<String>, name: impl Into<String>, arguments: &str) -> Self {
        let arguments = match serde_json::from_str(arguments) {
            Ok(arguments) => arguments,
            Err(_) if arguments.trim().is_empty() => Map::new(),
            Err(_) => Map::from_iter([("unparsed".into(), arguments.into())]),
        };
        Self { id: id.into(), name: name.into(), arguments }
    }
}
