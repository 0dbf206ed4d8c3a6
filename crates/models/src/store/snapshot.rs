//! An installed model.

use std::fs;
use std::path::{Path, PathBuf};

use super::manifest::{Manifest, Storage};
use super::{FILES, FileRecord, LEASE, Lock};
use crate::error::AtPath;
use crate::file_names::entry_point;
use crate::{Error, Result, SnapshotId};

/// One immutable install of a model.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub(super) folder: PathBuf,
    pub(super) manifest: Manifest,
}

impl Snapshot {
    pub(super) fn read(folder: PathBuf, id: &SnapshotId) -> Result<Self> {
        Ok(Self { manifest: Manifest::read(&folder, id)?, folder })
    }

    /// The exact name of this install.
    pub fn id(&self) -> &SnapshotId {
        &self.manifest.id
    }

    /// The checkpoint: a folder, or the first GGUF file.
    pub fn path(&self) -> PathBuf {
        match &self.manifest.storage {
            Storage::Linked { target, entry: Some(entry) } => target.join(entry),
            _ => entry_point(&self.contents(), self.files().iter().map(|file| file.name.as_str())),
        }
    }

    /// The user's folder that holds the files, unless the store owns them.
    pub fn link_target(&self) -> Option<&Path> {
        match &self.manifest.storage {
            Storage::Linked { target, .. } => Some(target),
            _ => None,
        }
    }

    /// The files, as they were when installed.
    pub fn files(&self) -> &[FileRecord] {
        &self.manifest.files
    }

    /// The size of all files.
    pub fn bytes(&self) -> u64 {
        self.files().iter().map(|file| file.bytes).sum()
    }

    /// When it was last installed, in milliseconds since 1970.
    pub fn installed_at_ms(&self) -> u64 {
        self.manifest.installed_at_ms
    }

    /// Checks that every file has its size, and keeps the snapshot from removal while the lock lives.
    ///
    /// The files of a linked snapshot are hashed too.
    pub fn lease(&self) -> Result<Lock> {
        self.check_sizes()?;
        self.revalidate()?;
        Lock::try_shared(&self.folder.join(LEASE))?
            .ok_or_else(|| Error::NotInstalled(self.id().into()))
    }

    /// Hashes every file and compares it with the manifest.
    pub fn verify(&self) -> Result<()> {
        let _lease = self.lease()?;
        if self.link_target().is_some() {
            return Ok(());
        }
        let folder = self.contents();
        for entry in fs::read_dir(&folder).at(&folder)? {
            let name = entry.at(&folder)?.file_name();
            // File managers drop hidden files into every folder that they show, and no loader reads those.
            if !name.as_encoded_bytes().starts_with(b".")
                && !self.files().iter().any(|file| name == *file.name)
            {
                return Err(self.damaged(Path::new(&name), "does not belong to it"));
            }
        }
        self.check_hashes()
    }

    pub(crate) fn file(&self, file: &FileRecord) -> PathBuf {
        self.contents().join(&file.name)
    }

    fn contents(&self) -> PathBuf {
        self.link_target().map_or_else(|| self.folder.join(FILES), Into::into)
    }

    pub(super) fn check_hashes(&self) -> Result<()> {
        let names: Vec<_> = self.files().iter().map(|file| file.name.clone()).collect();
        let found = FileRecord::of_files(&self.contents(), &names)?;
        match found.iter().find(|file| !self.files().contains(file)) {
            Some(file) => {
                Err(self.damaged(Path::new(&file.name), "has changed since it was installed"))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn check_sizes(&self) -> Result<()> {
        for file in self.files() {
            let name = Path::new(&file.name);
            match fs::metadata(self.file(file)) {
                Ok(found) if found.len() == file.bytes => {}
                Ok(found) => {
                    return Err(self.damaged(
                        name,
                        &format!("has {} bytes instead of {}", found.len(), file.bytes),
                    ));
                }
                Err(error) => return Err(self.damaged(name, &format!("cannot be read: {error}"))),
            }
        }
        Ok(())
    }

    pub(super) fn damaged(&self, name: &Path, problem: &str) -> Error {
        Error::Damaged { id: self.id().clone(), problem: format!("{} {problem}", name.display()) }
    }
}
