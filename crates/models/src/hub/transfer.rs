//! Fetching one file, from wherever the last try stopped.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use reqwest::StatusCode;

use super::api::{RemoteFile, Revision};
use super::http::{Http, transport};
use super::{HubError, Progress, off_thread};
use crate::digest::Hasher;
use crate::error::AtPath;
use crate::file_names::file_name;
use crate::{Error, FileRecord, Result};

/// A file on its way. What is on disk is always the start of the remote file, and is all the state there is.
pub(super) struct Transfer<'a, R> {
    http: &'a Http,
    revision: &'a Revision,
    remote: &'a RemoteFile,
    report: &'a R,
    path: PathBuf,
    hashed: Hasher,
}

impl<'a, R: Fn(Progress)> Transfer<'a, R> {
    /// Takes up what `folder` already holds of the file.
    pub async fn resume(
        http: &'a Http,
        revision: &'a Revision,
        remote: &'a RemoteFile,
        folder: &Path,
        report: &'a R,
    ) -> Result<Self> {
        let path = folder.join(file_name(&remote.path));
        let (hasher, partial) = (remote.hasher(), path.clone());
        let hashed = match off_thread(move || hasher.update_from_file(&partial)).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => remote.hasher(),
            hashed => hashed.at(&path)?,
        };
        Ok(Self { http, revision, remote, report, path, hashed })
    }

    /// Fetches the rest, and checks the whole against the Hub's hash.
    pub async fn finish(mut self) -> Result<FileRecord> {
        let name = file_name(&self.remote.path);
        (self.report)(Progress::Started {
            file: name.into(),
            resumed_bytes: self.hashed.len(),
            total_bytes: self.remote.size,
        });
        // A crash can leave a wrong start on disk, so a mismatch gets a second try from nothing.
        for _ in 0..2 {
            self.fetch_to(self.remote.size).await?;
            if self.remote.matches(&self.hashed) {
                (self.report)(Progress::Verified { file: name.into() });
                return Ok(FileRecord::new(name, &self.hashed));
            }
            self.restart()?;
        }
        Err(HubError::Corrupt(name.into()).into())
    }

    /// Fetches until at least `len` bytes are on disk, and gives up only if tries stop gaining any.
    pub async fn fetch_to(&mut self, len: u64) -> Result<()> {
        let (mut failures, mut furthest) = (0, self.hashed.len());
        loop {
            match self.try_fetch_to(len.min(self.remote.size)).await {
                Err(Error::Hub(error)) => {
                    if self.hashed.len() > furthest {
                        (failures, furthest) = (0, self.hashed.len());
                    }
                    self.http.back_off(error, &mut failures, self.report).await?;
                }
                outcome => return outcome,
            }
        }
    }

    async fn try_fetch_to(&mut self, len: u64) -> Result<()> {
        if self.hashed.len() >= len && self.path.exists() {
            return Ok(());
        }
        let url = self.revision.file_url(self.http, self.remote);
        let mut response =
            self.http.get(&self.revision.repo, url.clone(), self.hashed.len()).await?;
        if self.hashed.len() > 0 && response.status() != StatusCode::PARTIAL_CONTENT {
            self.restart()?;
        }
        let mut file = File::options().append(true).create(true).open(&self.path).at(&self.path)?;
        while self.hashed.len() < len {
            let Some(chunk) = response.chunk().await.map_err(|error| transport(&url, error))?
            else {
                return Err(HubError::Corrupt(file_name(&self.remote.path).into()).into());
            };
            file.write_all(&chunk).at(&self.path)?;
            self.hashed.update(&chunk);
            (self.report)(Progress::Advanced {
                file: file_name(&self.remote.path).into(),
                bytes: self.hashed.len(),
            });
        }
        Ok(())
    }

    fn restart(&mut self) -> Result<()> {
        self.hashed = self.remote.hasher();
        fs::remove_file(&self.path).at(&self.path)
    }
}
