//! The folder of installed models. `docs/store.md` describes its format.

mod garbage;
mod import;
mod linked;
mod lock;
mod manifest;
mod snapshot;
mod staging;

use std::fmt::Debug;
use std::fs::{self, DirBuilder, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use garbage::Garbage;
pub use import::Leftover;
pub use lock::Lock;
pub use manifest::FileRecord;
use serde::Serialize;
pub use snapshot::Snapshot;
pub(crate) use staging::Staging;

use crate::error::AtPath;
use crate::{Error, ModelRef, Result, Runnable, Selector, SnapshotId};

const SNAPSHOTS: &str = "snapshots";
const STAGING: &str = "staging";
const TRASH: &str = "trash";
const FILES: &str = "files";
const LEASE: &str = "lease";

/// The installed models. Several processes may use one store at once.
#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
    load_test: Option<Arc<dyn LoadTest>>,
}

/// The last check of a model before it is published.
pub trait LoadTest: Debug + Send + Sync {
    /// Runs the model, or says why it does not run.
    fn run(&self, runnable: &Runnable) -> Result<(), String>;
}

/// How much of a snapshot a store has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Presence {
    /// Nothing.
    Absent,
    /// A download that can be resumed.
    Paused,
    /// A download that a process is working on.
    Downloading,
    /// All of it.
    Installed,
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
        Self { root: root.into(), load_test: None }
    }

    /// Publishes only what passes `test`.
    #[must_use]
    pub fn with_load_test(self, test: impl LoadTest + 'static) -> Self {
        Self { load_test: Some(Arc::new(test)), ..self }
    }

    /// How much of `id` is here.
    pub fn presence(&self, id: &SnapshotId) -> Presence {
        if matches!(self.get_whole(id), Ok(Some(_))) {
            Presence::Installed
        } else if !self.root.join(STAGING).join(id.model().key()).join(id.revision()).exists() {
            Presence::Absent
        } else if matches!(self.try_lock(id.model()), Ok(None)) {
            Presence::Downloading
        } else {
            Presence::Paused
        }
    }

    /// The bytes that the store's disk has room for.
    pub fn free_bytes(&self) -> Result<u64> {
        let nearest = self.root.ancestors().find(|folder| folder.exists()).unwrap_or(&self.root);
        let disk = rustix::fs::statvfs(nearest).map_err(io::Error::from).at(nearest)?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// Finds a snapshot, reading only its model's manifests. A linked one is hashed too.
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
        let snapshot = found.ok_or_else(|| Error::NotInstalled(selector.clone()))?;
        snapshot.revalidate().map(|()| snapshot)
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
        let trash = self.root.join(TRASH).join(id.model().key());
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

/// The bytes of a file that are not holes.
pub(crate) fn bytes_on_disk(file: &Metadata) -> u64 {
    file.len().min(512 * file.blocks())
}

pub(crate) fn remove_file(path: &Path) -> Result<()> {
    unless_absent(fs::remove_file(path), path)
}

fn remove_folder(path: &Path) -> Result<()> {
    unless_absent(fs::remove_dir_all(path), path)
}

fn unless_absent(removal: io::Result<()>, path: &Path) -> Result<()> {
    match removal {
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
