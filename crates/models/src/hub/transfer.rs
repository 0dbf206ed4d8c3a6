//! Fetching one file, over several connections, from wherever the last try stopped.

use std::future::ready;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::pin::pin;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use futures_util::future::{select, try_join};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::{Response, StatusCode, Url};
use tokio::sync::Notify;

use super::api::{RemoteFile, Revision};
use super::http::{Http, transport};
use super::partial::Partial;
use super::reuse::{Sources, adopt};
use super::{HubError, Progress, off_thread};
use crate::digest::Hasher;
use crate::error::AtPath;
use crate::file_names::file_name;
use crate::{Error, FileRecord, Result};

const CONNECTIONS: usize = 8;
/// The Hub itself takes no file of a tenth of this.
const MAX_FILE_BYTES: u64 = 1 << 43;
const HASH_BUFFER: usize = 256 << 10;
/// What is hashed in one go: enough to be worth a change of thread, and soon over after a pause.
const HASH_STEP: Range<u64> = 1 << 20..64 << 20;
const FLUSH_INTERVAL: Duration = Duration::from_millis(100);
const FLUSH_BYTES: u64 = 32 << 20;

/// Where the files of one commit come from, and the folder that they go to.
#[derive(Clone, Copy)]
pub(super) struct Route<'a> {
    pub http: &'a Http,
    pub revision: &'a Revision,
    pub sources: &'a Sources,
    pub folder: &'a Path,
}

/// A file on its way.
pub(super) struct Transfer<'a, R> {
    route: Route<'a>,
    remote: &'a RemoteFile,
    report: &'a R,
    partial: Partial,
    written: Notify,
    /// Where the Hub last sent us. Going there directly spares its rate limit, and a round trip.
    redirected: Mutex<Option<Url>>,
}

/// What to do if a server answers a range with the whole file.
#[derive(Clone, Copy, PartialEq)]
enum IfWhole {
    SkipAhead,
    GiveUp,
}

impl<'a, R: Fn(Progress)> Transfer<'a, R> {
    /// Takes up what the route's folder already holds of the file.
    pub fn resume(route: Route<'a>, remote: &'a RemoteFile, report: &'a R) -> Result<Self> {
        if remote.size > MAX_FILE_BYTES {
            return Err(HubError::Protocol("it lists a file of an impossible size".into()).into());
        }
        let partial = Partial::open(route.folder.join(file_name(&remote.path)), remote.size)?;
        let (written, redirected) = Default::default();
        Ok(Self { route, remote, report, partial, written, redirected })
    }

    /// Gets the rest, and checks the whole against the Hub's hash.
    pub async fn finish(mut self) -> Result<FileRecord> {
        let name = file_name(&self.remote.path);
        let started = |transfer: &Self, resumed_bytes| {
            let total_bytes = transfer.remote.size;
            (transfer.report)(Progress::Started { file: name.into(), resumed_bytes, total_bytes });
        };
        let hashed = match self.adopt_twin().await? {
            Some(hashed) => {
                started(&self, hashed.len());
                hashed
            }
            None => {
                started(&self, self.partial.held());
                // A power cut can leave wrong bytes on disk, so a mismatch gets a try from nothing.
                match self.fetch_checked().await? {
                    Some(hashed) => hashed,
                    None => self.fetch_checked().await?.ok_or(HubError::Corrupt(name.into()))?,
                }
            }
        };
        self.partial.close()?;
        (self.report)(Progress::Verified { file: name.into() });
        Ok(FileRecord::new(name, &hashed))
    }

    /// The first `len` bytes, or all if there are fewer.
    pub async fn head(&self, len: u64) -> Result<Vec<u8>> {
        let len = len.min(self.remote.size);
        self.fetch_span(0..len, IfWhole::SkipAhead).await?;
        let mut head = vec![0; len as usize];
        self.partial.file.read_exact_at(&mut head, 0).at(&self.partial.path)?;
        Ok(head)
    }

    async fn adopt_twin(&self) -> Result<Option<Hasher>> {
        let mut twins = self.route.sources.twins(self.route.revision, self.remote);
        twins.retain(|_| self.partial.held() < self.remote.size);
        let (remote, path) = (self.remote.clone(), self.partial.path.clone());
        off_thread(move || adopt(&twins, &remote, &path)).await
    }

    /// Fetches what is missing. If the whole has the wrong hash, it is thrown away.
    async fn fetch_checked(&mut self) -> Result<Option<Hasher>> {
        let hashed = {
            let work = pin!(async { Ok(try_join(self.fetch_missing(), self.hash()).await?.1) });
            select(work, pin!(self.flush())).await.factor_first().0?
        };
        if self.remote.matches(&hashed) {
            return Ok(Some(hashed));
        }
        Partial::discard(&self.partial.path)?;
        *self = Self::resume(self.route, self.remote, self.report)?;
        Ok(None)
    }

    async fn fetch_missing(&self) -> Result<()> {
        if self.partial.pieces() > 1 {
            let pieces = stream::iter(0..self.partial.pieces())
                .map(|index| self.fetch_span(self.partial.piece(index), IfWhole::GiveUp));
            pieces.buffer_unordered(CONNECTIONS).try_all(ready).await?;
        }
        self.fetch_span(0..self.remote.size, IfWhole::SkipAhead).await.map(drop)
    }

    /// Follows the unbroken start of the file as it grows, while that is still in the page cache.
    async fn hash(&self) -> Result<Hasher> {
        let mut hashed = self.remote.hasher();
        while hashed.len() < self.remote.size {
            let end = self.partial.first_gap(hashed.len()).min(hashed.len() + HASH_STEP.end);
            if end < self.remote.size.min(hashed.len() + HASH_STEP.start) {
                self.written.notified().await;
                continue;
            }
            let file = self.partial.file.clone();
            let advance = move || -> io::Result<Hasher> {
                let mut buffer = vec![0; HASH_BUFFER];
                while hashed.len() < end {
                    let bytes = &mut buffer[..HASH_BUFFER.min((end - hashed.len()) as usize)];
                    file.read_exact_at(bytes, hashed.len())?;
                    hashed.update(bytes);
                }
                Ok(hashed)
            };
            hashed = off_thread(advance).await.at(&self.partial.path)?;
        }
        Ok(hashed)
    }

    /// Keeps the disk busy meanwhile, so that publishing has little left to wait for. It ends only by failing.
    async fn flush<T>(&self) -> Result<T> {
        let mut flushed = self.partial.held();
        loop {
            tokio::time::sleep(FLUSH_INTERVAL).await;
            if self.partial.held() >= flushed + FLUSH_BYTES {
                flushed = self.partial.held();
                let file = self.partial.file.clone();
                off_thread(move || file.sync_data()).await.at(&self.partial.path)?;
            }
        }
    }

    /// Fills a span that starts with a piece, and fails only if tries stop gaining any bytes.
    ///
    /// It gives false if it gave up on a server that ignores ranges.
    async fn fetch_span(&self, span: Range<u64>, if_whole: IfWhole) -> Result<bool> {
        let mut failures = 0;
        loop {
            let from = self.partial.first_gap(span.start);
            if from >= span.end {
                return Ok(true);
            }
            match self.try_span(from..span.end, if_whole).await {
                Err(Error::Hub(error)) => {
                    if self.partial.first_gap(span.start) > from {
                        failures = 0;
                    }
                    self.route.http.back_off(error, &mut failures, self.report).await?;
                }
                outcome => return outcome,
            }
        }
    }

    async fn try_span(&self, span: Range<u64>, if_whole: IfWhole) -> Result<bool> {
        let name = file_name(&self.remote.path);
        let mut response = self.request(&span).await?;
        let url = response.url().clone();
        let mut at = match response.status() {
            StatusCode::PARTIAL_CONTENT => span.start,
            _ if if_whole == IfWhole::GiveUp => return Ok(false),
            _ => 0,
        };
        while at < span.end {
            let chunk = response.chunk().await.map_err(|error| transport(&url, error))?;
            let chunk = chunk.ok_or_else(|| HubError::Corrupt(name.into()))?;
            let wanted = span.start.max(at)..span.end.min(at + chunk.len() as u64);
            if !wanted.is_empty() {
                let bytes = &chunk[(wanted.start - at) as usize..(wanted.end - at) as usize];
                self.partial.write(wanted.start, bytes)?;
                self.written.notify_one();
                (self.report)(Progress::Advanced { file: name.into(), bytes: self.partial.held() });
            }
            at += chunk.len() as u64;
        }
        Ok(true)
    }

    async fn request(&self, span: &Range<u64>) -> Result<Response, HubError> {
        let Route { http, revision, .. } = self.route;
        let range = Some(span).filter(|span| **span != (0..self.remote.size));
        let redirected = || self.redirected.lock().unwrap_or_else(PoisonError::into_inner);
        let known = redirected().clone();
        // A signed address expires, and then the Hub gives another.
        if let Some(url) = known
            && let Ok(response) = http.get(&revision.repo, url, range).await
        {
            return Ok(response);
        }
        let url = revision.file_url(http, self.remote);
        let response = http.get(&revision.repo, url.clone(), range).await?;
        *redirected() = Some(response.url().clone()).filter(|target| *target != url);
        Ok(response)
    }
}
