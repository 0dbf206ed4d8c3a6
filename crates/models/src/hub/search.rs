//! Searching the Hub's catalogue. Every result has been read and planned, as a download would do.

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use super::api::{Revision, page};
use super::{Hub, HubError, Progress, RemoteModel, quant};
use crate::{Capability, ModelRef, Requirement, Result, Selector, SnapshotId};

const DEFAULT_RESULTS: usize = 20;
const CONCURRENT_CANDIDATES: usize = 10;
/// A page that is less than half full is topped up, but only so often.
const MAX_ROUNDS: usize = 4;

/// What to look for.
#[derive(Clone, Debug, Default)]
pub struct HubSearch {
    /// Words in the repository's name. Without any, the most downloaded models come first.
    pub query: String,
    /// What each result must meet.
    pub require: Vec<Requirement>,
    /// The [`SearchPage::next_cursor`] of the page before.
    pub cursor: Option<String>,
    /// The most results on a page.
    pub results: Option<usize>,
}

/// One page of results, the most downloaded first. It may be empty and still have a next one.
#[derive(Debug)]
#[non_exhaustive]
pub struct SearchPage<T> {
    /// The models that were accepted.
    pub results: Vec<T>,
    /// Those that were not.
    pub skipped: Vec<Skipped>,
    /// Where the next page starts, if there is one.
    pub next_cursor: Option<String>,
}

/// A repository that a search left out.
#[derive(Debug, Serialize)]
pub struct Skipped {
    /// Its name, as the Hub gave it.
    pub repo: String,
    /// Why.
    pub reason: String,
}

#[derive(Deserialize)]
struct Listed {
    id: String,
    sha: Option<String>,
    #[serde(default)]
    tags: Vec<String>,
    pipeline_tag: Option<String>,
}

impl Hub {
    /// Gives a page of the models that Emelex can run and `accept` takes.
    ///
    /// Requirements on sizes depend on a device, and so are for `accept` to check.
    pub async fn search<T>(
        &self,
        search: &HubSearch,
        accept: impl Fn(RemoteModel) -> Result<T, String>,
        report: impl Fn(Progress),
    ) -> Result<SearchPage<T>> {
        let wanted = search.results.unwrap_or(DEFAULT_RESULTS).max(1);
        let mut found =
            SearchPage { results: vec![], skipped: vec![], next_cursor: search.cursor.clone() };
        for _ in 0..MAX_ROUNDS {
            let (limit, cursor) = (wanted - found.results.len(), found.next_cursor.take());
            let listed;
            (listed, found.next_cursor) = self.list(search, limit, cursor, &report).await?;
            let examined = stream::iter(0..listed.len())
                .map(|index| self.examine(&listed[index], &search.require, &report));
            let examined: Vec<_> = examined.buffered(CONCURRENT_CANDIDATES).collect().await;
            for (listed, outcome) in listed.into_iter().zip(examined) {
                match outcome.and_then(&accept) {
                    Ok(result) => found.results.push(result),
                    Err(reason) => found.skipped.push(Skipped { repo: listed.id, reason }),
                }
            }
            if found.next_cursor.is_none() || 2 * found.results.len() >= wanted {
                break;
            }
        }
        Ok(found)
    }

    async fn list(
        &self,
        search: &HubSearch,
        limit: usize,
        cursor: Option<String>,
        report: &impl Fn(Progress),
    ) -> Result<(Vec<Listed>, Option<String>)> {
        // The Hub tags each model that has a chat template as `conversational`.
        let tag = search.require.iter().filter_map(|requirement| match requirement {
            Requirement::Mlx => Some("mlx"),
            Requirement::Capability(Capability::Chat | Capability::Tools) => Some("conversational"),
            _ => None,
        });
        let mut url = self.http.url("api/models");
        url.query_pairs_mut()
            .extend_pairs(
                Some(("search", search.query.trim())).filter(|(_, text)| !text.is_empty()),
            )
            .extend_pairs(tag.max_by_key(|tag| *tag == "mlx").map(|tag| ("filter", tag)))
            .extend_pairs([("sort", "downloads"), ("limit", limit.to_string().as_str())])
            .extend_pairs(["sha", "tags", "pipeline_tag"].map(|field| ("expand", field)))
            .extend_pairs(cursor.map(|cursor| ("cursor", cursor)));
        let (mut listed, next) = page::<Vec<Listed>>(&self.http, "its catalogue", url, report)
            .await
            .map_err(|error| match error {
                HubError::Missing(_) | HubError::MissingForToken(_) | HubError::Forbidden(_) => {
                    HubError::NoSearch
                }
                HubError::Status(400) if search.cursor.is_some() => HubError::InvalidCursor,
                error => error,
            })?;
        listed.truncate(limit);
        let next = next.iter().flat_map(|url| url.query_pairs()).find(|(key, _)| key == "cursor");
        Ok((listed, next.map(|(_, cursor)| cursor.into())))
    }

    async fn examine(
        &self,
        listed: &Listed,
        require: &[Requirement],
        report: &impl Fn(Progress),
    ) -> Result<RemoteModel, String> {
        let has_tag =
            |tag: &str| listed.tags.iter().chain(&listed.pipeline_tag).any(|has| has == tag);
        Requirement::check_tags(require, has_tag)?;
        let model =
            self.describe_listed(listed, report).await.map_err(|error| error.to_string())?;
        Requirement::check_capabilities(require, &model.description.capabilities)?;
        Ok(model)
    }

    async fn describe_listed(
        &self,
        listed: &Listed,
        report: &impl Fn(Progress),
    ) -> Result<RemoteModel> {
        let model = ModelRef::parse(&listed.id)?;
        let selector = match &listed.sha {
            Some(commit) => Selector::Exact(SnapshotId::new(model, commit)?),
            None => Selector::Newest(model),
        };
        let mut revision = Revision::fetch(&self.http, &selector, report).await?;
        if let Some(quant) = quant::usual(&revision.paths()).filter(|_| revision.is_gguf()) {
            let model = ModelRef::parse(&format!("{}:{quant}", revision.repo))?;
            revision.id = SnapshotId::new(model, revision.id.revision())?;
        }
        self.describe(revision, report).await
    }
}
