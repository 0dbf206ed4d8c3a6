//! JSON as Python writes it.

use std::path::Path;

use serde_json::Value;

use crate::{Error, Result};

const FLOAT_TAG: &str = "__float__";

/// Parses a checkpoint's JSON object. `name` is for errors.
///
/// A bare `Infinity` or `NaN` becomes the tagged object that [`tagged_float`] reads.
pub fn parse_json(name: &Path, bytes: &[u8]) -> Result<Value> {
    let text = str::from_utf8(bytes).map_err(|cause| Error::damaged(name, cause))?;
    match serde_json::from_str(&tag_floats(text.trim_start_matches('\u{feff}'))) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(Error::damaged(name, "it is not a JSON object")),
        Err(cause) => Err(Error::damaged(name, cause)),
    }
}

/// A number, or `{"__float__": "Infinity"}` as `transformers` spells one that JSON lacks.
pub fn tagged_float(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value[FLOAT_TAG].as_str()?.parse().ok())
}

fn tag_floats(text: &str) -> String {
    let mut tagged = String::with_capacity(text.len());
    let (mut quoted, mut escaped) = (false, false);
    let mut rest = text;
    while let Some(next) = rest.chars().next() {
        let bare = |word: &&str| !quoted && rest.starts_with(word);
        if let Some(word) = ["Infinity", "-Infinity", "NaN"].into_iter().find(bare) {
            tagged += &format!(r#"{{"{FLOAT_TAG}":"{word}"}}"#);
            rest = &rest[word.len()..];
            continue;
        }
        quoted ^= next == '"' && !escaped;
        escaped = next == '\\' && !escaped;
        tagged.push(next);
        rest = &rest[next.len_utf8()..];
    }
    tagged
}
