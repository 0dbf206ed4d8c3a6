//! Reads a tool's JSON Schema, and gives arguments the types that it declares. Nothing is guessed.

use std::collections::HashSet;

use serde_json::{Map, Value};

use crate::Tool;

/// Bounds the search through references, which may form cycles.
const MAX_ALTERNATIVES: usize = 64;

/// A place in a tool's JSON Schema.
#[derive(Clone, Copy)]
pub(crate) struct Schema<'a> {
    root: &'a Value,
    node: &'a Value,
}

impl<'a> Schema<'a> {
    /// The arguments of the named tool. An unknown tool declares nothing.
    pub fn of(tools: &'a [Tool], name: &str) -> Self {
        let tool = tools.iter().find(|tool| tool.name == name);
        Self::new(tool.map_or(&Value::Null, |tool| &tool.parameters))
    }

    pub fn new(root: &'a Value) -> Self {
        Self { root, node: root }
    }

    /// This place as a schema of its own, with the definitions that it may refer to.
    pub fn standalone(self) -> Value {
        let mut keywords = self.node.as_object().cloned().unwrap_or_default();
        for key in ["$defs", "definitions"] {
            keywords
                .extend(self.root.get(key).map(|definitions| (key.into(), definitions.clone())));
        }
        keywords.into()
    }

    pub fn keyword(self, name: &str) -> &'a Value {
        &self.node[name]
    }

    /// The only values that this place allows, if it lists them.
    pub fn listed(self) -> Option<&'a [Value]> {
        let constant = self.node.get("const").map(std::slice::from_ref);
        constant.or(self.node["enum"].as_array().map(Vec::as_slice))
    }

    /// The alternatives that name a type or list values.
    pub fn branches(self) -> Vec<Self> {
        let all = self.alternatives().into_iter().map(|node| Self { node, ..self });
        all.filter(|branch| !branch.node["type"].is_null() || branch.listed().is_some()).collect()
    }

    /// The declared keys in order, and whether each is required.
    pub fn properties(self) -> Vec<(&'a str, bool)> {
        let nodes = self.alternatives();
        // Only some alternatives of a union apply, so what they require is not certain.
        let is_union = nodes.iter().any(|node| node.get("anyOf").or(node.get("oneOf")).is_some());
        let certain = if is_union { &nodes[..1] } else { &nodes[..] };
        let required = certain.iter().filter_map(|node| node["required"].as_array()).flatten();
        let required: Vec<&str> = required.filter_map(Value::as_str).collect();
        let declared = nodes.iter().filter_map(|node| node["properties"].as_object()).flatten();
        let keys = declared.map(|(key, _)| key.as_str()).chain(required.iter().copied());
        let mut seen = HashSet::new();
        keys.filter(|key| seen.insert(*key)).map(|key| (key, required.contains(&key))).collect()
    }

    /// Whether unquoted text is read as a string here.
    pub fn is_text(self) -> bool {
        self.allows("string") || self.branches().is_empty()
    }

    pub fn property(self, key: &str) -> Self {
        self.child(|node| node["properties"].get(key).or(node.get("additionalProperties")))
    }

    pub fn has_property(self, key: &str) -> bool {
        self.alternatives().iter().any(|node| node["properties"].get(key).is_some())
    }

    pub fn item(self) -> Self {
        self.child(|node| node.get("items"))
    }

    /// Whether the schema names this JSON type, or lists a value of it.
    pub fn allows(self, kind: &str) -> bool {
        self.alternatives().into_iter().any(|node| {
            let listed = node["enum"].as_array().into_iter().flatten().chain(node.get("const"));
            let named = node["type"].as_array().into_iter().flatten().chain([&node["type"]]);
            named
                .filter_map(Value::as_str)
                .any(|name| name == kind || (name, kind) == ("integer", "number"))
                || listed.map(kind_of).any(|name| name == kind)
        })
    }

    /// The value that unquoted text stands for: of a declared type if it reads as one and may not
    /// be a string, else the text itself.
    pub fn read(self, text: &str) -> Value {
        let value = match text.trim() {
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            "None" => Some(Value::Null),
            json => serde_json::from_str(json).ok(),
        };
        let fits = |value: &Value| {
            !value.is_string()
                && self.allows(kind_of(value))
                && (value.is_null() || !self.allows("string"))
        };
        value.filter(fits).unwrap_or_else(|| text.into())
    }

    fn child(self, pick: impl Fn(&'a Value) -> Option<&'a Value>) -> Self {
        Self {
            node: self.alternatives().into_iter().find_map(pick).unwrap_or(&Value::Null),
            ..self
        }
    }

    fn alternatives(self) -> Vec<&'a Value> {
        let mut found = vec![self.node];
        for index in 0..MAX_ALTERNATIVES {
            let Some(&node) = found.get(index) else { break };
            found.extend(
                node["$ref"].as_str().and_then(|path| self.root.pointer(path.strip_prefix('#')?)),
            );
            found.extend(
                ["anyOf", "oneOf", "allOf"]
                    .into_iter()
                    .filter_map(|key| node[key].as_array())
                    .flatten(),
            );
        }
        found
    }
}

/// Repairs scalars that were quoted where they should not be, or the reverse.
pub(crate) fn coerce_fields(fields: &mut Map<String, Value>, schema: Schema<'_>) {
    for (key, value) in fields {
        coerce(value, schema.property(key));
    }
}

fn coerce(value: &mut Value, schema: Schema<'_>) {
    match value {
        Value::Object(fields) => coerce_fields(fields, schema),
        Value::Array(items) => items.iter_mut().for_each(|item| coerce(item, schema.item())),
        _ if schema.allows(kind_of(value)) => {}
        Value::String(text) => *value = schema.read(text),
        Value::Number(_) | Value::Bool(_) if schema.allows("string") => {
            *value = value.to_string().into()
        }
        _ => {}
    }
}

fn kind_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
