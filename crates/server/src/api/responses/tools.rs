//! Shows the model every kind of tool as a plain function, and turns its calls back.

use std::collections::HashMap;

use emelex_prompt::{Tool, ToolCall};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::api::{merged, shared};
use crate::error::{Error, Result};
use crate::reply::Block;

/// The one argument of a tool that takes free text.
const INPUT: &str = "input";

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub(super) enum Offer {
    Function {
        name: String,
        description: Option<String>,
        parameters: Option<Value>,
    },
    Custom {
        name: String,
        description: Option<String>,
        format: Option<Grammar>,
    },
    Namespace {
        name: String,
        tools: Vec<Offer>,
    },
    /// One that OpenAI runs or defines, such as web search.
    #[serde(other)]
    Hosted,
}

#[derive(Deserialize)]
pub(super) struct Grammar {
    definition: Option<String>,
}

/// The client's tools, by the names that the model sees.
#[derive(Default)]
pub(super) struct Toolbox(HashMap<String, Origin>);

struct Origin {
    namespace: Option<String>,
    name: String,
    is_freeform: bool,
}

impl Toolbox {
    pub fn add(
        &mut self,
        offers: Vec<Offer>,
        namespace: Option<&str>,
        tools: &mut Vec<Tool>,
    ) -> Result<()> {
        for offer in offers {
            let (name, description, parameters, is_freeform) = match offer {
                Offer::Function { name, description, parameters } => {
                    (name, description, parameters, false)
                }
                Offer::Custom { name, description, format } => {
                    (name, description, Some(freeform_schema(format)), true)
                }
                Offer::Namespace { name, tools: offers } => {
                    self.add(offers, Some(&name), tools)?;
                    continue;
                }
                Offer::Hosted => continue,
            };
            let flat = flat_name(namespace, &name);
            let origin = Origin { namespace: namespace.map(Into::into), name, is_freeform };
            if self.0.insert(flat.clone(), origin).is_some() {
                return Err(Error::invalid("tools", format_args!("two are named {flat}")));
            }
            tools.push(shared::tool(flat, description, parameters));
        }
        Ok(())
    }

    pub fn is_freeform(&self, flat_name: &str) -> bool {
        self.0.get(flat_name).is_some_and(|origin| origin.is_freeform)
    }

    /// The item for a call by the model.
    pub fn call(&self, id: &str, flat_name: &str, block: &Block) -> Value {
        let origin = self.0.get(flat_name);
        let mut item = if self.is_freeform(flat_name) {
            let arguments: Value = serde_json::from_str(&block.text).unwrap_or_default();
            json!({"type": "custom_tool_call", "input": arguments[INPUT].as_str().unwrap_or_default()})
        } else {
            json!({"type": "function_call", "arguments": block.text})
        };
        if let Some(namespace) = origin.and_then(|origin| origin.namespace.as_deref()) {
            item["namespace"] = namespace.into();
        }
        merged(
            item,
            json!({"call_id": id, "name": origin.map_or(flat_name, |origin| &origin.name)}),
        )
    }
}

pub(super) fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}__{name}"))
}

/// A past call of a tool that takes free text, as the model wrote it.
pub(super) fn freeform_call(id: String, name: String, input: String) -> ToolCall {
    ToolCall { id, name, arguments: Map::from_iter([(INPUT.into(), input.into())]) }
}

fn freeform_schema(format: Option<Grammar>) -> Value {
    let description = match format.and_then(|format| format.definition) {
        Some(grammar) => format!("The tool's whole input, as text in this grammar:\n{grammar}"),
        None => "The tool's whole input, as text.".into(),
    };
    json!({
        "type": "object",
        "properties": {INPUT: {"type": "string", "description": description}},
        "required": [INPUT],
        "additionalProperties": false,
    })
}
