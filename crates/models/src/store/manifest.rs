//! The record that says what a snapshot holds.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{panic, thread};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tempfile::NamedTempFile;

use crate::digest::Hasher;
use crate::error::AtPath;
use crate::file_names::is_plain_name;
use crate::{Error, Result, SnapshotId};

const FILE_NAME: &str = "manifest.json";
const VERSION: u64 = 1;
const HASHING_THREADS: usize = 8;

/// One file of a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileRecord {
    /// Its name in the snapshot's folder.
    pub name: String,
    /// Its size.
    pub bytes: u64,
    /// The SHA-256 of its contents, in hexadecimal.
    pub sha256: String,
}

/// Who owns a snapshot's files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(super) enum Storage {
    Owned,
    /// The user, who keeps them in the folder `target`. A GGUF model starts with the file `entry`.
    Linked {
        target: PathBuf,
        entry: Option<String>,
    },
    /// A kind that a later release added.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    version: u64,
    pub id: SnapshotId,
    pub installed_at_ms: u64,
    pub storage: Storage,
    pub files: Vec<FileRecord>,
    /// Optional fields of later releases, which a rewrite must keep.
    #[serde(flatten)]
    later: Map<String, Value>,
}

impl FileRecord {
    pub(crate) fn new(name: &str, hashed: &Hasher) -> Self {
        Self { name: name.into(), bytes: hashed.len(), sha256: hashed.sha256() }
    }

    pub(crate) fn of_file(folder: &Path, name: &str) -> Result<Self> {
        let path = folder.join(name);
        Ok(Self::new(name, &Hasher::new().update_from_file(&path).at(&path)?))
    }

    /// Hashes several files at once.
    pub(super) fn of_files(folder: &Path, names: &[String]) -> Result<Vec<Self>> {
        let hash = |name: &String| Self::of_file(folder, name);
        let mut records = Vec::new();
        for batch in names.chunks(HASHING_THREADS) {
            thread::scope(|scope| {
                let threads: Vec<_> =
                    batch.iter().map(|name| scope.spawn(move || hash(name))).collect();
                let joined = threads.into_iter().map(|thread| thread.join());
                records
                    .extend(joined.map(|one| one.unwrap_or_else(|why| panic::resume_unwind(why))));
            });
        }
        records.into_iter().collect()
    }
}

impl Manifest {
    pub fn new(id: SnapshotId, files: Vec<FileRecord>, storage: Storage) -> Self {
        Self { version: VERSION, id, installed_at_ms: now_ms(), storage, files, later: Map::new() }
    }

    /// Reads the manifest in `folder`, which is where the store keeps `id`.
    pub fn read(folder: &Path, id: &SnapshotId) -> Result<Self> {
        let damaged = |problem: String| Error::Damaged {
            id: id.clone(),
            problem: format!("{FILE_NAME}: {problem}"),
        };
        let bytes = fs::read(folder.join(FILE_NAME)).map_err(|error| damaged(error.to_string()))?;
        let value: Value =
            serde_json::from_slice(&bytes).map_err(|error| damaged(error.to_string()))?;
        if value["version"].as_u64().is_some_and(|version| version > VERSION) {
            return Err(Error::NewerSnapshot(id.clone()));
        }
        let manifest: Self =
            serde_json::from_value(value).map_err(|error| damaged(error.to_string()))?;
        if manifest.storage == Storage::Unknown {
            return Err(Error::NewerSnapshot(id.clone()));
        }
        if manifest.id != *id
            || manifest.files.is_empty()
            || !manifest.files.iter().all(|file| is_plain_name(&file.name))
        {
            return Err(damaged("it does not describe this snapshot".into()));
        }
        Ok(manifest)
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let write = || -> std::io::Result<()> {
            let mut file = NamedTempFile::new_in(folder)?;
            file.write_all(&serde_json::to_vec_pretty(self)?)?;
            file.as_file().sync_all()?;
            file.persist(folder.join(FILE_NAME))?;
            Ok(())
        };
        write().at(folder)
    }
}

pub(super) fn now_ms() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_millis() as u64)
}
