//! The JSON of chat completions, from the client's side.

use emelex_prompt::ToolChoice;
use serde_json::{Value, json};

use super::{Delta, OnDelta, Reply, Request};
use crate::{Arguments, FinishReason, Message, Thinking, ToolCall, Usage};

/// An extension of open servers, which others refuse.
pub const THINKING_FIELD: &str = "chat_template_kwargs";

/// Only what was set is sent, since strict servers refuse fields that they do not know.
pub fn request(model: &str, Request { chat, options }: &Request) -> Value {
    let tools = chat.tools.iter().map(|tool| json!({"type": "function", "function": tool}));
    let nonzero = |penalty: f32| (penalty != 0.0).then_some(penalty);
    without_blanks(json!({
        "model": model,
        "messages": chat.messages.iter().map(message).collect::<Value>(),
        "tools": tools.collect::<Value>(),
        "tool_choice": match &options.tool_choice {
            ToolChoice::Auto => Value::Null,
            ToolChoice::Required => "required".into(),
            ToolChoice::Named(name) => json!({"type": "function", "function": {"name": name}}),
        },
        "stream": true,
        "stream_options": {"include_usage": true},
        "max_tokens": options.max_tokens,
        "temperature": options.temperature,
        "top_p": options.top_p,
        "top_k": options.top_k,
        "min_p": options.min_p,
        "repetition_penalty": options.repetition_penalty,
        "presence_penalty": nonzero(options.presence_penalty),
        "frequency_penalty": nonzero(options.frequency_penalty),
        "seed": options.seed,
        "stop": options.stop,
        "response_format": options.schema.as_ref().map(|schema| {
            json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}})
        }),
        "reasoning_effort": chat.variables.get("reasoning_effort"),
        THINKING_FIELD: (chat.thinking != Thinking::Auto)
            .then(|| json!({"enable_thinking": chat.thinking == Thinking::On})),
    }))
}

fn message(message: &Message) -> Value {
    let calls = message.tool_calls.iter().map(|call| {
        let arguments = Value::from(call.arguments.clone()).to_string();
        json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}})
    });
    without_blanks(json!({
        "role": message.role,
        "content": message.content,
        "reasoning_content": Some(&message.reasoning).filter(|reasoning| !reasoning.is_empty()),
        "tool_calls": calls.collect::<Value>(),
        "tool_call_id": message.tool_call_id,
    }))
}

fn without_blanks(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null() && *value != json!([]));
    }
    object
}

/// Puts a reply together from its chunks.
#[derive(Default)]
pub struct Assembler {
    text: String,
    reasoning: String,
    calls: Vec<PartialCall>,
    finish_reason: Option<String>,
    usage: Usage,
}

#[derive(Default)]
struct PartialCall {
    index: Option<u64>,
    id: String,
    name: String,
    arguments: String,
}

impl Assembler {
    pub fn add(&mut self, chunk: &Value, report: OnDelta<'_>) {
        let (choice, usage) = (&chunk["choices"][0], &chunk["usage"]);
        let delta = &choice["delta"];
        if let Some(text) = text(&delta["reasoning_content"]).or(text(&delta["reasoning"])) {
            self.reasoning += text;
            report(Delta::Reasoning(text.into()));
        }
        if let Some(text) = text(&delta["content"]) {
            self.text += text;
            report(Delta::Text(text.into()));
        }
        for part in delta["tool_calls"].as_array().into_iter().flatten() {
            let call = self.call(part["index"].as_u64(), text(&part["id"]));
            if let Some(name) = text(&part["function"]["name"]) {
                call.name = name.into();
            }
            if let Some(arguments) = text(&part["function"]["arguments"]) {
                call.arguments += arguments;
                report(Delta::Arguments(arguments.into()));
            }
        }
        if let Some(reason) = text(&choice["finish_reason"]) {
            self.finish_reason = Some(reason.into());
        }
        if usage.is_object() {
            let count = |value: &Value| value.as_u64().unwrap_or(0) as usize;
            self.usage = Usage {
                prompt_tokens: count(&usage["prompt_tokens"]),
                cached_tokens: count(&usage["prompt_tokens_details"]["cached_tokens"]),
                completion_tokens: count(&usage["completion_tokens"]),
            };
        }
    }

    /// Some servers number every call 0, or not at all, and tell them apart by id.
    fn call(&mut self, index: Option<u64>, id: Option<&str>) -> &mut PartialCall {
        let is_same = |call: &PartialCall| call.index == index && id.is_none_or(|id| id == call.id);
        let at = self.calls.iter().rposition(is_same).unwrap_or_else(|| {
            let id = id.unwrap_or_default().into();
            self.calls.push(PartialCall { index, id, ..PartialCall::default() });
            self.calls.len() - 1
        });
        &mut self.calls[at]
    }

    pub fn has_ended(&self) -> bool {
        self.finish_reason.is_some()
    }

    pub fn finish(self) -> Reply {
        let (is_cut, begun) = (self.finish_reason.as_deref() == Some("length"), self.calls.len());
        let whole = |PartialCall { id, name, arguments, .. }| {
            let is_bare = arguments.trim().is_empty() && !is_cut;
            let arguments =
                if is_bare { Arguments::new() } else { serde_json::from_str(&arguments).ok()? };
            Some(ToolCall { id, name, arguments })
        };
        let tool_calls: Vec<_> = self.calls.into_iter().filter_map(whole).collect();
        let has_broken_call = tool_calls.len() < begun;
        let message =
            Message { reasoning: self.reasoning, tool_calls, ..Message::assistant(self.text) };
        let reply = Reply { has_broken_call, usage: self.usage, ..message.into() };
        if is_cut { Reply { finish_reason: FinishReason::Length, ..reply } } else { reply }
    }
}

fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}
