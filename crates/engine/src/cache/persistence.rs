//! Decides which states are worth writing to disk, and which are worth reading back.

use std::cmp::Reverse;
use std::time::SystemTime;

use emelex_plan::Program;

use super::{Cache, Contents, Entry, shared};

/// Fewer tokens than this are read again sooner than a file is.
const LEAST_GAIN: usize = 64;
/// A state is written and read whole, so it must add this fraction of its length to what is there.
const IDLE_SHARE: usize = 8;
const FINAL_SHARE: usize = 64;
const RESTORE_SHARE: usize = 16;
/// A modest solid-state disk.
const DISK_BYTES_PER_SECOND: f64 = 1e9;

impl Cache {
    /// Brings in the file that holds most of `prefix`, if that is clearly more than memory holds.
    pub fn restore(&mut self, program: &mut dyn Program, prefix: &[u32], room: u64) {
        let known = self.best(prefix).map_or(0, |(_, length)| length);
        let Some(folder) = &mut self.folder else { return };
        if prefix.len() < known + LEAST_GAIN {
            return;
        }
        // Before the file is opened, or its conversation could be forgotten in between.
        let made = SystemTime::now();
        folder.refresh();
        let offers = folder.sequences().map(|held| (self.reach.usable(held, prefix), held));
        let mut offers: Vec<(usize, Vec<u32>)> = offers
            .filter(|&(usable, held)| usable >= known + least_gain(held, RESTORE_SHARE))
            .map(|(usable, held)| (usable, held.into()))
            .collect();
        offers.sort_by_key(|(usable, held)| (Reverse(*usable), held.len()));
        for (_, tokens) in offers {
            let Some(spare) = room.checked_sub(self.footprint.state(tokens.len())) else {
                continue;
            };
            self.shrink(program, spare);
            if let Some((state, owner)) =
                self.folder.as_mut().and_then(|folder| folder.read(program, &tokens))
            {
                return self.insert(state, Contents { tokens: &tokens, owner, made });
            }
        }
    }

    /// Writes the states that have grown by much, and gives up as soon as there `is_work`.
    pub fn save_while_idle(&mut self, program: &mut dyn Program, is_work: &dyn Fn() -> bool) {
        self.save(program, IDLE_SHARE, is_work);
    }

    /// Writes the states that a later process would miss.
    pub fn save_at_exit(&mut self, program: &mut dyn Program) {
        self.save(program, FINAL_SHARE, &|| false);
    }

    fn save(&mut self, program: &mut dyn Program, share: usize, is_work: &dyn Fn() -> bool) {
        let Some(mut folder) = self.folder.take() else { return };
        folder.refresh();
        let wanted =
            self.entries.iter().filter(|entry| !folder.is_forgotten(entry.owner, entry.made));
        let mut chosen: Vec<&Entry> = wanted.filter(|entry| self.is_lasting(entry)).collect();
        chosen.sort_by_key(|entry| Reverse((entry.used, entry.tokens.len())));
        let mut room = folder.limit();
        chosen.retain(|entry| room.checked_sub(entry.bytes).map(|left| room = left).is_some());
        for Entry { tokens, state, bytes, owner, made, .. } in chosen.into_iter().rev() {
            let reach = self.reach;
            let saved =
                folder.sequences().map(|held| reach.usable(held, tokens)).max().unwrap_or(0);
            if tokens.len() < saved + least_gain(tokens, share) {
                continue;
            }
            match folder.write(program, *state, tokens, *owner, *bytes, is_work) {
                // Saving takes seconds, and whoever forgot it meanwhile found no file to delete.
                _ if folder.is_forgotten(*owner, *made) => folder.remove_if(|held| held == tokens),
                Ok(()) => folder.remove_if(|held| {
                    held != tokens
                        && reach.usable(tokens, held) + least_gain(held, IDLE_SHARE) > held.len()
                }),
                Err(fault) => {
                    self.fault = (!is_work()).then_some(fault);
                    break;
                }
            }
        }
        self.folder = Some(folder);
    }

    /// Whether a state is worth a file. A turn that its conversation has left behind is not, unless
    /// it is the opening; nor is one that the device computes sooner than a disk gives it back.
    fn is_lasting(&self, entry: &Entry) -> bool {
        let length = entry.tokens.len();
        let has_moved_on = self.entries.iter().any(|other| {
            other.used > entry.used
                && other.tokens.len() > length
                && shared(&other.tokens, &entry.tokens) + least_gain(&entry.tokens, IDLE_SHARE)
                    > length
        });
        let is_opening = !self.reach.rewinds_freely && self.supplied_by_others(entry) == 0;
        let is_slow_to_compute = self.seconds_per_token.is_none_or(|seconds| {
            seconds * length as f64 > entry.bytes as f64 / DISK_BYTES_PER_SECOND
        });
        (is_opening || !has_moved_on) && is_slow_to_compute
    }
}

fn least_gain(tokens: &[u32], share: usize) -> usize {
    LEAST_GAIN.max(tokens.len() / share)
}
