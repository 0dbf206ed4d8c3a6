//! Keeps finished states, so that a prompt that shares their tokens need not be read again.

use emelex_plan::{Footprint, Program, StateId};

use crate::Settings;

/// States and the exact tokens that each holds. Each counts in full, whatever it shares.
pub(crate) struct Cache {
    /// The least recently used comes first.
    entries: Vec<Entry>,
    capacity: usize,
    rewinds_freely: bool,
    footprint: Footprint,
}

struct Entry {
    tokens: Vec<u32>,
    state: StateId,
    bytes: u64,
}

impl Cache {
    pub fn new(settings: &Settings) -> Self {
        Self {
            entries: Vec::new(),
            capacity: if settings.prompt_cache { settings.cache_entries } else { 0 },
            rewinds_freely: settings.rewinds_freely,
            footprint: settings.footprint.clone(),
        }
    }

    /// Gives a state that holds as much of `prefix` as any entry does, and its length.
    ///
    /// That state and the cache will together take at most `room` bytes.
    pub fn check_out(
        &mut self,
        program: &mut dyn Program,
        prefix: &[u32],
        room: u64,
    ) -> Option<(StateId, usize)> {
        let usable = self.entries.iter().map(|entry| self.usable(&entry.tokens, prefix));
        let (index, length) = usable
            .enumerate()
            .max_by_key(|&(_, length)| length)
            .filter(|&(_, length)| length > 0)?;
        let held = self.entries[index].tokens.len();
        let spare = room.checked_sub(2 * self.entries[index].bytes);
        // A side request must not use up a long conversation for the few tokens that they share.
        if spare.is_none() && 2 * length < held {
            return None;
        }
        let entry = self.entries.remove(index);
        // An entry that the prompt extends will be replaced by a longer one that can stand for it.
        let is_superseded = self.rewinds_freely && length == held;
        let copy = spare.filter(|_| !is_superseded).and_then(|spare| {
            self.shrink(program, spare);
            program.fork(entry.state).ok()
        });
        let state = copy.unwrap_or(entry.state);
        self.entries.extend(copy.map(|_| entry));
        if length < held && program.truncate(state, length).is_err() {
            program.release(state);
            return None;
        }
        Some((state, length))
    }

    /// Takes over a state that holds exactly `tokens`.
    pub fn keep(&mut self, program: &mut dyn Program, state: StateId, tokens: &[u32]) {
        if self.capacity == 0 || tokens.is_empty() || self.covers(tokens) {
            return program.release(state);
        }
        while let Some(index) = self
            .entries
            .iter()
            .position(|entry| self.usable(tokens, &entry.tokens) == entry.tokens.len())
        {
            program.release(self.entries.remove(index).state);
        }
        self.entries.push(Entry {
            tokens: tokens.into(),
            state,
            bytes: self.footprint.state(tokens.len()),
        });
        self.shrink(program, u64::MAX);
    }

    /// Keeps a copy of a running state that holds exactly `tokens`, if `room` bytes allow it.
    pub fn snapshot(
        &mut self,
        program: &mut dyn Program,
        state: StateId,
        tokens: &[u32],
        room: u64,
    ) {
        if let Some(spare) = room.checked_sub(self.footprint.state(tokens.len())) {
            self.shrink(program, spare);
            if let Ok(copy) = program.fork(state) {
                self.keep(program, copy, tokens);
            }
        }
    }

    /// Whether states must be copied at the places that later prompts may branch from.
    pub fn needs_snapshots(&self) -> bool {
        self.capacity > 0 && !self.rewinds_freely
    }

    /// Evicts until at most `room` bytes are held.
    pub fn shrink(&mut self, program: &mut dyn Program, room: u64) {
        while self.entries.len() > self.capacity
            || self.entries.iter().map(|entry| entry.bytes).sum::<u64>() > room
        {
            program.release(self.entries.remove(0).state);
        }
    }

    /// Evicts everything, and says whether there was anything.
    pub fn clear(&mut self, program: &mut dyn Program) -> bool {
        let entries = std::mem::take(&mut self.entries);
        entries.iter().for_each(|entry| program.release(entry.state));
        !entries.is_empty()
    }

    fn covers(&self, tokens: &[u32]) -> bool {
        self.entries.iter().any(|entry| self.usable(&entry.tokens, tokens) == tokens.len())
    }

    /// How many tokens of `wanted` a state that holds `held` can supply.
    fn usable(&self, held: &[u32], wanted: &[u32]) -> usize {
        let shared = held.iter().zip(wanted).take_while(|(held, wanted)| held == wanted).count();
        if self.rewinds_freely || shared == held.len() { shared } else { 0 }
    }
}
