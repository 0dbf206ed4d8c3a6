//! Tools for a template that knows none: they are described, called and answered in plain text.

use serde_json::{Value, json};

use super::adapt::join;
use super::python;
use crate::{Message, Result, Role, Tool};

/// Spells out the tools, the calls and their results, in the layout that SmolLM2 was taught.
pub(super) fn spell_out(messages: &[Message], tools: &[Tool]) -> Result<Vec<Message>> {
    let mut spelled: Vec<Message> = Vec::with_capacity(messages.len() + 1);
    let mut after_result = false;
    for message in messages {
        let is_result = message.role == Role::Tool;
        let mut content = message.content.clone();
        if is_result {
            content = format!("<tool_response>\n{content}\n</tool_response>");
        } else if !message.tool_calls.is_empty() {
            let calls = message.tool_calls.iter();
            let calls = calls.map(|call| json!({"name": call.name, "arguments": call.arguments}));
            content = join(
                &content,
                &format!("<tool_call>{}</tool_call>", python::dumps(&calls.collect())?),
            );
        }
        let role = if is_result { Role::User } else { message.role };
        match spelled.last_mut() {
            // Many templates demand that the roles alternate.
            Some(last) if after_result && role == Role::User => {
                last.content = join(&last.content, &content)
            }
            _ => spelled.push(Message {
                reasoning: message.reasoning.clone(),
                ..Message::new(role, content)
            }),
        }
        after_result = is_result;
    }
    if !tools.is_empty() {
        let leading = spelled.iter().take_while(|message| message.role == Role::System).count();
        spelled.insert(leading, Message::system(instructions(tools)?));
    }
    Ok(spelled)
}

fn instructions(tools: &[Tool]) -> Result<String> {
    let tools: Value =
        tools.iter().map(|tool| json!({"type": "function", "function": tool})).collect();
    Ok(format!(
        "You can call functions to get information or to act. These are the tools:\n\
         <tools>{}</tools>\n\n\
         To call one or more of them, reply in exactly this format, with arguments of the right types:\n\
         <tool_call>[\n{{\"name\": \"function_name\", \"arguments\": {{\"argument_name\": \"value\"}}}}\n]</tool_call>\n\
         Each result comes back inside <tool_response></tool_response>. \
         When you have what you need, or no function applies, answer in plain text.",
        python::dumps(&tools)?
    ))
}
