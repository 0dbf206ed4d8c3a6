//! Grammars that hold an answer to a JSON Schema, and each call to its tool's.

mod arguments;
mod calls;
mod lark;
mod vocabulary;

use llguidance::Matcher;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::lark::Lark;
pub(crate) use self::vocabulary::Vocabulary;
use crate::dialect::{Calls, Dialect, Reasoning};
use crate::schema::Schema;
use crate::{Error, Result, Tool};

/// The largest published tool sets have about 100 kB.
const MAX_SCHEMA_BYTES: usize = 2 << 20;

/// Whether a reply must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It calls at least one tool.
    Required,
    /// It calls this tool, once.
    Named(String),
}

/// What a reply is held to, besides its tools' schemas.
#[derive(Clone, Copy, Debug)]
pub struct Constraints<'a> {
    /// The JSON Schema of the answer.
    pub schema: Option<&'a Value>,
    /// Whether a tool must be called.
    pub tool_choice: &'a ToolChoice,
    /// Whether the reply ends with its first call.
    pub single_call: bool,
}

/// The compiled grammars of one reply, each at its start.
#[derive(Default)]
pub(crate) struct Grammars {
    /// A call from its opener on, or a Harmony message from its `<|start|>` on.
    pub call: Option<Matcher>,
    /// The start of a reply that may reason first.
    pub opening: Option<Matcher>,
    /// What must follow the reasoning.
    pub answer: Option<Matcher>,
    /// The first word of an answer, for a model that has only said that it calls nothing.
    pub first_word: Option<Matcher>,
    pub has_schema: bool,
    pub single_call: bool,
    /// The parts of the tools' schemas that are not enforced.
    pub warnings: Vec<String>,
}

struct Compiler<'a> {
    vocabulary: &'a Vocabulary,
    dialect: Dialect,
}

impl Grammars {
    pub fn compile(
        vocabulary: &Vocabulary,
        dialect: Dialect,
        tools: &[Tool],
        constraints: Constraints<'_>,
    ) -> Result<Self> {
        let Constraints { schema, tool_choice, single_call } = constraints;
        check_size(tools.iter().map(|tool| &tool.parameters).chain(schema))?;
        let compiler = Compiler { vocabulary, dialect };
        let is_required = *tool_choice != ToolChoice::Auto;
        let single_call = single_call || matches!(tool_choice, ToolChoice::Named(_));
        let schema = schema.filter(|_| !is_required);
        let mut grammars = Self { has_schema: schema.is_some(), single_call, ..Self::default() };
        let tools: Vec<Tool> = chosen(tools, tool_choice)?
            .map(|tool| compiler.enforceable(tool, &mut grammars.warnings))
            .collect();
        let offer = calls::Offer { tools: &tools, single_call, is_required };

        if dialect.reasoning == Some(Reasoning::Harmony) {
            grammars.call = Some(compiler.compile(|lark| calls::harmony(lark, offer, schema))?);
            return Ok(grammars);
        }
        if let Some(calls) = dialect.calls {
            grammars.call = Some(compiler.compile(|lark| calls::call(lark, calls, offer))?);
        }
        if schema.is_some() || is_required {
            let answer = |reasoning: Option<Reasoning>| {
                compiler.compile(|lark| {
                    let offer = calls::Offer { is_required: true, ..offer };
                    let forms = [
                        reasoning.map(|reasoning| lark.marker(reasoning.opener())),
                        schema.map(|schema| lark.json(schema, false)),
                        dialect.calls.map(|calls| calls::call(lark, calls, offer)),
                    ];
                    // Line breaks frame the reasoning, and are no part of the answer.
                    let breaks = if dialect.reasoning.is_some() { r"/\n{1,2}/?" } else { "" };
                    format!("{breaks} {}", lark.any_of(forms.into_iter().flatten()))
                })
            };
            grammars.opening = dialect.reasoning.map(|found| answer(Some(found))).transpose()?;
            grammars.answer = Some(answer(None)?);
        } else if dialect.calls == Some(Calls::Generic) {
            grammars.first_word = Some(compiler.compile(|_| r"/\n{0,2}[\pL\pN][^<]*/".into())?);
        }
        Ok(grammars)
    }
}

impl Compiler<'_> {
    fn compile(&self, start: impl FnOnce(&mut Lark<'_>) -> String) -> Result<Matcher> {
        let mut lark = Lark::new(self.vocabulary);
        let start = start(&mut lark);
        self.vocabulary.compile(lark.finish(&start))
    }

    /// The tool with as much of its schema as a grammar can hold. What is lost is named.
    fn enforceable(&self, tool: &Tool, warnings: &mut Vec<String>) -> Tool {
        let attempt = |parameters: &Value| {
            let mut relaxed = Vec::new();
            let mut matcher = self.compile(|lark| {
                let rule = arguments::rule(lark, self.dialect.calls, Schema::new(parameters));
                relaxed = std::mem::take(&mut lark.relaxed);
                rule
            })?;
            relaxed.extend(matcher.grammar_warnings());
            Ok::<_, Error>(relaxed)
        };
        let mut parameters = closed(&tool.parameters);
        let mut relaxed = Vec::new();
        let outcome = attempt(&parameters).or_else(|_| {
            let mut original = parameters.clone();
            original["properties"].take();
            for (key, property) in parameters["properties"].as_object_mut().into_iter().flatten() {
                let alone = |property: &Value| {
                    let mut alone = original.clone();
                    alone["properties"] = json!({key: property});
                    alone["required"] = json!([key]);
                    attempt(&alone).is_ok()
                };
                relaxed.extend(relax(property, alone).map(|lost| format!("{lost} of `{key}`")));
            }
            attempt(&parameters)
        });
        match outcome {
            Ok(more) => relaxed.extend(more),
            Err(error) => {
                parameters = json!({"type": "object"});
                relaxed = vec![format!("all of it, since {error}")];
            }
        }
        if !relaxed.is_empty() {
            let (name, relaxed) = (&tool.name, relaxed.join("; "));
            warnings.push(format!("part of the schema of `{name}` is not enforced: {relaxed}"));
        }
        Tool { parameters, ..tool.clone() }
    }
}

/// Removes one keyword, or else all, from a schema that does not compile, and says which.
fn relax(schema: &mut Value, compiles: impl Fn(&Value) -> bool) -> Option<String> {
    if compiles(schema) {
        return None;
    }
    let keywords = schema.as_object().cloned().unwrap_or_default();
    // Without its type a schema nearly always compiles, so that goes last.
    let mut candidates: Vec<&String> = keywords.keys().collect();
    candidates.sort_by_key(|keyword| *keyword == "type");
    for keyword in candidates {
        let mut rest = keywords.clone();
        rest.shift_remove(keyword);
        *schema = rest.into();
        if compiles(schema) {
            return Some(format!("`{keyword}`"));
        }
    }
    *schema = json!({});
    Some("every keyword".into())
}

/// Arguments are an object, and one that lists its properties gets no invented ones.
fn closed(parameters: &Value) -> Value {
    let mut closed = parameters.as_object().cloned().unwrap_or_default();
    closed.insert("type".into(), "object".into());
    let is_listed = |key: &Value| key.as_str().and_then(|key| parameters["properties"].get(key));
    let is_whole = parameters["properties"].is_object()
        && ["$ref", "allOf", "anyOf", "oneOf"].iter().all(|key| !closed.contains_key(*key))
        && parameters["required"]
            .as_array()
            .into_iter()
            .flatten()
            .all(|key| is_listed(key).is_some());
    if is_whole {
        closed.entry("additionalProperties").or_insert(false.into());
    }
    closed.entry("properties").or_insert(json!({}));
    closed.into()
}

fn chosen<'a>(tools: &'a [Tool], choice: &'a ToolChoice) -> Result<impl Iterator<Item = &'a Tool>> {
    let is_chosen =
        move |tool: &&Tool| !matches!(choice, ToolChoice::Named(name) if *name != tool.name);
    match choice {
        ToolChoice::Auto => {}
        _ if tools.iter().any(|tool| is_chosen(&tool)) => {}
        ToolChoice::Required => return Err(Error::NoSuchTool("a tool".into())),
        ToolChoice::Named(name) => return Err(Error::NoSuchTool(format!("`{name}`"))),
    }
    Ok(tools.iter().filter(is_chosen))
}

fn check_size<'a>(schemas: impl Iterator<Item = &'a Value>) -> Result<()> {
    match schemas.map(|schema| schema.to_string().len()).sum() {
        0..=MAX_SCHEMA_BYTES => Ok(()),
        bytes => {
            Err(Error::Schema(format!("it has {bytes} bytes; the limit is {MAX_SCHEMA_BYTES}")))
        }
    }
}
