//! Writes a grammar in the Lark syntax of `llguidance`.

use serde_json::{Value, json};

use super::Vocabulary;

/// White space is bounded, so that a model cannot get lost in it.
const TERMINALS: &str = r"SPACE: /[ \n]{1,3}/";
const JSON_SPACE: &str = r" |\n[ \t]{0,40}";

/// Each method gives an expression, and adds the rules that it needs.
pub(super) struct Lark<'a> {
    vocabulary: &'a Vocabulary,
    definitions: Vec<String>,
    /// What the schemas ask for that the grammar leaves out.
    pub relaxed: Vec<String>,
}

impl<'a> Lark<'a> {
    pub fn new(vocabulary: &'a Vocabulary) -> Self {
        Self { vocabulary, definitions: vec![TERMINALS.into()], relaxed: Vec::new() }
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}\n", self.definitions.join("\n"))
    }

    /// How many rules there are so far.
    pub fn size(&self) -> usize {
        self.definitions.len()
    }

    /// Defines a rule.
    pub fn rule(&mut self, body: &str) -> String {
        self.define("rule", |_| body.into())
    }

    /// Defines a rule whose body is made from its own name.
    pub fn recursive(&mut self, body: impl FnOnce(&str) -> String) -> String {
        self.define("rule", body)
    }

    pub fn any_of(&mut self, forms: impl IntoIterator<Item = String>) -> String {
        self.rule(&forms.into_iter().collect::<Vec<_>>().join(" | "))
    }

    pub fn is_spelled(&self, marker: &str) -> bool {
        self.vocabulary.marker(marker).is_none()
    }

    pub fn marker(&self, spelling: &str) -> String {
        self.vocabulary.marker(spelling).map_or_else(|| literal(spelling), |id| format!("<[{id}]>"))
    }

    /// JSON that matches `schema`. If `is_lenient`, an unknown keyword is a warning and no error.
    pub fn json(&mut self, schema: &Value, is_lenient: bool) -> String {
        let mut schema = if *schema == true { json!({}) } else { schema.clone() };
        if is_lenient && drop_number_bounds(&mut schema) {
            self.relaxed.push("the bounds of a number".into());
        }
        if let Some(keywords) = schema.as_object_mut() {
            let options = json!({"whitespace_pattern": JSON_SPACE, "lenient": is_lenient});
            keywords.insert("x-guidance".into(), options);
        }
        self.rule(&format!("%json {schema}"))
    }

    /// Text that matches the terminal `text`, then `padding` and the first `closer`.
    pub fn verbatim(&mut self, text: &str, padding: &str, closer: &str) -> String {
        let padding = if padding.is_empty() { String::new() } else { literal(padding) };
        let (inside, after) = match self.vocabulary.marker(closer) {
            Some(_) => (format!("({text}) {padding}"), self.marker(closer)),
            None => {
                let closer = literal(closer);
                (format!("(({text}) & ~({ANY} {closer} {ANY})) {padding} {closer}"), String::new())
            }
        };
        format!("{} {after}", self.define("TEXT", |_| inside))
    }

    fn define(&mut self, prefix: &str, body: impl FnOnce(&str) -> String) -> String {
        let name = format!("{prefix}_{}", self.definitions.len());
        self.definitions.push(format!("{name}: {}", body(&name)));
        name
    }
}

/// A bounded number may have no exponent, so `1e-05` would be stopped after its `1`, and the tool would
/// get another value than was meant. Says whether there were any bounds.
fn drop_number_bounds(schema: &mut Value) -> bool {
    let mut found = false;
    if let Value::Object(keywords) = schema {
        let is_number = |kind: &Value| kind == "number";
        let kind = keywords.get("type").unwrap_or(&Value::Null);
        if is_number(kind) || kind.as_array().is_some_and(|kinds| kinds.iter().any(is_number)) {
            for bound in ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"] {
                found |= keywords.shift_remove(bound).is_some();
            }
        }
    }
    let mut visit = |inner: &mut Value| found |= drop_number_bounds(inner);
    match schema {
        Value::Object(keywords) => keywords.values_mut().for_each(&mut visit),
        Value::Array(items) => items.iter_mut().for_each(&mut visit),
        _ => {}
    }
    found
}

/// A terminal for any text.
pub(super) const ANY: &str = "/(?s:.*)/";

pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string()
}
