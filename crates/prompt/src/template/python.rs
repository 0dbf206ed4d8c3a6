//! Values as Python prints them, which is what the models were trained on.

use std::borrow::Cow;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::jinja::invalid;
use crate::escape::BREAK;

const MAX_DEPTH: usize = 200;
const MAX_INDENT: usize = 64;

/// Python's `str`.
pub(super) fn str(value: &Value) -> Cow<'_, str> {
    match (value.as_str(), value.kind()) {
        (Some(text), _) => text.into(),
        (_, ValueKind::Number) if !value.is_integer() => {
            f64::try_from(value.clone()).map_or_else(|_| value.to_string(), float).into()
        }
        _ => value.to_string().into(),
    }
}

/// Rust's debug form turns to exponents where Python does, but writes them without sign or padding.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
    {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// Python's `json.dumps`, with the options and defaults that `transformers` gives the filter.
pub(super) fn tojson(
    value: &Value,
    ensure_ascii: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(width) => " ".repeat(width.min(MAX_INDENT)),
        None => indent.to_string(),
    });
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ensure_ascii = options
        .get::<Option<Value>>("ensure_ascii")?
        .or(ensure_ascii)
        .is_some_and(|flag| flag.is_true());
    let sort_keys = options.get::<Option<Value>>("sort_keys")?.is_some_and(|flag| flag.is_true());
    options.assert_all_used()?;
    let mut writer =
        JsonWriter { json: String::new(), indent, comma, colon, ensure_ascii, sort_keys };
    writer.value(value, 0)?;
    Ok(writer.json)
}

struct JsonWriter {
    json: String,
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl JsonWriter {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None => self.json += "null",
            ValueKind::Bool => self.json += if value.is_true() { "true" } else { "false" },
            ValueKind::Number => self.json += &str(value),
            ValueKind::String => self.string(&str(value))?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map if depth < MAX_DEPTH => {
                self.collection(value, depth)?
            }
            kind => {
                return Err(invalid(format!(
                    "a value of type {kind} at depth {depth} cannot be written as JSON"
                )));
            }
        }
        Ok(())
    }

    fn collection(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.json.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.json += &self.comma;
            }
            self.new_line(depth + 1);
            if is_map {
                self.string(&str(item))?;
                self.json += &self.colon;
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.json.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.json.push('\n');
            self.json.extend(std::iter::repeat_n(indent.as_str(), depth));
        }
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        let quoted = serde_json::to_string(text).map_err(invalid)?;
        if !self.ensure_ascii {
            self.json += &quoted;
            return Ok(());
        }
        for character in quoted.chars() {
            if character <= '~' || BREAK.contains(character) {
                self.json.push(character);
            } else {
                self.json.extend(
                    character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")),
                );
            }
        }
        Ok(())
    }
}
