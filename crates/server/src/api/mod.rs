//! The wire formats. Nothing outside this module knows them.

mod chat;
mod completions;
mod fields;
mod messages;
pub(crate) mod models;
mod openai;
mod responses;
mod shared;

use serde_json::Value;

pub(crate) use self::chat::ChatCompletions;
pub(crate) use self::completions::Completions;
pub(crate) use self::fields::Fields;
pub(crate) use self::messages::{Messages, error as anthropic_error};
pub(crate) use self::openai::error as openai_error;
pub(crate) use self::responses::Responses;
use crate::ask::Ask;
use crate::error::{Kind, Result};
use crate::reply::{Reply, Step};

/// One API. A value holds what it must remember of a request to write the answer.
pub(crate) trait Api: Sized + Send + 'static {
    /// A refusal that a streaming client expects as an event, and not as a status.
    const REFUSES_IN_STREAM: Option<Kind> = None;

    fn read(fields: &Fields) -> Result<(Ask, Self)>;

    /// The body for a reply that has ended.
    fn whole(&self, reply: &Reply) -> Value;

    /// Writes the events for one step. [`Step::Waiting`] must write one, since clients count
    /// comments as silence.
    fn stream(&mut self, reply: &Reply, step: Step<'_>, frames: &mut Frames);
}

/// Server-sent events. JSON has no raw line ends, so each event's data is one line.
#[derive(Default)]
pub(crate) struct Frames(String);

impl Frames {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn into_text(self) -> String {
        self.0
    }

    fn data(&mut self, data: impl std::fmt::Display) {
        self.0 += &format!("data: {data}\n\n");
    }

    /// An event that is named by its `type`.
    fn typed(&mut self, event: &Value) {
        self.0 += &format!("event: {}\n", event["type"].as_str().unwrap_or_default());
        self.data(event);
    }
}

/// An object with the fields of both.
fn merged(mut first: Value, second: Value) -> Value {
    if let (Value::Object(first), Value::Object(second)) = (&mut first, second) {
        first.extend(second);
    }
    first
}
