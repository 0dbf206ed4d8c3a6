//! The variables that a template reads.

use serde_json::{Map, Value, json};

use crate::dialect::Reasoning;
use crate::{Message, Tool};

pub(super) fn build(
    messages: &[Message],
    tools: &[Tool],
    mut variables: Map<String, Value>,
    reasoning: Option<Reasoning>,
) -> Value {
    let tools = (!tools.is_empty()).then(|| {
        tools.iter().map(|tool| json!({"type": "function", "function": tool})).collect::<Value>()
    });
    let entries = messages
        .iter()
        .enumerate()
        .map(|(index, message)| entry(message, &messages[..index], reasoning));
    variables.insert("messages".into(), entries.collect());
    variables.insert("tools".into(), tools.into());
    variables.entry("documents").or_insert(Value::Null);
    variables.into()
}

/// Templates test for keys, so a field that is empty is left out.
fn entry(message: &Message, earlier: &[Message], reasoning: Option<Reasoning>) -> Value {
    let mut entry = json!({"role": message.role, "content": message.content});
    if !message.reasoning.is_empty() {
        if reasoning == Some(Reasoning::Mistral) {
            entry["content"] = json!([{"type": "thinking", "thinking": message.reasoning}, {"type": "text", "text": message.content}]);
        }
        for name in ["thinking", "reasoning_content"] {
            entry[name] = message.reasoning.as_str().into();
        }
    }
    if !message.tool_calls.is_empty() {
        let calls = message.tool_calls.iter();
        let calls = calls.map(|call| json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}));
        entry["tool_calls"] = calls.collect();
    }
    if let Some(id) = &message.tool_call_id {
        entry["tool_call_id"] = id.as_str().into();
        if let Some(call) =
            earlier.iter().rev().flat_map(|message| &message.tool_calls).find(|call| call.id == *id)
        {
            entry["name"] = call.name.as_str().into();
        }
    }
    entry
}
