//! Keeps control tokens that are spelled out in messages from becoming real ones.
//!
//! A [`BREAK`] goes inside each such spelling. The tokenizer looks for control tokens first and
//! deletes the breaks afterwards, so the text is split exactly as plain text would be.

use aho_corasick::AhoCorasick;

use crate::{Error, Result};

/// Two noncharacters, which Unicode reserves for such internal use.
pub(crate) const BREAK: &str = "\u{fdd0}\u{fdd1}";

#[derive(Debug)]
pub(crate) struct Escaper(AhoCorasick);

impl Escaper {
    pub fn new<'a>(spellings: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        // A break that the text itself holds survives by being broken too.
        let spellings = spellings
            .into_iter()
            .filter(|spelling| spelling.chars().nth(1).is_some())
            .chain([BREAK]);
        AhoCorasick::new(spellings).map(Self).map_err(|error| Error::file("tokenizer.json", error))
    }

    pub fn escape(&self, text: &str) -> String {
        let mut cuts: Vec<usize> = self
            .0
            .find_overlapping_iter(text)
            .map(|found| text.ceil_char_boundary(found.start() + 1))
            .collect();
        cuts.sort_unstable();
        cuts.dedup();
        let mut escaped = String::with_capacity(text.len());
        let mut copied = 0;
        for cut in cuts {
            escaped.extend([&text[copied..cut], BREAK]);
            copied = cut;
        }
        escaped + &text[copied..]
    }
}
