//! What the Hub says about a repository.

use reqwest::Url;
use reqwest::header::LINK;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::http::{Http, header, transport};
use super::{HubError, Progress};
use crate::digest::Hasher;
use crate::{Error, Result, Selector, SnapshotId};

const MAX_ANSWER_BYTES: usize = 32 << 20;
/// A page lists a thousand entries.
const MAX_PAGES: usize = 100;

/// One commit of a repository.
pub(super) struct Revision {
    pub id: SnapshotId,
    pub repo: String,
    pub files: Vec<RemoteFile>,
}

/// A file as the Hub lists it.
#[derive(Clone, Debug, Deserialize)]
pub(super) struct RemoteFile {
    #[serde(rename = "type")]
    kind: String,
    pub path: String,
    #[serde(default)]
    pub size: u64,
    oid: String,
    lfs: Option<LargeFile>,
}

#[derive(Clone, Debug, Deserialize)]
struct LargeFile {
    oid: String,
}

#[derive(Deserialize)]
struct ModelInfo {
    sha: String,
}

impl RemoteFile {
    pub fn sha256(&self) -> Option<&str> {
        self.lfs.as_ref().map(|large| large.oid.as_str())
    }

    /// Whichever hash the Hub lists for the contents.
    pub fn hash(&self) -> &str {
        self.sha256().unwrap_or(&self.oid)
    }

    /// A hasher that computes whichever hash the Hub lists for this file.
    pub fn hasher(&self) -> Hasher {
        if self.lfs.is_some() { Hasher::new() } else { Hasher::with_git_blob(self.size) }
    }

    pub fn matches(&self, hashed: &Hasher) -> bool {
        let same_hash = match &self.lfs {
            Some(large) => hashed.sha256() == large.oid,
            None => hashed.git_blob().as_ref() == Some(&self.oid),
        };
        same_hash && hashed.len() == self.size
    }
}

impl Revision {
    /// Pins `selector` to a commit, so that every file comes from the same one, and lists its files.
    pub async fn fetch(
        http: &Http,
        selector: &Selector,
        report: &impl Fn(Progress),
    ) -> Result<Self> {
        let repo =
            selector.model().repo().ok_or_else(|| Error::NotOnHub(selector.model().clone()))?;
        let id = match selector {
            Selector::Exact(id) => id.clone(),
            Selector::Newest(model) => {
                let (info, _) =
                    page::<ModelInfo>(http, repo, http.url(&format!("api/models/{repo}")), report)
                        .await?;
                SnapshotId::new(model.clone(), &info.sha)
                    .map_err(|_| HubError::Protocol("it names no commit".into()))?
            }
        };
        let mut url = http.url(&format!("api/models/{repo}/tree/{}", id.revision()));
        url.set_query(Some("recursive=true"));
        let mut files = Vec::new();
        for _ in 0..MAX_PAGES {
            let (entries, next) = page::<Vec<RemoteFile>>(http, repo, url, report).await?;
            files.extend(entries.into_iter().filter(|entry| entry.kind == "file"));
            match next {
                Some(next) => url = next,
                None => return Ok(Self { id, repo: repo.into(), files }),
            }
        }
        Err(HubError::Protocol(format!("its list of files passes {MAX_PAGES} pages")).into())
    }

    pub fn paths(&self) -> Vec<&str> {
        self.files.iter().map(|file| file.path.as_str()).collect()
    }

    /// Whether the model is to be found in GGUF files, and not in safetensors.
    pub fn is_gguf(&self) -> bool {
        let has = |extension| self.files.iter().any(|file| file.path.ends_with(extension));
        self.id.model().quant().is_some() || (has(".gguf") && !has(".safetensors"))
    }

    pub fn file_url(&self, http: &Http, file: &RemoteFile) -> Url {
        http.url(&format!("{}/resolve/{}/{}", self.repo, self.id.revision(), file.path))
    }
}

/// One JSON answer, and the address of the next page if there is one.
pub(super) async fn page<T: DeserializeOwned>(
    http: &Http,
    repo: &str,
    url: Url,
    report: &impl Fn(Progress),
) -> Result<(T, Option<Url>), HubError> {
    let mut failures = 0;
    loop {
        match try_page(http, repo, &url).await {
            Ok(page) => return Ok(page),
            Err(error) => http.back_off(error, &mut failures, report).await?,
        }
    }
}

async fn try_page<T: DeserializeOwned>(
    http: &Http,
    repo: &str,
    url: &Url,
) -> Result<(T, Option<Url>), HubError> {
    let mut response = http.get(repo, url.clone(), None).await?;
    let next = header(response.headers(), LINK.as_str())
        .and_then(next_link)
        .and_then(|link| url.join(link).ok());
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| transport(url, error))? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_ANSWER_BYTES {
            return Err(HubError::Protocol("it is too long".into()));
        }
    }
    // The parser's message would quote the body.
    let answer = serde_json::from_slice(&body)
        .map_err(|_| HubError::Protocol("it is not the JSON of the Hub's API".into()))?;
    Ok((answer, next))
}

fn next_link(links: &str) -> Option<&str> {
    let link = links.split('<').find(|link| link.contains(r#"rel="next""#))?;
    Some(link.split_once('>')?.0)
}
