//! Hub search, narrowed to what this machine can hold.

use emelex_models::{
    Fit, Hub, HubSearch, Presence, Progress, RemoteModel, Requirement, SearchPage,
};

use super::Models;
use crate::Result;

/// A model on the Hub that fits this machine's memory and disk.
#[derive(Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// What it is.
    pub model: RemoteModel,
    /// The longest context that it would have, and the memory that it would take.
    pub fit: Fit,
}

impl Models {
    /// Gives one page of the Hub's models that run and fit here. This needs a Tokio runtime.
    pub async fn search(
        &self,
        search: &HubSearch,
        report: impl Fn(Progress),
    ) -> Result<SearchPage<Candidate>> {
        let hub = Hub::new(self.emelex.hub_settings()?)?;
        let results = search.results.or(self.emelex.config().hub.results);
        let free = self.store.free_bytes()?;
        // A device that does not open is no fault of each candidate.
        self.emelex.hardware()?;
        let accept = |model: RemoteModel| {
            let fit = self.fit(&model.description).map_err(|error| error.to_string())?;
            Requirement::check_fit(&search.require, &fit)?;
            if model.download_bytes > free && self.presence(&model.id) == Presence::Absent {
                return Err("the home's disk has no room for it".into());
            }
            Ok(Candidate { model, fit })
        };
        Ok(hub.search(&HubSearch { results, ..search.clone() }, accept, report).await?)
    }
}
