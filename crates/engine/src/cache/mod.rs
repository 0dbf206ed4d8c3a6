//! Keeps finished states, so that a prompt that shares their tokens need not be read again.

mod file;
mod folder;
mod persistence;

use std::time::SystemTime;

use emelex_plan::{Footprint, Program, StateId};

use self::folder::Folder;
pub(crate) use self::folder::{Owner, forget};
use crate::Settings;

/// States and the exact tokens that each holds. Each counts in full, whatever it shares.
pub(crate) struct Cache {
    entries: Vec<Entry>,
    capacity: usize,
    /// Counts look-ups.
    clock: u64,
    reach: Reach,
    footprint: Footprint,
    folder: Option<Folder>,
    /// How long the last long prompt took to read.
    pub seconds_per_token: Option<f64>,
    /// Why the folder cannot be used, until a request has been told.
    pub fault: Option<String>,
}

struct Entry {
    tokens: Vec<u32>,
    state: StateId,
    bytes: u64,
    used: u64,
    owner: Owner,
    made: SystemTime,
}

/// What a state holds, and for whom.
#[derive(Clone, Copy)]
pub(crate) struct Contents<'a> {
    pub tokens: &'a [u32],
    pub owner: Owner,
    /// When its request came.
    pub made: SystemTime,
}

/// Knows how much of a state another sequence can use.
#[derive(Clone, Copy)]
struct Reach {
    rewinds_freely: bool,
}

impl Cache {
    pub fn new(settings: &Settings) -> Self {
        let capacity = if settings.prompt_cache { settings.cache_entries } else { 0 };
        let disk = settings.disk.as_ref().filter(|disk| capacity > 0 && disk.bytes != Some(0));
        let folder = disk.map(|disk| Folder::open(disk, settings.context())).transpose();
        Self {
            entries: Vec::new(),
            capacity,
            clock: 0,
            reach: Reach { rewinds_freely: settings.rewinds_freely },
            footprint: settings.footprint.clone(),
            seconds_per_token: None,
            fault: folder.as_ref().err().cloned(),
            folder: folder.unwrap_or_default(),
        }
    }

    /// Gives a state that holds as much of `prefix` as any entry or file does, and its length.
    ///
    /// That state and the cache will together take at most `room` bytes.
    pub fn check_out(
        &mut self,
        program: &mut dyn Program,
        prefix: &[u32],
        room: u64,
    ) -> Option<(StateId, usize)> {
        self.clock += 1;
        let (index, length) = self.best(prefix).filter(|&(_, length)| length > 0)?;
        let held = self.entries[index].tokens.len();
        let spare = room.checked_sub(2 * self.entries[index].bytes);
        // A side request must not use up a long conversation for the few tokens that they share.
        let is_aside = 2 * length < held;
        if spare.is_none() && is_aside {
            return None;
        }
        let mut entry = self.entries.remove(index);
        entry.used = if is_aside { entry.used } else { self.clock };
        // An entry that the prompt extends will be replaced by a longer one that can stand for it.
        let is_superseded = self.reach.rewinds_freely && length == held;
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

    /// Where `prompt` leaves the known sequence that is most like it, unless it only extends that.
    pub fn divergence(&self, prompt: &[u32]) -> Option<usize> {
        let known = self.entries.iter().map(|entry| &entry.tokens[..]);
        let known = known.chain(self.folder.iter().flat_map(Folder::sequences));
        let closest = known
            .map(|held| (shared(held, prompt), held.len()))
            .map(|(length, held)| (length, length == held.min(prompt.len())));
        closest.max().filter(|&(length, agrees)| length > 0 && !agrees).map(|(length, _)| length)
    }

    /// Takes over a state that holds exactly `contents`.
    pub fn keep(&mut self, program: &mut dyn Program, state: StateId, contents: Contents<'_>) {
        let tokens = contents.tokens;
        let covered = self.best(tokens).map_or(0, |(_, length)| length);
        if self.capacity == 0 || covered == tokens.len() {
            return program.release(state);
        }
        let reach = self.reach;
        self.entries
            .extract_if(.., |entry| reach.usable(tokens, &entry.tokens) == entry.tokens.len())
            .for_each(|entry| program.release(entry.state));
        self.insert(state, contents);
        self.shrink(program, u64::MAX);
    }

    /// Keeps a copy of a running state that holds exactly `contents`, if `room` bytes allow it.
    pub fn snapshot(
        &mut self,
        program: &mut dyn Program,
        state: StateId,
        contents: Contents<'_>,
        room: u64,
    ) {
        if let Some(spare) = room.checked_sub(self.footprint.state(contents.tokens.len())) {
            self.shrink(program, spare);
            if let Ok(copy) = program.fork(state) {
                self.keep(program, copy, contents);
            }
        }
    }

    /// Whether states must be copied at the places that later prompts may branch from.
    pub fn needs_snapshots(&self) -> bool {
        self.capacity > 0 && !self.reach.rewinds_freely
    }

    /// Evicts until at most `room` bytes are held.
    pub fn shrink(&mut self, program: &mut dyn Program, room: u64) {
        while self.entries.len() > self.capacity
            || self.entries.iter().map(|entry| entry.bytes).sum::<u64>() > room
        {
            let worths = self.entries.iter().map(|entry| self.worth(entry)).enumerate();
            let Some((index, _)) = worths.min_by(|a, b| a.1.total_cmp(&b.1)) else { break };
            program.release(self.entries.remove(index).state);
        }
    }

    /// Evicts everything, and says whether there was anything.
    pub fn clear(&mut self, program: &mut dyn Program) -> bool {
        let entries = std::mem::take(&mut self.entries);
        entries.iter().for_each(|entry| program.release(entry.state));
        !entries.is_empty()
    }

    fn insert(&mut self, state: StateId, Contents { tokens, owner, made }: Contents<'_>) {
        let bytes = self.footprint.state(tokens.len());
        self.entries.push(Entry {
            tokens: tokens.into(),
            state,
            bytes,
            used: self.clock,
            owner,
            made,
        });
    }

    /// The entry that supplies most of `wanted`, and how much.
    fn best(&self, wanted: &[u32]) -> Option<(usize, usize)> {
        let usable = self.entries.iter().map(|entry| self.reach.usable(&entry.tokens, wanted));
        usable.enumerate().max_by_key(|&(_, length)| length)
    }

    /// The tokens that only this entry saves, fading with age. So many short requests do not push
    /// out a long conversation, and its old turns go before anything else.
    fn worth(&self, entry: &Entry) -> f64 {
        let own = entry.tokens.len() - self.supplied_by_others(entry);
        own as f64 / (self.clock - entry.used + 1) as f64
    }

    fn supplied_by_others(&self, entry: &Entry) -> usize {
        let others = self.entries.iter().filter(|other| other.state != entry.state);
        others.map(|other| self.reach.usable(&other.tokens, &entry.tokens)).max().unwrap_or(0)
    }
}

impl Reach {
    /// How many tokens of `wanted` a state that holds `held` can supply.
    fn usable(self, held: &[u32], wanted: &[u32]) -> usize {
        let shared = shared(held, wanted);
        if self.rewinds_freely || shared == held.len() { shared } else { 0 }
    }
}

fn shared(left: &[u32], right: &[u32]) -> usize {
    const BLOCK: usize = 256;
    let blocks = left.chunks_exact(BLOCK).zip(right.chunks_exact(BLOCK));
    let start = BLOCK * blocks.take_while(|(left, right)| left == right).count();
    start + left[start..].iter().zip(&right[start..]).take_while(|(a, b)| a == b).count()
}
