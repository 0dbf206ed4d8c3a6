//! Collects the text of a tool call and reads it in its dialect.
//!
//! Outside JSON, the first value of a repeated key counts, since it may have been streamed.

mod gemma;
mod glm;
mod json;
mod stream;
mod xml;

use serde_json::{Map, Value};

use super::lexer::Piece;
use crate::dialect::Calls;
use crate::{Tool, ToolCall, schema};

/// A tool's name and its arguments.
type Invocation = (String, Map<String, Value>);

/// What the model has written of a call, from its opener on. Neighbouring texts are joined.
pub(super) struct Call {
    dialect: Calls,
    /// The tool, where a header has named it.
    recipient: Option<String>,
    pieces: Vec<Piece>,
    sent: Option<stream::Sent>,
    /// The bytes that it had when it was last looked at for streaming.
    looked_at: usize,
}

impl Call {
    pub fn new(dialect: Calls, recipient: Option<String>, pieces: Vec<Piece>) -> Self {
        Self { dialect, recipient, pieces, sent: None, looked_at: 0 }
    }

    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// Whether this is sure to be a call, and little more than its opener has been written.
    pub fn has_just_opened(&self) -> bool {
        let text = self.text();
        let is_announced = matches!(self.pieces.first(), Some(Piece::Marker(_)))
            || text.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with("\"name\""));
        is_announced && text.len() < 256
    }

    pub fn push(&mut self, piece: Piece) {
        match (self.pieces.last_mut(), piece) {
            (Some(Piece::Text(last)), Piece::Text(text) | Piece::Special(text)) => *last += &text,
            (_, Piece::Special(text)) => self.pieces.push(Piece::Text(text)),
            (_, piece) => self.pieces.push(piece),
        }
    }

    pub fn text(&self) -> String {
        flatten(&self.pieces)
    }

    /// Whether `marker` closes this call or opens the next. Inside an argument it does neither.
    pub fn ends_before(&self, marker: &str) -> bool {
        let markers = self.dialect.markers();
        let is_closer = markers.closers.contains(&marker);
        if !is_closer && marker != markers.openers[0] {
            return false;
        }
        let body = self.body();
        match self.dialect {
            Calls::QwenXml => xml::is_between_arguments(&self.text(), marker),
            Calls::Glm => glm::is_between_arguments(body),
            Calls::Gemma => gemma::is_outside_string(body),
            _ => json::is_outside_string(&flatten(body)),
        }
    }

    /// Whether this is JSON that no marker announced, and that is not shaped like a call.
    pub fn may_be_answer(&self) -> bool {
        let unannounced = self.dialect == Calls::Llama && matches!(self.pieces[0], Piece::Text(_));
        unannounced && !["\"name\"", "\"parameters\""].iter().all(|key| self.text().contains(key))
    }

    pub fn parse(&self, tools: &[Tool]) -> Option<Vec<ToolCall>> {
        let body = self.body();
        let invocations = match self.dialect {
            Calls::Llama if self.may_be_answer() => return None,
            Calls::Generic if flatten(body).split_whitespace().collect::<String>() == "[]" => {
                Vec::new()
            }
            Calls::Hermes | Calls::Nemotron | Calls::Llama | Calls::Generic => {
                json::parse(&flatten(body))?
            }
            Calls::Mistral => json::parse_mistral(body)?,
            Calls::Harmony => {
                vec![(self.recipient.clone()?, json::parse_arguments(&flatten(body))?)]
            }
            Calls::QwenXml => vec![xml::parse(&self.text(), tools)?],
            Calls::Glm => vec![glm::parse(body, tools)?],
            Calls::Gemma => vec![gemma::parse(body, tools)?],
        };
        let calls = invocations.into_iter().map(|(name, mut arguments)| {
            schema::coerce_fields(&mut arguments, schema::Schema::of(tools, &name));
            let id =
                std::iter::repeat_with(fastrand::alphanumeric).take(ToolCall::ID_LENGTH).collect();
            (!name.is_empty() && !name.contains(char::is_whitespace)).then_some(ToolCall {
                id,
                name,
                arguments,
            })
        });
        calls.collect()
    }

    fn body(&self) -> &[Piece] {
        match &self.pieces[..] {
            [Piece::Marker(_), body @ ..] => body,
            body => body,
        }
    }
}

fn flatten(pieces: &[Piece]) -> String {
    pieces.iter().map(Piece::as_str).collect()
}
