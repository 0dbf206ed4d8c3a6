//! Gemma 4's calls: like JSON, but keys are bare and strings lie verbatim between two tokens.

use serde_json::{Map, Value};

use super::{Invocation, Piece};
use crate::Tool;
use crate::schema::Schema;

const QUOTE: &str = "<|\"|>";
/// Stands for the quote token, so that it differs from text that spells it.
const MARK: char = '\u{fdd2}';
const MAX_DEPTH: usize = 100;

/// A quote that follows no `:`, `,` or bracket cannot open a string: the model forgot the opener.
pub(super) fn is_outside_string(body: &[Piece]) -> bool {
    let text = marked(body);
    let quotes = text.match_indices(MARK);
    !quotes.fold(false, |inside, (start, _)| {
        !inside && text[..start].trim_end().ends_with([':', ',', '[', '{'])
    })
}

/// What ends a call from inside a string that is not nested, if it stands in a string.
pub(super) fn ending(body: &[Piece]) -> Option<Vec<Piece>> {
    (!is_outside_string(body)).then(|| vec![Piece::Marker(QUOTE), Piece::Text("}".into())])
}

pub(super) fn parse(body: &[Piece], tools: &[Tool]) -> Option<Invocation> {
    let text = marked(body);
    let (name, arguments) = text.split_once('{')?;
    let name = name.trim().strip_prefix("call:").unwrap_or(name).trim();
    let mut reader = Reader { rest: arguments };
    let arguments = reader.fields(Schema::of(tools, name), 0)?;
    reader.rest.trim().is_empty().then(|| (name.into(), arguments))
}

fn marked(body: &[Piece]) -> String {
    let mark = MARK.to_string();
    body.iter()
        .map(|piece| if *piece == Piece::Marker(QUOTE) { &mark } else { piece.as_str() })
        .collect()
}

struct Reader<'a> {
    rest: &'a str,
}

impl<'a> Reader<'a> {
    fn eat(&mut self, symbol: char) -> bool {
        self.rest.trim_start().strip_prefix(symbol).map(|rest| self.rest = rest).is_some()
    }

    fn until(&mut self, symbol: char) -> Option<&'a str> {
        let taken;
        (taken, self.rest) = self.rest.split_once(symbol)?;
        Some(taken)
    }

    fn fields(&mut self, schema: Schema<'_>, depth: usize) -> Option<Map<String, Value>> {
        let mut fields = Map::new();
        while !self.eat('}') {
            let key = if self.eat(MARK) {
                self.until(MARK).filter(|_| self.eat(':'))?
            } else {
                self.until(':')?.trim().trim_matches('"')
            };
            if key.contains(MARK) {
                return None;
            }
            fields.entry(key).or_insert(self.value(schema.property(key), depth + 1)?);
            self.eat(',');
        }
        Some(fields)
    }

    fn value(&mut self, schema: Schema<'_>, depth: usize) -> Option<Value> {
        if depth > MAX_DEPTH {
            None
        } else if self.eat(MARK) || schema.allows("string") && self.lacks_opening_quote() {
            self.until(MARK).map(Into::into)
        } else if self.eat('{') {
            self.fields(schema, depth).map(Into::into)
        } else if self.eat('[') {
            let mut items = Vec::new();
            while !self.eat(']') {
                items.push(self.value(schema.item(), depth + 1)?);
                self.eat(',');
            }
            Some(items.into())
        } else {
            self.bare(schema)
        }
    }

    /// Whether the next quote can only be a closing one.
    fn lacks_opening_quote(&self) -> bool {
        let Some((before, after)) = self.rest.split_once(MARK) else { return false };
        !before.trim_end().ends_with([':', ',', '[', '{'])
            && after.trim_start().starts_with([',', '}', ']'])
    }

    fn bare(&mut self, schema: Schema<'_>) -> Option<Value> {
        let text = self.rest.trim_start();
        if text.starts_with('"') {
            let mut strings = serde_json::Deserializer::from_str(text).into_iter();
            let string = strings.next()?.ok()?;
            self.rest = &text[strings.byte_offset()..];
            return Some(string);
        }
        let word;
        (word, self.rest) = text.split_at(text.find([',', '}', ']']).filter(|&end| end > 0)?);
        match word.trim_end() {
            word if word.contains(MARK) => None,
            word if schema.allows("string") => Some(schema.read(word)),
            "None" => Some(Value::Null),
            word => Some(serde_json::from_str(word).unwrap_or_else(|_| word.into())),
        }
    }
}
