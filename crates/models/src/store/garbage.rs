//! Finding and deleting what the store no longer needs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::Serialize;

use super::{LEASE, Lock, STAGING, Store, TRASH, file_names, remove_folder};
use crate::{Error, ModelRef, Result, SnapshotId};

/// Something that the store can do without.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Garbage {
    /// The model that it belongs to.
    pub model: ModelRef,
    /// The snapshot that a newer one replaced, or none for an unfinished install or removal.
    pub id: Option<SnapshotId>,
    /// The disk that it alone takes.
    pub bytes: u64,
}

impl Store {
    /// Deletes, unless `is_dry_run`, what is unfinished and the Hub snapshots that are not their
    /// model's newest. It spares what is in use or `kept`, and local snapshots, which may be the only copy.
    pub fn collect_garbage(&self, kept: &[SnapshotId], is_dry_run: bool) -> Result<Vec<Garbage>> {
        let mut garbage = Vec::new();
        for area in [STAGING, TRASH] {
            garbage.extend(self.clear_unfinished(area, |_| true, is_dry_run)?);
        }
        for pair in self.list()?.snapshots.windows(2) {
            let (id, folder) = (pair[1].id(), &pair[1].folder);
            let model = id.model().clone();
            if *pair[0].id().model() != model || model.repo().is_none() || kept.contains(id) {
                continue;
            }
            let bytes = unshared_bytes(folder);
            let is_garbage = if is_dry_run {
                Lock::try_exclusive(&folder.join(LEASE))?.is_some()
            } else {
                match self.remove(id) {
                    Err(Error::InUse(_) | Error::Busy(_)) => false,
                    outcome => outcome.map(|()| true)?,
                }
            };
            garbage.extend(is_garbage.then(|| Garbage { model, id: Some(id.clone()), bytes }));
        }
        Ok(garbage)
    }

    /// Clears the folders in `area` of the chosen models that no process is working on.
    pub(super) fn clear_unfinished(
        &self,
        area: &str,
        is_chosen: impl Fn(&ModelRef) -> bool,
        is_dry_run: bool,
    ) -> Result<Vec<Garbage>> {
        let (area, mut garbage) = (self.root.join(area), Vec::new());
        for key in file_names(&area)? {
            if let Some(model) = ModelRef::from_key(&key).filter(&is_chosen)
                && let Some(_lock) = self.try_lock(&model)?
            {
                let folder = area.join(key);
                garbage.push(Garbage { model, id: None, bytes: unshared_bytes(&folder) });
                if !is_dry_run {
                    remove_folder(&folder)?;
                }
            }
        }
        Ok(garbage)
    }
}

fn unshared_bytes(folder: &Path) -> u64 {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let bytes = entries.map(|entry| match entry.metadata() {
        Ok(found) if found.is_dir() => unshared_bytes(&entry.path()),
        Ok(found) if found.nlink() == 1 => super::bytes_on_disk(&found),
        _ => 0,
    });
    bytes.sum()
}
