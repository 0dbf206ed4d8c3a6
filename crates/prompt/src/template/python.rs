//! Values as Python prints them, which is what the models were trained on.

use std::borrow::Cow;
use std::fmt::{self, Write};

use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Error, Value};

use super::jinja::{failure, invalid};
use crate::escape::BREAK;

const MAX_DEPTH: usize = 200;
const MAX_INDENT: usize = 64;
const MAX_TEXT_BYTES: usize = 16 << 20;

/// Python's `str`.
pub(super) fn str(value: &Value) -> Result<Cow<'_, str>, Error> {
    Ok(match (value.as_str(), value.kind()) {
        (Some(text), _) => text.into(),
        (_, ValueKind::Number) if !value.is_integer() => {
            f64::try_from(value.clone()).map_or_else(|_| value.to_string(), float).into()
        }
        _ => {
            let mut text = Bounded(String::new());
            write!(text, "{value}").map_err(|_| too_long())?;
            text.0.into()
        }
    })
}

/// A list that holds another twice costs nothing to make, and doubles the text each time.
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0 += text;
        if self.0.len() > MAX_TEXT_BYTES { Err(fmt::Error) } else { Ok(()) }
    }
}

fn too_long() -> Error {
    invalid(format!("it writes a value of more than {MAX_TEXT_BYTES} bytes"))
}

/// Python's `json.dumps`, with no options.
pub(super) fn dumps(value: &serde_json::Value) -> crate::Result<String> {
    tojson(&Serde(value).into(), None, Kwargs::from_iter::<[(&str, Value); 0]>([])).map_err(failure)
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
    let short = |value: Value| Ok::<String, Error>(str(&value)?.chars().take(MAX_INDENT).collect());
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(width) => Ok(" ".repeat(width.min(MAX_INDENT))),
        None => short(indent),
    });
    let indent = indent.transpose()?;
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (short(pair.get_item_by_index(0)?)?, short(pair.get_item_by_index(1)?)?),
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
            _ if self.json.len() > MAX_TEXT_BYTES => return Err(too_long()),
            ValueKind::None => self.json += "null",
            ValueKind::Bool => self.json += if value.is_true() { "true" } else { "false" },
            ValueKind::Number => self.json += &str(value)?,
            ValueKind::String => self.string(&str(value)?)?,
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
                self.string(&str(item)?)?;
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
