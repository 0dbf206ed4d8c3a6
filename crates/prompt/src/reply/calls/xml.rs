//! Qwen's XML-like calls. Values are not escaped and tags go missing, so this is no XML parser.

use serde_json::Map;

use super::{Invocation, Piece};
use crate::Tool;
use crate::schema::Schema;

const OPEN: &str = "<parameter=";
const CLOSE: &str = "</parameter>";

pub(super) fn is_between_arguments(text: &str, marker: &str) -> bool {
    let text = text.trim_end();
    !text.contains(OPEN)
        || text.ends_with(CLOSE)
        || marker == "</tool_call>" && text.ends_with("</function>")
}

/// What ends a call from inside a value, if that is where it stands.
pub(super) fn ending(text: &str) -> Option<Vec<Piece>> {
    (!text.rsplit_once(OPEN)?.1.contains(CLOSE)).then(|| vec![Piece::Text(CLOSE.into())])
}

pub(super) fn parse(text: &str, tools: &[Tool]) -> Option<Invocation> {
    let (name, body) = text.split_once("<function=")?.1.split_once('>')?;
    let name = name.trim();
    let schema = Schema::of(tools, name);
    let mut rest = ["</tool_call>", "</function>"]
        .into_iter()
        .fold(body, |body, tag| body.trim_end().strip_suffix(tag).unwrap_or(body));
    let mut arguments = Map::new();
    while !rest.trim().is_empty() {
        let (key, tail) = rest.trim_start().strip_prefix(OPEN)?.split_once('>')?;
        let key = key.trim();
        let is_missing = |other: &str| {
            other != key && schema.has_property(other) && !arguments.contains_key(other)
        };
        let value;
        (value, rest) = split_value(tail, is_missing);
        let value = value.strip_prefix('\n').unwrap_or(value);
        arguments
            .entry(key)
            .or_insert(schema.property(key).read(value.strip_suffix('\n').unwrap_or(value)));
    }
    Some((name.into(), arguments))
}

/// A value ends at a closing tag that another parameter, or nothing, follows. If the model forgot
/// that tag, it ends at the line that opens a parameter which would otherwise be missing.
fn split_value(text: &str, is_missing: impl Fn(&str) -> bool) -> (&str, &str) {
    let mut closers = text
        .match_indices(CLOSE)
        .map(|(start, _)| (&text[..start], text[start + CLOSE.len()..].trim_start()));
    let (value, rest) =
        closers.find(|(_, rest)| rest.is_empty() || rest.starts_with(OPEN)).unwrap_or((text, ""));
    let unclosed = value.match_indices(OPEN).map(|(start, _)| start).find(|&start| {
        let key = value[start + OPEN.len()..].split_once('>').map_or("", |(key, _)| key);
        value[..start].ends_with('\n')
            && is_missing(key)
            && !rest.contains(&format!("{OPEN}{key}>"))
    });
    unclosed.map_or((value, rest), |start| text.split_at(start))
}
