//! Turns tokens into whole characters and markers.

use std::sync::Arc;

use super::scanner::Scanner;
use crate::Tokenizer;
use crate::dialect::Dialect;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Piece {
    Text(String),
    Marker(&'static str),
    /// A special token that the dialect gives no meaning.
    Special(String),
}

impl Piece {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Text(text) | Self::Special(text) => text,
            Self::Marker(spelling) => spelling,
        }
    }
}

/// A marker that the vocabulary has as a token is known by its id alone; the others by spelling.
pub(super) struct Lexer {
    tokenizer: Arc<Tokenizer>,
    marker_tokens: Vec<(u32, &'static str)>,
    spelled: Scanner<&'static str>,
    incomplete: Vec<u8>,
}

impl Lexer {
    pub fn new(tokenizer: Arc<Tokenizer>, dialect: Dialect) -> Self {
        let marker_tokens = dialect.marker_tokens(&tokenizer);
        let is_spelled = |marker: &&str| marker_tokens.iter().all(|(_, known)| known != marker);
        let spelled = Scanner::new(dialect.markers().filter(is_spelled).collect());
        Self { tokenizer, marker_tokens, spelled, incomplete: Vec::new() }
    }

    /// The bytes that have been pushed and are in no piece yet.
    pub fn held(&self) -> Vec<u8> {
        [self.spelled.held().as_bytes(), &self.incomplete].concat()
    }

    /// If `token` would end a spelled-out marker: its bytes up to there, the marker, and the rest.
    pub fn split_at_marker(&self, token: u32) -> Option<(Vec<u8>, &'static str, Vec<u8>)> {
        let (held, mut bytes) = (self.held(), self.tokenizer.bytes(token));
        let all = [&held[..], &bytes].concat();
        let (end, marker) = (1..bytes.len()).find_map(|end| {
            let mut markers = self.spelled.needles().iter();
            Some((
                end,
                *markers.find(|marker| all[..held.len() + end].ends_with(marker.as_bytes()))?,
            ))
        })?;
        let rest = bytes.split_off(end);
        Some((bytes, marker, rest))
    }

    pub fn is_inside_character(&self) -> bool {
        !self.incomplete.is_empty()
    }

    pub fn push(&mut self, token: u32) -> Vec<Piece> {
        let control = match self.marker_tokens.iter().find(|(marker, _)| *marker == token) {
            Some((_, spelling)) => Piece::Marker(spelling),
            None if self.tokenizer.is_special(token) => {
                Piece::Special(self.tokenizer.decode(&[token]))
            }
            None => {
                self.incomplete.extend(self.tokenizer.bytes(token));
                return self.scan(self.incomplete.len() - unfinished_tail(&self.incomplete));
            }
        };
        let mut pieces = self.flush();
        pieces.push(control);
        pieces
    }

    pub fn flush(&mut self) -> Vec<Piece> {
        let mut pieces = self.scan(self.incomplete.len());
        pieces.extend(text(self.spelled.flush()));
        pieces
    }

    fn scan(&mut self, bytes: usize) -> Vec<Piece> {
        self.spelled.push(&String::from_utf8_lossy(&self.incomplete[..bytes]));
        self.incomplete.drain(..bytes);
        let mut pieces = Vec::new();
        loop {
            let (before, marker) = self.spelled.next();
            pieces.extend(text(before));
            let Some(marker) = marker else { return pieces };
            pieces.push(Piece::Marker(marker));
        }
    }
}

fn text(text: String) -> Option<Piece> {
    (!text.is_empty()).then_some(Piece::Text(text))
}

/// How many bytes at the end may still become a character.
fn unfinished_tail(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) {
        tail.len()
    } else {
        0
    }
}
