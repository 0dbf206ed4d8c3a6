//! Noticing that a model is going round in circles.

use std::collections::HashSet;
use std::hash::{BuildHasher, Hash};

/// Real text seldom repeats one phrase for this many bytes.
const LOOP_BYTES: usize = 4096;
const LONGEST_PHRASE: usize = 512;
const MOST_STALE_CALLS: usize = 4;

/// The calls of one turn, with their results.
#[derive(Default)]
pub struct Calls {
    seen: HashSet<u64>,
    stale: usize,
}

impl Calls {
    /// Notes a call with its result, and says whether both have been seen before.
    pub fn is_repeat(&mut self, outcome: impl Hash) -> bool {
        let is_new = self.seen.insert(self.seen.hasher().hash_one(outcome));
        self.stale = if is_new { 0 } else { self.stale + 1 };
        !is_new
    }

    /// Whether several calls in a row have brought nothing new.
    pub fn are_stuck(&self) -> bool {
        self.stale >= MOST_STALE_CALLS
    }
}

/// The end of a reply that is being written.
#[derive(Default)]
pub struct Tail(Vec<u8>);

impl Tail {
    /// Adds text, and says whether the reply now ends in one phrase over and over.
    pub fn loops(&mut self, text: &str) -> bool {
        self.0.extend(text.as_bytes());
        let Some(excess) = self.0.len().checked_sub(LOOP_BYTES) else { return false };
        self.0.drain(..excess);
        (1..=LONGEST_PHRASE).any(|period| self.0[period..] == self.0[..LOOP_BYTES - period])
    }
}
