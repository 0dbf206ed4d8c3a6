//! The OpenAI and Anthropic APIs, answered by the models of a home.

use std::time::{Duration, SystemTime};

use emelex_engine::{Engine, Prompt, Request};
pub use emelex_server::{ApiKey, KeyError, Notice, Server, Settings};
use emelex_server::{Catalog, CatalogError, Entry, Loaded};

use crate::generation::{Thinking, with_defaults};
use crate::model::{self, Fit, LoadOptions, Model, Models, Selector, Sizing, Snapshot};
use crate::{Emelex, Error, Result};

const SHORT_OF_MEMORY: u64 = 256 << 20;

/// The installed models, as a [`Server`] needs them. It never downloads.
#[derive(Debug)]
pub struct Installed {
    emelex: Emelex,
    models: Models,
    chosen: Option<Selector>,
}

impl Installed {
    /// A `chosen` model answers the requests that name none, or name another service's.
    pub fn new(emelex: &Emelex, chosen: Option<Selector>) -> Result<Self> {
        Ok(Self { emelex: emelex.clone(), models: emelex.models()?, chosen })
    }

    fn newest(&self) -> Result<Vec<Snapshot>> {
        let mut snapshots = self.models.list()?.snapshots;
        snapshots.dedup_by(|older, newer| older.id().model() == newer.id().model());
        Ok(snapshots)
    }

    fn default_model(&self) -> Result<Selector, CatalogError> {
        if let Some(model) = self.chosen.as_ref().or(self.emelex.config().default_model.as_ref()) {
            return Ok(model.clone());
        }
        match &self.newest()?[..] {
            [only] => Ok(only.id().model().into()),
            _ => Err(CatalogError::Unknown(
                "the request names no model, and there is no default; name one from /v1/models"
                    .into(),
            )),
        }
    }

    fn find(&self, model: Selector) -> Result<(String, String), CatalogError> {
        let id = self.models.resolve(&model)?.id().to_string();
        Ok((model.to_string(), id))
    }
}

impl Catalog for Installed {
    /// Models that cannot run here are left out.
    fn list(&self) -> Result<Vec<Entry>, CatalogError> {
        let entry = |snapshot: &Snapshot| {
            let fit = self.models.fit(&self.models.describe(snapshot).ok()?);
            let context = match fit {
                Ok(fit) | Err(Error::Models(model::Error::DoesNotFit { fit, .. })) => {
                    fit.context_tokens
                }
                Err(_) => return None,
            };
            Some(Entry {
                name: snapshot.id().model().to_string(),
                id: snapshot.id().to_string(),
                installed: SystemTime::UNIX_EPOCH
                    + Duration::from_millis(snapshot.installed_at_ms()),
                context,
            })
        };
        Ok(self.newest()?.iter().filter_map(entry).collect())
    }

    fn resolve(&self, name: Option<&str>) -> Result<(String, String), CatalogError> {
        let Some(name) = name else { return self.find(self.default_model()?) };
        let named = Selector::parse(name).map_err(|error| CatalogError::Unknown(error.to_string()));
        // Agents ask for their makers' small models on the side, whatever they were told to use.
        let is_foreign = !name.contains(['/', '@']) && !name.starts_with("local:");
        match (named.and_then(|model| self.find(model)), &self.chosen) {
            (Err(CatalogError::Unknown(_)), Some(chosen)) if is_foreign => {
                self.find(chosen.clone())
            }
            (found, _) => found,
        }
    }

    fn load(&self, id: &str, promised: u64) -> Result<Box<dyn Loaded>, CatalogError> {
        let snapshot = self.models.resolve(Selector::parse(id).map_err(Error::from)?)?;
        let sizing = Sizing::for_use(&LoadOptions::default());
        Ok(Box::new(Model::load_within(&self.emelex, &snapshot, &sizing, |fit| {
            share(fit, promised)
        })?))
    }

    fn is_short_of_memory(&self) -> bool {
        let free =
            self.emelex.hardware().ok().and_then(|device| device.backend().available_memory().ok());
        free.is_some_and(|bytes| bytes < SHORT_OF_MEMORY)
    }

    fn apply_defaults(&self, Request { mut prompt, options }: Request) -> Request {
        let config = &self.emelex.config().inference;
        if let Prompt::Chat(chat) = &mut prompt
            && chat.thinking == Thinking::Auto
        {
            chat.thinking = config.thinking.unwrap_or_default();
        }
        Request { prompt, options: with_defaults(options, config) }
    }
}

/// Half of the memory that no other model has been promised, or one full context if that is more.
fn share(fit: &Fit, promised: u64) -> Result<u64> {
    let free = fit.state_budget().saturating_sub(promised);
    if free < fit.state_bytes {
        Err(Error::MemoryPromised)
    } else {
        Ok(fit.state_bytes.max(free / 2))
    }
}

impl Loaded for Model {
    fn engine(&self) -> &Engine {
        &self.engine
    }

    fn state_budget(&self) -> u64 {
        self.state_budget
    }
}

impl From<Error> for CatalogError {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::Models(model::Error::NotInstalled(_)) => Self::Unknown,
            Error::MemoryPromised
            | Error::Models(model::Error::DoesNotFit { .. })
            | Error::Backend(emelex_plan::Error::OutOfMemory { .. }) => Self::NoRoom,
            _ => Self::Failed,
        };
        kind(error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_gets_half_of_what_is_not_promised_or_one_context() {
        let fit = Fit {
            context_tokens: 512,
            weights_bytes: 10,
            residency_bytes: 20,
            state_bytes: 30,
            available_bytes: 120,
        };
        let shares = [0, 50, 70, 71].map(|promised| share(&fit, promised).ok());
        assert_eq!(shares, [Some(50), Some(30), Some(30), None]);
    }
}
