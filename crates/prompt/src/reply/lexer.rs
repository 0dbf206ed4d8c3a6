//! Turns tokens into whole characters and markers.

use std::sync::Arc;

use super::scanner::Scanner;
use crate::Tokenizer;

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
    pub fn new(tokenizer: Arc<Tokenizer>, markers: impl Iterator<Item = &'static str>) -> Self {
        let (mut marker_tokens, mut spelled) = (Vec::new(), Vec::new());
        for marker in markers {
            match tokenizer.added_token(marker) {
                Some(token) => marker_tokens.push((token, marker)),
                None => spelled.push(marker),
            }
        }
        Self { tokenizer, marker_tokens, spelled: Scanner::new(spelled), incomplete: Vec::new() }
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
