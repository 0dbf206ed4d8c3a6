//! Where a snapshot is put together, out of sight, before one rename publishes it.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::manifest::{Manifest, now_ms};
use super::{
    FILES, FileRecord, LEASE, Lock, STAGING, Snapshot, Store, create_private_folder, remove_folder,
};
use crate::error::AtPath;
use crate::file_names::entry_point;
use crate::{Error, ModelRef, Result, Runnable, SnapshotId};

/// The right to install one model, which one process has at a time.
pub(crate) struct Staging {
    store: Store,
    folder: PathBuf,
    _lock: Lock,
}

impl Staging {
    /// Opens the folder for one attempt at `model`, unless another process is installing that model.
    ///
    /// What an earlier try at the same attempt left is kept, and what other attempts left is deleted.
    pub fn try_open(store: &Store, model: &ModelRef, attempt: &str) -> Result<Option<Self>> {
        let Some(lock) = store.try_lock(model)? else { return Ok(None) };
        let attempts = store.root.join(STAGING).join(model.key());
        let folder = attempts.join(attempt);
        if !folder.exists() {
            remove_folder(&attempts)?;
        }
        create_private_folder(&folder.join(FILES))?;
        Ok(Some(Self { store: store.clone(), folder, _lock: lock }))
    }

    /// The folder that the model's files go in.
    pub fn files(&self) -> PathBuf {
        self.folder.join(FILES)
    }

    /// Refuses to write `bytes` more than the disk has room for.
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        let disk =
            rustix::fs::statvfs(&self.folder).map_err(std::io::Error::from).at(&self.folder)?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        if bytes > free {
            return Err(Error::DiskFull { needed: bytes, free, store: self.store.root.clone() });
        }
        Ok(())
    }

    /// Makes `id` its model's newest install, if the store has it already.
    pub fn reinstall(&self, id: &SnapshotId) -> Result<Option<Snapshot>> {
        let Some(mut snapshot) = self.store.get_whole(id)? else { return Ok(None) };
        snapshot.manifest.installed_at_ms = now_ms();
        snapshot.manifest.write(&snapshot.folder)?;
        self.clear()?;
        Ok(Some(snapshot))
    }

    /// Checks that the files make a model that Emelex can run, and makes them visible as `id`.
    pub fn publish(&self, id: SnapshotId, files: Vec<FileRecord>) -> Result<Snapshot> {
        if let Some(installed) = self.reinstall(&id)? {
            return Ok(installed);
        }
        Runnable::open(&entry_point(&self.files(), files.iter().map(|file| file.name.as_str())))?
            .load_codec()?;
        for file in &files {
            let path = self.files().join(&file.name);
            fs::set_permissions(&path, Permissions::from_mode(0o444)).at(&path)?;
            sync(&path)?;
        }
        File::create(self.folder.join(LEASE)).at(&self.folder)?;
        let folder = self.store.snapshot_folder(&id);
        let manifest = Manifest::new(id, files);
        manifest.write(&self.folder)?;
        sync(&self.files())?;
        sync(&self.folder)?;

        let revisions = self.store.model_folder(manifest.id.model());
        create_private_folder(&revisions)?;
        fs::rename(&self.folder, &folder).at(&folder)?;
        sync(&revisions)?;
        self.clear()?;
        Ok(Snapshot { folder, manifest })
    }

    /// Passes `outcome` on, first deleting the files if it shows that resuming would be pointless.
    pub fn clear_if_unusable<T>(&self, outcome: Result<T>) -> Result<T> {
        if outcome.as_ref().is_err_and(|error| !matches!(error, Error::Hub(_) | Error::Io { .. })) {
            self.clear()?;
        }
        outcome
    }

    /// Deletes all that was staged for the model.
    pub fn clear(&self) -> Result<()> {
        self.folder.parent().map_or(Ok(()), remove_folder)
    }
}

fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).at(path)
}
