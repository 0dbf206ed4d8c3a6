//! Reports a call's arguments while they are written, as pieces of their final JSON.

use serde_json::Value;

use super::{Call, Piece, gemma, json, xml};
use crate::dialect::Calls;
use crate::schema::Schema;
use crate::{Part, Tool, ToolCall};

/// Stands for the rest of the string that is being written.
const REST: char = '\u{fdd3}';
/// The end of a string may yet turn out to be its closing tag, and the string to be `null`.
const UNSURE_BYTES: usize = 24;

/// What has been reported of a call.
pub(super) struct Sent {
    id: String,
    name: String,
    json: String,
}

impl Call {
    /// Reports what has become certain. Each look reads the whole call, so long ones get fewer.
    pub fn stream(&mut self, tools: &[Tool], parts: &mut Vec<Part>) {
        let length: usize = self.pieces.iter().map(|piece| piece.as_str().len()).sum();
        if length <= self.looked_at + self.looked_at / 256 {
            return;
        }
        self.looked_at = length;
        let Some((call, json)) = self.preview(tools) else { return };
        let sent = self.sent.get_or_insert_with(|| start(&call, parts));
        if let Some(more) = json.strip_prefix(&sent.json).filter(|more| !more.is_empty()) {
            parts.push(Part::CallArguments(more.into()));
            sent.json = json;
        }
    }

    /// Reports the rest of the complete `calls`.
    pub fn report(&mut self, calls: Vec<ToolCall>, parts: &mut Vec<Part>) {
        for mut call in calls {
            let json = Value::from(call.arguments.clone()).to_string();
            let sent = match self.sent.take() {
                Some(sent) if sent.name == call.name && json.starts_with(&sent.json) => sent,
                stale => {
                    // A repeated key has replaced a value that was already reported.
                    parts.extend(stale.map(|sent| Part::BrokenCall(sent.json)));
                    start(&call, parts)
                }
            };
            parts.push(Part::CallArguments(json[sent.json.len()..].into()));
            call.id = sent.id;
            parts.push(Part::ToolCall(call));
        }
    }

    /// Reads the call as if the open string ended here, and gives the JSON up to that place.
    fn preview(&self, tools: &[Tool]) -> Option<(ToolCall, String)> {
        let ending = match self.dialect {
            Calls::QwenXml => xml::ending(&self.text())?,
            Calls::Glm => vec![Piece::Marker("</arg_value>")],
            Calls::Gemma => gemma::ending(self.body())?,
            _ => json::ending(&super::flatten(self.body()))?,
        };
        let mut whole = Call::new(self.dialect, self.recipient.clone(), self.pieces.clone());
        [Piece::Text(REST.into())].into_iter().chain(ending).for_each(|piece| whole.push(piece));
        let [call] = <[ToolCall; 1]>::try_from(whole.parse(tools)?).ok()?;
        let (key, value) = call.arguments.iter().next_back()?;
        // Unfinished JSON in a verbatim dialect reads as a string too.
        if value.is_string() && !Schema::of(tools, &call.name).property(key).is_text() {
            return None;
        }
        let open = value.to_string();
        let mut json = Value::from(call.arguments.clone()).to_string();
        let end = json.len() - 1 - (open.len() - open.rfind(REST)?);
        json.truncate(json.floor_char_boundary(end.saturating_sub(UNSURE_BYTES)));
        Some((call, json))
    }
}

fn start(call: &ToolCall, parts: &mut Vec<Part>) -> Sent {
    parts.push(Part::CallStarted { id: call.id.clone(), name: call.name.clone() });
    Sent { id: call.id.clone(), name: call.name.clone(), json: String::new() }
}
