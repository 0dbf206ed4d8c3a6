//! The headers of Harmony messages, read tolerantly because models garble them.

use super::lexer::Piece;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Destination {
    Reasoning,
    Answer,
    Tool(String),
}

/// A recipient counts wherever it stands and whatever the channel is.
pub(super) fn destination(header: &[Piece]) -> Destination {
    let words = words(header);
    let words = || words.split_whitespace();
    let addressed = words()
        .filter_map(|word| Some(word.split_once("to=")?.1))
        .find(|name| !["", "assistant", "user"].contains(name));
    match addressed.or_else(|| words().find(|word| word.starts_with("functions."))) {
        Some(recipient) => {
            let name = recipient.strip_prefix("functions.").unwrap_or(recipient);
            Destination::Tool(
                name.trim_end_matches(|c: char| !c.is_alphanumeric() && c != '_').into(),
            )
        }
        None if words().any(|word| word.starts_with("analysis")) => Destination::Reasoning,
        None => Destination::Answer,
    }
}

/// The answer of a model that wrote it where the header belongs.
pub(super) fn stray_answer(header: &[Piece]) -> String {
    let words = words(header);
    let keywords = ["assistant", "commentary", "final"];
    keywords
        .into_iter()
        .fold(words.trim_start(), |rest, keyword| {
            rest.strip_prefix(keyword).unwrap_or(rest).trim_start()
        })
        .into()
}

fn words(header: &[Piece]) -> String {
    header.iter().map(|piece| if let Piece::Text(text) = piece { text } else { " " }).collect()
}
