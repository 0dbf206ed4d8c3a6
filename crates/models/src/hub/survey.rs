//! Finds out what a repository's model is, and which files it takes, before its weights are fetched.

use std::fs;

use emelex_checkpoint::{INDEX_FILE, runtime_files};
use futures_util::future::try_join_all;

use super::api::RemoteFile;
use super::transfer::{Route, Transfer};
use super::{Progress, off_thread, quant};
use crate::error::AtPath;
use crate::file_names::{file_name, is_plain_name};
use crate::{Description, Error, Result};

const TOKENIZER: &str = "tokenizer.json";
const FIRST_HEADER_GUESS: u64 = 1 << 20;
/// Real configs and GGUF headers stay under a tenth of this.
const MAX_DESCRIPTION_BYTES: u64 = 256 << 20;

pub(super) struct Survey {
    pub files: Vec<RemoteFile>,
    pub description: Description,
}

struct Surveyor<'a, R> {
    route: Route<'a>,
    report: R,
}

impl Survey {
    /// Leaves what it fetches in the route's folder, where a download takes it up.
    pub async fn take(route: Route<'_>, report: &impl Fn(Progress)) -> Result<Self> {
        let report = |progress| {
            if matches!(progress, Progress::Retrying { .. }) {
                report(progress);
            }
        };
        let (surveyor, revision) = (Surveyor { route, report }, route.revision);
        if revision.is_gguf() {
            surveyor.gguf(&quant::pick(&revision.paths(), revision.id.model().quant())?).await
        } else {
            surveyor.safetensors().await
        }
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().fold(0, |bytes, file| bytes.saturating_add(file.size))
    }
}

impl<R: Fn(Progress)> Surveyor<'_, R> {
    async fn safetensors(&self) -> Result<Survey> {
        let names: Vec<_> = self
            .route
            .revision
            .files
            .iter()
            .map(|file| file.path.clone())
            .filter(|path| is_plain_name(path))
            .collect();
        let index_path = self.route.folder.join(INDEX_FILE);
        let mut index = None;
        if let Some(file) = self.listed(&[INDEX_FILE]).first() {
            self.fetch_small(file).await?;
            index = Some(fs::read(&index_path).at(&index_path)?);
        }
        let wanted = runtime_files(&names, index.as_deref())?;
        if index.is_some() && !wanted.iter().any(|name| name == INDEX_FILE) {
            fs::remove_file(&index_path).at(&index_path)?;
        }
        let files = self.listed(&wanted);
        let small = files
            .iter()
            .filter(|file| file.path != TOKENIZER && !file.path.ends_with(".safetensors"));
        try_join_all(small.map(|file| self.fetch_small(file)).collect::<Vec<_>>()).await?;
        let description = Description::of_config(self.route.folder)?;
        if !wanted.iter().any(|name| name == TOKENIZER) {
            return Err(emelex_prompt::Error::NoTokenizer.into());
        }
        Ok(Survey { files, description })
    }

    /// A GGUF header does not state its length, so this reads ever more of each part.
    async fn gguf(&self, parts: &[&str]) -> Result<Survey> {
        let files = self.listed(parts);
        let mut transfers = Vec::new();
        for file in &files {
            transfers.push(self.transfer(file)?);
        }
        let mut len = FIRST_HEADER_GUESS;
        while len <= MAX_DESCRIPTION_BYTES {
            let mut heads = Vec::new();
            for (transfer, file) in transfers.iter().zip(&files) {
                heads.push((file_name(&file.path).to_owned(), transfer.head(len).await?.into()));
            }
            if let Some(description) =
                off_thread(move || Description::of_gguf_heads(&heads)).await?
            {
                return Ok(Survey { files: files.clone(), description });
            }
            len *= 2;
        }
        Err(Error::UnsoundDescription(parts.join(", ")))
    }

    async fn fetch_small(&self, file: &RemoteFile) -> Result<()> {
        if file.size > MAX_DESCRIPTION_BYTES {
            return Err(Error::UnsoundDescription(file.path.clone()));
        }
        self.transfer(file)?.finish().await.map(drop)
    }

    fn transfer<'a>(&'a self, file: &'a RemoteFile) -> Result<Transfer<'a, R>> {
        Transfer::resume(self.route, file, &self.report)
    }

    fn listed(&self, paths: &[impl AsRef<str>]) -> Vec<RemoteFile> {
        paths
            .iter()
            .filter_map(|path| {
                self.route.revision.files.iter().find(|file| file.path == path.as_ref())
            })
            .cloned()
            .collect()
    }
}
