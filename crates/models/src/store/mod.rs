//! The folder of installed models. `docs/store.md` describes its format.

mod import;
mod lock;
mod manifest;
mod snapshot;
mod staging;

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

pub use lock::Lock;
pub use manifest::FileRecord;
pub use snapshot::Snapshot;
pub(crate) use staging::Staging;

use crate::error::AtPath;
use crate::{Error, ModelRef, Result, Selector, SnapshotId};

const SNAPSHOTS: &str = "snapshots";
const STAGING: &str = "staging";
const FILES: &str = "files";
const LEASE: &str = "lease";

/// The installed models. Several processes may use one store at once.
#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
}

/// What a store holds.
#[derive(Debug, Default)]
pub struct Listing {
    /// The usable snapshots by model, the newest of each first.
    pub snapshots: Vec<Snapshot>,
    /// Why each of the others cannot be used.
    pub problems: Vec<Error>,
}

impl Store {
    /// Uses the store at `root`, which the first install creates.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Finds a snapshot, reading only its model's manifests.
    pub fn resolve(&self, selector: &Selector) -> Result<Snapshot> {
        let found = match selector {
            Selector::Exact(id) => self.get(id)?,
            // A manifest that cannot be read may be the newest, so it is an error and not a miss.
            Selector::Newest(model) => {
                let snapshots = self
                    .revisions(model)?
                    .iter()
                    .filter_map(|id| self.get(id).transpose())
                    .collect::<Result<Vec<_>>>()?;
                snapshots.into_iter().max_by_key(Snapshot::installed_at_ms)
            }
        };
        found.ok_or_else(|| Error::NotInstalled(selector.clone()))
    }

    /// Lists every snapshot, checking the sizes of its files but not their hashes.
    pub fn list(&self) -> Result<Listing> {
        let mut listing = Listing::default();
        for model in
            file_names(&self.root.join(SNAPSHOTS))?.iter().filter_map(|key| ModelRef::from_key(key))
        {
            for id in self.revisions(&model)? {
                match self.get_whole(&id) {
                    Ok(snapshot) => listing.snapshots.extend(snapshot),
                    Err(problem) => listing.problems.push(problem),
                }
            }
        }
        listing.snapshots.sort_by_key(|snapshot| {
            (snapshot.id().model().key(), u64::MAX - snapshot.installed_at_ms())
        });
        Ok(listing)
    }

    /// Deletes a snapshot, even a damaged one, unless it is in use or a later release made it.
    pub fn remove(&self, id: &SnapshotId) -> Result<()> {
        match self.get(id) {
            Ok(Some(_)) | Err(Error::Damaged { .. }) => {}
            Ok(None) => return Err(Error::NotInstalled(id.into())),
            Err(error) => return Err(error),
        }
        let folder = self.snapshot_folder(id);
        let _installs =
            self.try_lock(id.model())?.ok_or_else(|| Error::Busy(id.model().clone()))?;
        let lease =
            Lock::try_exclusive(&folder.join(LEASE))?.ok_or_else(|| Error::InUse(id.clone()))?;

        // After the rename, a crash leaves no half of a snapshot in sight.
        let trash = self.root.join("trash").join(id.model().key());
        remove_folder(&trash)?;
        create_private_folder(&trash)?;
        fs::rename(&folder, trash.join(id.revision())).at(&folder)?;
        // NFS cannot delete a folder while a file in it is open.
        drop(lease);
        if self.revisions(id.model())?.is_empty() {
            remove_folder(&self.model_folder(id.model()))?;
        }
        remove_folder(&trash)
    }

    fn get(&self, id: &SnapshotId) -> Result<Option<Snapshot>> {
        let folder = self.snapshot_folder(id);
        folder.try_exists().at(&folder)?.then(|| Snapshot::read(folder, id)).transpose()
    }

    fn get_whole(&self, id: &SnapshotId) -> Result<Option<Snapshot>> {
        self.get(id)?.map(|snapshot| snapshot.check_sizes().map(|()| snapshot)).transpose()
    }

    fn revisions(&self, model: &ModelRef) -> Result<Vec<SnapshotId>> {
        let names = file_names(&self.model_folder(model))?;
        Ok(names
            .iter()
            .filter_map(|revision| SnapshotId::new(model.clone(), revision).ok())
            .collect())
    }

    fn try_lock(&self, model: &ModelRef) -> Result<Option<Lock>> {
        let locks = self.root.join("locks");
        create_private_folder(&locks)?;
        Lock::try_exclusive(&locks.join(model.key()))
    }

    fn model_folder(&self, model: &ModelRef) -> PathBuf {
        self.root.join(SNAPSHOTS).join(model.key())
    }

    fn snapshot_folder(&self, id: &SnapshotId) -> PathBuf {
        self.model_folder(id.model()).join(id.revision())
    }
}

/// Creates a folder and its missing parents, for their owner alone.
pub fn create_private_folder(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).at(path)
}

fn remove_folder(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.at(path),
    }
}

/// The sorted names in a folder, which need not exist.
fn file_names(folder: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.at(folder)?,
    };
    let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>().at(folder)?;
    names.sort();
    Ok(names)
}
