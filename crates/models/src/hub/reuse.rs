//! Copies of a remote file that this machine already has.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::api::{RemoteFile, Revision};
use super::partial::{Partial, beside};
use crate::digest::Hasher;
use crate::error::AtPath;
use crate::file_names::file_name;
use crate::store::remove_file;
use crate::{Result, Snapshot, Store, hf_cache};

/// Where to look before asking the network.
#[derive(Default)]
pub(super) struct Sources {
    snapshots: Vec<Snapshot>,
    /// The repository's folder in the Hugging Face cache.
    cached: Option<PathBuf>,
}

/// A file that may have the wanted contents.
pub(super) struct Twin {
    path: PathBuf,
    /// The store's own files never change, so snapshots can share them.
    pub is_shared: bool,
}

impl Sources {
    pub fn new(store: &Store, cache: Option<&Path>, repo: &str) -> Result<Self> {
        let mut snapshots = store.list()?.snapshots;
        snapshots.retain(|snapshot| snapshot.link_target().is_none());
        Ok(Self { snapshots, cached: cache.and_then(|cache| hf_cache::repository(cache, repo)) })
    }

    pub fn twins(&self, revision: &Revision, remote: &RemoteFile) -> Vec<Twin> {
        let mut twins = Vec::new();
        for snapshot in &self.snapshots {
            // Manifests lack the hash that the Hub gives for small files.
            let is_same_model = snapshot.id().model() == revision.id.model();
            let alike = snapshot.files().iter().filter(|file| match remote.sha256() {
                Some(sha256) => file.sha256 == sha256,
                None => is_same_model && file.name == file_name(&remote.path),
            });
            twins.extend(alike.map(|file| Twin { path: snapshot.file(file), is_shared: true }));
        }
        if let Some(cached) = &self.cached {
            let places =
                hf_cache::places(cached, revision.id.revision(), &remote.path, remote.hash());
            twins.extend(places.map(|path| Twin { path, is_shared: false }));
        }
        twins.retain(|twin| {
            twin.path.metadata().is_ok_and(|found| found.is_file() && found.len() == remote.size)
        });
        twins
    }
}

/// Puts the first twin that has the Hub's hash at `path`.
pub(super) fn adopt(twins: &[Twin], remote: &RemoteFile, path: &Path) -> Result<Option<Hasher>> {
    let trial = beside(path, "twin");
    for twin in twins {
        remove_file(&trial)?;
        if !twin.is_shared || fs::hard_link(&twin.path, &trial).is_err() {
            let Ok(mut source) = File::open(&twin.path) else { continue };
            File::create(&trial).and_then(|mut copy| io::copy(&mut source, &mut copy)).at(path)?;
        }
        let hashed = remote.hasher().update_from_file(&trial).at(path)?;
        if remote.matches(&hashed) {
            Partial::discard(path)?;
            fs::rename(&trial, path).at(path)?;
            return Ok(Some(hashed));
        }
    }
    remove_file(&trial).map(|()| None)
}
