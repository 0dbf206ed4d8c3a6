//! Snapshots whose files belong to the user, and so may change or vanish at any time.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use emelex_checkpoint::Checkpoint;

use super::{FILES, Snapshot};
use crate::Result;
use crate::error::AtPath;

/// A file's identity and the time of its last change, which no program can set.
type Stamp = (u64, u64, i64, i64);

/// What this process has hashed. A server resolves its model for each request.
static HASHED: Mutex<BTreeSet<(String, Vec<Stamp>)>> = Mutex::new(BTreeSet::new());

impl Snapshot {
    /// Checks the link, which files make up the model, and their hashes. An owned snapshot passes.
    pub(super) fn revalidate(&self) -> Result<()> {
        let Some(target) = self.link_target() else { return Ok(()) };
        if !fs::read_link(self.folder.join(FILES)).is_ok_and(|link| link == target) {
            return Err(self.damaged(Path::new(FILES), "no longer links to its target"));
        }
        self.check_sizes()?;
        let checkpoint = Checkpoint::open(&self.path())
            .map_err(|error| self.damaged(target, &format!("no longer opens: {error}")))?;
        let found: BTreeSet<_> = checkpoint.files().iter().cloned().collect();
        let recorded: BTreeSet<_> = self.files().iter().map(|file| self.file(file)).collect();
        if let Some(odd) = found.symmetric_difference(&recorded).next() {
            return Err(self.damaged(odd, "has joined or left the model since it was linked"));
        }

        let stamps = recorded.iter().map(|path| {
            let found = path.metadata().at(path)?;
            Ok((found.dev(), found.ino(), found.ctime(), found.ctime_nsec()))
        });
        let state = (self.id().revision().to_owned(), stamps.collect::<Result<_>>()?);
        let hashed = || HASHED.lock().unwrap_or_else(PoisonError::into_inner);
        if !hashed().contains(&state) {
            self.check_hashes()?;
            hashed().insert(state);
        }
        Ok(())
    }
}
