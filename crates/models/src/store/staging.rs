//! Where a snapshot is put together, out of sight, before one rename publishes it.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::panic;
use std::path::{Path, PathBuf};
use std::thread::{self, ScopedJoinHandle};

use super::manifest::{Manifest, Storage, now_ms};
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
    is_new: bool,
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
        let is_new = !folder.exists();
        if is_new {
            remove_folder(&attempts)?;
        }
        create_private_folder(&folder.join(FILES))?;
        Ok(Some(Self { store: store.clone(), folder, is_new, _lock: lock }))
    }

    /// The folder that the model's files go in.
    pub fn files(&self) -> PathBuf {
        self.folder.join(FILES)
    }

    /// Refuses to write `bytes` more than the disk has room for.
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        let free = self.store.free_bytes()?;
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

    /// Checks that the staged files make a model that runs, while they are flushed to the disk.
    pub fn certify(&self, files: &[FileRecord]) -> Result<()> {
        let folder = self.files();
        let flush = || {
            for file in files {
                let path = folder.join(&file.name);
                fs::set_permissions(&path, Permissions::from_mode(0o444)).at(&path)?;
                sync(&path)?;
            }
            sync(&folder)
        };
        let entry = entry_point(&folder, files.iter().map(|file| file.name.as_str()));
        let runnable = Runnable::open(&entry)?;
        thread::scope(|scope| {
            let flushing = scope.spawn(flush);
            let reading = scope.spawn(|| runnable.load_codec().map(drop));
            let tested = self.test(&runnable);
            joined(reading).and(tested).and(joined(flushing))
        })
    }

    pub fn test(&self, runnable: &Runnable) -> Result<()> {
        let test = self.store.load_test.as_ref();
        test.map_or(Ok(()), |test| test.run(runnable).map_err(Error::LoadTest))
    }

    /// Makes the certified files visible as `id`.
    pub fn publish(&self, id: SnapshotId, files: Vec<FileRecord>) -> Result<Snapshot> {
        self.publish_as(id, files, Storage::Owned)
    }

    /// Makes files that stay in the user's folder `target` visible as `id`.
    pub fn publish_link(
        &self,
        id: SnapshotId,
        files: Vec<FileRecord>,
        target: &Path,
        entry: Option<String>,
    ) -> Result<Snapshot> {
        remove_folder(&self.files())?;
        symlink(target, self.files()).at(&self.folder)?;
        self.publish_as(id, files, Storage::Linked { target: target.into(), entry })
    }

    fn publish_as(
        &self,
        id: SnapshotId,
        files: Vec<FileRecord>,
        storage: Storage,
    ) -> Result<Snapshot> {
        if let Some(installed) = self.reinstall(&id)? {
            return Ok(installed);
        }
        File::create(self.folder.join(LEASE)).at(&self.folder)?;
        let folder = self.store.snapshot_folder(&id);
        let manifest = Manifest::new(id, files, storage);
        manifest.write(&self.folder)?;
        sync(&self.folder)?;

        let revisions = self.store.model_folder(manifest.id.model());
        create_private_folder(&revisions)?;
        fs::rename(&self.folder, &folder).at(&folder)?;
        // The folders up to the store's own may be new too, and a move deletes its source next.
        revisions
            .ancestors()
            .take_while(|parent| parent.starts_with(&self.store.root))
            .try_for_each(sync)?;
        self.clear()?;
        Ok(Snapshot { folder, manifest })
    }

    /// Passes `outcome` on, first deleting the files if it shows that resuming would be pointless.
    pub fn clear_if_unusable<T>(&self, outcome: Result<T>) -> Result<T> {
        if outcome.as_ref().is_err_and(|error| {
            !matches!(error, Error::Hub(_) | Error::Io { .. } | Error::LoadTest(_))
        }) {
            self.clear()?;
        }
        outcome
    }

    /// Deletes what was staged, unless an earlier try began it.
    pub fn clear_if_new(&self) -> Result<()> {
        if self.is_new { self.clear() } else { Ok(()) }
    }

    /// Deletes all that was staged for the model.
    pub fn clear(&self) -> Result<()> {
        self.folder.parent().map_or(Ok(()), remove_folder)
    }
}

fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
}

fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).at(path)
}
