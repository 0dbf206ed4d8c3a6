//! Calls whose arguments are JSON.

use serde_json::{Map, Value};

use super::{Invocation, Piece, flatten};

/// Reads `{"name": …, "arguments": …}` objects: one, several, or a list of them.
pub(super) fn parse(text: &str) -> Option<Vec<Invocation>> {
    let text = escape_controls(text);
    let mut rest = text.trim();
    let mut calls = Vec::new();
    while !rest.is_empty() {
        let mut values = serde_json::Deserializer::from_str(rest).into_iter();
        match values.next()?.ok()? {
            Value::Array(listed) => calls.extend(listed),
            call => calls.push(call),
        }
        rest = rest[values.byte_offset()..]
            .trim_start_matches(|c: char| c.is_whitespace() || c == ';' || c == ',');
    }
    calls.iter().map(invocation).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
}

/// Reads `name[CALL_ID]id[ARGS]{…}`, where the id is optional, or else the older list of objects.
pub(super) fn parse_mistral(body: &[Piece]) -> Option<Vec<Invocation>> {
    let text = flatten(body);
    if text.trim_start().starts_with(['[', '{']) {
        return parse(&text);
    }
    let name = text[..text.find(['[', '{'])?].trim();
    Some(vec![(name.into(), parse_arguments(&text[text.find('{')?..])?)])
}

pub(super) fn parse_arguments(text: &str) -> Option<Map<String, Value>> {
    if text.trim().is_empty() {
        Some(Map::new())
    } else {
        serde_json::from_str(&escape_controls(text)).ok()
    }
}

pub(super) fn is_outside_string(text: &str) -> bool {
    characters(text).last().is_none_or(|(_, in_string)| !in_string)
}

/// What ends a call from inside a string, if that is where it stands.
pub(super) fn ending(text: &str) -> Option<Vec<Piece>> {
    let mut closers = Vec::new();
    for (character, _) in characters(text).filter(|(_, in_string)| !in_string) {
        match character {
            '{' => closers.push('}'),
            '[' => closers.push(']'),
            '}' | ']' => drop(closers.pop()),
            _ => {}
        }
    }
    closers.push('"');
    (!is_outside_string(text)).then(|| vec![Piece::Text(closers.into_iter().rev().collect())])
}

fn invocation(call: &Value) -> Option<Invocation> {
    let arguments = match call.get("arguments").unwrap_or(&call["parameters"]) {
        Value::Object(arguments) => arguments.clone(),
        Value::String(text) => parse_arguments(text)?,
        // Arguments under any other key would be lost.
        Value::Null
            if call.as_object()?.iter().all(|(key, value)| {
                value.is_null() || ["name", "id", "type"].contains(&key.as_str())
            }) =>
        {
            Map::new()
        }
        _ => return None,
    };
    Some((call["name"].as_str()?.into(), arguments))
}

/// Models write real line breaks and tabs inside strings, which JSON forbids.
fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for (character, in_string) in characters(text) {
        if in_string && character < ' ' {
            escaped += &format!("\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Each character, and whether a string is open after it.
fn characters(text: &str) -> impl Iterator<Item = (char, bool)> {
    text.chars().scan((false, false), |(in_string, escaped), character| {
        *in_string ^= character == '"' && !*escaped;
        *escaped = character == '\\' && !*escaped;
        Some((character, *in_string))
    })
}
