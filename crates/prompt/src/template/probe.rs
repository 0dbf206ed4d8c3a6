//! Finds out what a template supports by rendering small conversations.

use serde::Serialize;
use serde_json::{Map, json};

use super::{Ending, Jinja, context};
use crate::dialect::{Calls, Dialect, Reasoning};
use crate::{Message, Tool, ToolCall};

const NAME: &str = "probe_function";
const KEY: &str = "probe_key";
const TEXT: &str = "probe_text";
const TOGGLES: [&str; 2] = ["enable_thinking", "thinking"];

/// What a chat template supports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Capabilities {
    /// It shows tools to the model, and writes calls in a dialect that can be read back. Otherwise
    /// tools are described in the system prompt.
    pub tools: bool,
    /// It has a place for a system message. Otherwise that joins the first user message.
    pub system_prompt: bool,
    /// It marks reasoning apart from the answer.
    pub reasoning: bool,
    /// It shows the model its earlier reasoning, at least between the calls of one turn.
    pub reasoning_history: bool,
    /// It has a switch for thinking.
    pub thinking_toggle: bool,
}

pub(super) struct Traits {
    pub capabilities: Capabilities,
    pub dialect: Dialect,
    /// The variable that switches thinking.
    pub toggle: Option<&'static str>,
    pub short_ids: bool,
    pub parallel_calls: bool,
    /// Whether the user and the assistant must take turns.
    pub alternates: bool,
    pub after_answer: String,
}

impl Traits {
    pub fn probe(jinja: &Jinja) -> Self {
        let reasoning = Reasoning::detect(jinja.source());
        let render = |messages: &[Message], tools: &[Tool], variables, ending| {
            jinja
                .render(context::build(messages, tools, variables, reasoning), ending, None)
                .unwrap_or_default()
        };
        let ask = || Message::user("question");
        let switched = |name: &str, on: bool| Map::from_iter([(name.into(), on.into())]);
        let toggle = TOGGLES.into_iter().find(|name| {
            let [on, off] = [true, false]
                .map(|on| render(&[ask()], &[], switched(name, on), Ending::GenerationPrompt));
            on != off
        });
        let prompt = |messages: &[Message], tools: &[Tool]| {
            render(
                messages,
                tools,
                toggle.map(|name| switched(name, true)).unwrap_or_default(),
                Ending::GenerationPrompt,
            )
        };

        let parameters = json!({"type": "object", "properties": {KEY: {"type": "string", "description": "key"}}, "required": [KEY]});
        let tools = [Tool { name: NAME.into(), description: "function".into(), parameters }];
        // The text is only in the last call, or else in the reasoning.
        let tool_turn = |ids: &[&str], reasoning: &str| {
            let call = |id: &&str| {
                let value =
                    if reasoning.is_empty() && Some(id) == ids.last() { TEXT } else { "value" };
                ToolCall {
                    id: id.to_string(),
                    name: NAME.into(),
                    arguments: Map::from_iter([(KEY.into(), value.into())]),
                }
            };
            let calls = Message {
                reasoning: reasoning.into(),
                tool_calls: ids.iter().map(call).collect(),
                ..Message::assistant("")
            };
            let messages: Vec<_> = [ask(), calls]
                .into_iter()
                .chain(ids.iter().map(|id| Message::tool(*id, "result")))
                .collect();
            prompt(&messages, &tools)
        };
        let calls = Calls::detect(&tool_turn(&["call00001"], ""), NAME, KEY)
            .filter(|_| prompt(&[ask()], &tools).contains(NAME));
        let thoughtful = Message { reasoning: TEXT.into(), ..Message::assistant("answer") };
        let answered =
            render(&[ask(), Message::assistant(TEXT)], &[], Map::new(), Ending::LastMessage);

        Self {
            capabilities: Capabilities {
                tools: calls.is_some(),
                system_prompt: prompt(&[Message::system(TEXT), ask()], &[]).contains(TEXT),
                reasoning: reasoning.is_some(),
                reasoning_history: tool_turn(&["call00001"], TEXT).contains(TEXT)
                    || prompt(&[ask(), thoughtful, ask()], &[]).contains(TEXT),
                thinking_toggle: toggle.is_some(),
            },
            dialect: Dialect { reasoning, calls: calls.or(Some(Calls::Generic)) },
            toggle,
            short_ids: calls == Some(Calls::Mistral),
            parallel_calls: tool_turn(&["call00001", "call00002"], "").contains(TEXT),
            alternates: !prompt(&[ask()], &[]).is_empty()
                && prompt(&[ask(), ask()], &[]).is_empty(),
            after_answer: answered
                .split_once(TEXT)
                .map_or("", |(_, after)| after.trim_start())
                .into(),
        }
    }
}
