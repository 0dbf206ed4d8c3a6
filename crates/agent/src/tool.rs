//! What a tool is.

use std::pin::Pin;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::output::Outputs;
use crate::{LanguageModel, ToolSpec, Verdict};

/// The arguments of a call.
pub type Arguments = Map<String, Value>;

/// What the model is told: the output, or what went wrong and how to put it right.
pub type ToolResult<T = String> = Result<T, String>;

/// Something that the model may call.
pub trait Tool: Send + Sync {
    /// Its name, purpose and JSON Schema, which the model reads on every request.
    fn spec(&self) -> ToolSpec;

    /// Checks a call and says what it will do. Only the action may have effects.
    fn prepare(&self, arguments: Arguments, context: &Context) -> ToolResult<Action>;
}

/// A call that is ready to run. Cancelling the turn drops it, whether or not it has begun.
#[must_use]
pub struct Action {
    pub(crate) work: Pin<Box<dyn Future<Output = ToolResult> + Send>>,
    pub(crate) verdict: Verdict,
    pub(crate) preview: Preview,
}

/// What an approver is shown.
pub(crate) enum Preview {
    Arguments,
    Diff(String),
    /// A change to a file that may not be read unapproved. One that will fail has no diff.
    Private {
        label: String,
        diff: Option<String>,
    },
    /// Text that is never shortened, so a call that is too long for it is denied.
    Whole(String),
}

/// What a tool may know of the turn that calls it.
#[derive(Clone)]
pub struct Context {
    pub(crate) model: Arc<dyn LanguageModel>,
    pub(crate) outputs: Arc<Outputs>,
    pub(crate) budget: usize,
    pub(crate) turn: u64,
}

impl Action {
    /// An action that needs no approval.
    pub fn new(work: impl Future<Output = ToolResult> + Send + 'static) -> Self {
        Self { work: Box::pin(work), verdict: Verdict::Allow, preview: Preview::Arguments }
    }

    /// Makes it wait for approval. The reason continues the tool's name, as in "sends mail".
    pub fn ask(self, reason: impl Into<String>) -> Self {
        self.verdict(Verdict::Ask(reason.into()))
    }

    /// Makes it obey a policy's verdict.
    pub fn verdict(self, verdict: Verdict) -> Self {
        Self { verdict, ..self }
    }

    /// Shows the approver this text, whole, instead of the arguments.
    pub fn showing(self, text: impl Into<String>) -> Self {
        Self { preview: Preview::Whole(text.into()), ..self }
    }

    pub(crate) fn preview(self, preview: Preview) -> Self {
        Self { preview, ..self }
    }
}

impl Context {
    /// Whether a result would reach the model whole. A longer one is cut, and can be read in parts.
    pub fn fits(&self, text: &str) -> bool {
        // No token is shorter than a byte, and few are as long as 16.
        text.len() <= self.budget
            || (text.len() <= 16 * self.budget && self.model.count_tokens(text) <= self.budget)
    }

    /// The greatest count up to `most` whose text fits, where a greater count gives a longer text.
    pub(crate) fn most_that_fit(&self, most: usize, text: impl Fn(usize) -> String) -> usize {
        crate::output::greatest(most, |count| self.fits(&text(count)))
    }
}

/// Reads arguments into a type.
pub fn parse<T: DeserializeOwned>(arguments: Arguments) -> ToolResult<T> {
    serde_json::from_value(arguments.into()).map_err(|error| format!("Bad arguments: {error}."))
}

/// Mends the slips whose meaning is plain, and explains a missing argument.
pub(crate) fn conform(spec: &ToolSpec, mut arguments: Arguments) -> ToolResult<Arguments> {
    let (properties, required) = (&spec.parameters["properties"], &spec.parameters["required"]);
    let required: Vec<_> =
        required.as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let kind = |name: &str| properties[name]["type"].as_str();
    arguments.retain(|name, value| !value.is_null() || kind(name).is_none());
    for (name, value) in &mut arguments {
        let meant = match (kind(name), &*value) {
            (Some("integer" | "number" | "boolean"), Value::String(text)) => text.parse().ok(),
            (Some("string"), Value::Number(number)) => Some(number.to_string().into()),
            _ => None,
        };
        *value = meant.unwrap_or_else(|| value.take());
    }
    let Some(missing) = required.iter().find(|name| !arguments.contains_key(**name)) else {
        return Ok(arguments);
    };
    let names = properties.as_object().into_iter().flatten().map(|(name, _)| {
        if required.contains(&&**name) { name.clone() } else { format!("optionally {name}") }
    });
    let (tool, names) = (&spec.name, names.collect::<Vec<_>>().join(", "));
    Err(format!("`{missing}` is missing. Call {tool} again with JSON arguments: {names}."))
}
