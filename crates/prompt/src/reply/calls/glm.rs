//! The calls of GLM and Laguna: a name, then tagged keys and verbatim values.

use serde_json::Map;

use super::{Invocation, Piece, flatten};
use crate::Tool;
use crate::schema::Schema;

const KEY: Piece = Piece::Marker("<arg_key>");
const KEY_END: Piece = Piece::Marker("</arg_key>");
const VALUE: Piece = Piece::Marker("<arg_value>");
const VALUE_END: Piece = Piece::Marker("</arg_value>");

pub(super) fn is_between_arguments(body: &[Piece]) -> bool {
    body.iter().rfind(|piece| [VALUE, VALUE_END].contains(piece)) != Some(&VALUE)
}

pub(super) fn parse(body: &[Piece], tools: &[Tool]) -> Option<Invocation> {
    let (name, mut rest) =
        body.split_at(body.iter().position(|piece| *piece == KEY).unwrap_or(body.len()));
    let name = flatten(name).trim().to_owned();
    if name.contains(['<', '{']) {
        return None;
    }
    let schema = Schema::of(tools, &name);
    let mut arguments = Map::new();
    while let [_key_marker, tail @ ..] = rest {
        let (key, tail) = tail.split_at(tail.iter().position(|piece| *piece == VALUE)?);
        let key = flatten(key.split(|piece| *piece == KEY_END).next()?).trim().to_owned();
        let is_end = |&index: &usize| {
            tail[index] == VALUE_END
                && skip_space(&tail[index + 1..]).first().is_none_or(|next| *next == KEY)
        };
        let end = (1..tail.len()).find(is_end)?;
        arguments.entry(&key).or_insert(schema.property(&key).read(&flatten(&tail[1..end])));
        rest = skip_space(&tail[end + 1..]);
    }
    Some((name, arguments))
}

fn skip_space(pieces: &[Piece]) -> &[Piece] {
    match pieces {
        [first, rest @ ..] if first.as_str().trim().is_empty() => rest,
        _ => pieces,
    }
}
