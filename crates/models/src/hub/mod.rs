//! The Hugging Face Hub, as a source of snapshots.

mod api;
mod error;
mod http;
mod partial;
mod quant;
mod reuse;
mod search;
mod survey;
mod transfer;

use std::path::PathBuf;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use self::api::Revision;
pub use self::error::HubError;
use self::http::Http;
pub use self::http::{DEFAULT_ENDPOINT, DEFAULT_RETRIES, HubCredentials, HubSettings, TokenSource};
use self::reuse::Sources;
pub use self::search::{HubSearch, SearchPage, Skipped};
use self::survey::Survey;
use self::transfer::{Route, Transfer};
use crate::error::AtPath;
use crate::file_names::file_name;
use crate::store::{Staging, bytes_on_disk};
use crate::{Description, Error, FileRecord, Result, Selector, Snapshot, SnapshotId, Store};

const CONCURRENT_FILES: usize = 4;
const LOCK_POLL: Duration = Duration::from_millis(100);

/// A client of the Hub. Its futures need a Tokio runtime with I/O and time; dropping one pauses it.
#[derive(Debug)]
pub struct Hub {
    http: Http,
    cache: Option<PathBuf>,
}

/// What a download is doing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's comment explains its fields")]
pub enum Progress {
    /// Another process is installing the same model.
    Waiting,
    /// The model was accepted, and this many files make it up.
    Planned { id: SnapshotId, files: usize, total_bytes: u64 },
    /// A file's transfer begins, after the bytes that this machine already had.
    Started { file: String, resumed_bytes: u64, total_bytes: u64 },
    /// This much of a file is on disk.
    Advanced { file: String, bytes: u64 },
    /// A request failed, and is repeated after a wait.
    Retrying { cause: String, wait_ms: u64 },
    /// A file is whole and has the hash that the Hub lists.
    Verified { file: String },
    /// All files are there, and the model is being checked and published.
    Finalizing,
}

/// A model on the Hub, as its metadata describes it.
#[derive(Debug)]
#[non_exhaustive]
pub struct RemoteModel {
    /// The snapshot that a download would install.
    pub id: SnapshotId,
    /// The size of the files that it takes to run.
    pub download_bytes: u64,
    /// What the model is.
    pub description: Description,
}

impl Hub {
    /// Sets up a client, without sending anything.
    pub fn new(settings: &HubSettings) -> Result<Self> {
        Ok(Self { http: Http::new(settings)?, cache: settings.cache.clone() })
    }

    /// Describes a model without fetching its weights.
    pub async fn inspect(
        &self,
        selector: &Selector,
        report: impl Fn(Progress),
    ) -> Result<RemoteModel> {
        let revision = Revision::fetch(&self.http, selector, &report).await?;
        self.describe(revision, &report).await
    }

    /// Installs a model, unless `admit` refuses it before its weights are fetched.
    pub async fn download<E: From<Error>>(
        &self,
        store: &Store,
        selector: &Selector,
        admit: impl FnOnce(&Description) -> Result<(), E>,
        report: impl Fn(Progress),
    ) -> Result<Snapshot, E> {
        let revision = Revision::fetch(&self.http, selector, &report).await?;
        let staging = wait_for_staging(store, &revision.id, &report).await?;
        if let Some(installed) = staging.reinstall(&revision.id)? {
            return Ok(installed);
        }
        let sources = Sources::new(store, self.cache.as_deref(), &revision.repo)?;
        let folder = staging.files();
        let route =
            Route { http: &self.http, revision: &revision, sources: &sources, folder: &folder };
        let survey = staging.clear_if_unusable(Survey::take(route, &report).await)?;
        if let Err(refusal) = admit(&survey.description) {
            staging.clear_if_new()?;
            return Err(refusal);
        }
        let files = fetch(route, &survey, &staging, &report).await?;
        report(Progress::Finalizing);
        let certify = move || {
            staging.clear_if_unusable(staging.certify(&files))?;
            Ok::<_, Error>((staging, files))
        };
        // A download that is dropped meanwhile is not published.
        let (staging, files) = off_thread(certify).await?;
        Ok(staging.publish(revision.id, files)?)
    }

    async fn describe(
        &self,
        revision: Revision,
        report: &impl Fn(Progress),
    ) -> Result<RemoteModel> {
        let scratch = tempfile::tempdir().at(&std::env::temp_dir())?;
        let (sources, folder) = (&Sources::default(), scratch.path());
        let route = Route { http: &self.http, revision: &revision, sources, folder };
        let survey = Survey::take(route, report).await?;
        Ok(RemoteModel {
            download_bytes: survey.bytes(),
            description: survey.description,
            id: revision.id,
        })
    }
}

async fn fetch(
    route: Route<'_>,
    survey: &Survey,
    staging: &Staging,
    report: &impl Fn(Progress),
) -> Result<Vec<FileRecord>> {
    let needing_no_room = survey.files.iter().map(|file| {
        if route.sources.twins(route.revision, file).iter().any(|twin| twin.is_shared) {
            return file.size;
        }
        route.folder.join(file_name(&file.path)).metadata().map_or(0, |found| bytes_on_disk(&found))
    });
    staging.reserve(survey.bytes().saturating_sub(needing_no_room.sum()))?;
    report(Progress::Planned {
        id: route.revision.id.clone(),
        files: survey.files.len(),
        total_bytes: survey.bytes(),
    });

    let transfer = |index: usize| async move {
        let record = Transfer::resume(route, &survey.files[index], report)?.finish().await?;
        Ok::<_, Error>((index, record))
    };
    let mut records: Vec<_> = stream::iter(0..survey.files.len())
        .map(transfer)
        .buffer_unordered(CONCURRENT_FILES)
        .try_collect()
        .await?;
    records.sort_by_key(|(index, _)| *index);
    Ok(records.into_iter().map(|(_, record)| record).collect())
}

async fn wait_for_staging(
    store: &Store,
    id: &SnapshotId,
    report: &impl Fn(Progress),
) -> Result<Staging> {
    let mut has_reported = false;
    loop {
        if let Some(staging) = Staging::try_open(store, id.model(), id.revision())? {
            return Ok(staging);
        }
        if !std::mem::replace(&mut has_reported, true) {
            report(Progress::Waiting);
        }
        tokio::time::sleep(LOCK_POLL).await;
    }
}

/// Keeps long work on the disk from stalling the other transfers.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
