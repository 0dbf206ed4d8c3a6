//! The coding agent: a model that calls tools, with approvals.
//!
//! [`Agent::builder`] takes any model, tools and approver. A [`Session`] adds what `emelex chat`
//! has: a conversation that outlives the process, and the workspace's Knowledge.

mod session;
mod settings;

pub use emelex_agent::*;

pub use self::session::Session;
pub use self::settings::{AgentSettings, ModelSource, Overrides};
use crate::Emelex;
use crate::generation::Generation;
use crate::model::Model;

impl Emelex {
    /// Opens the workspace for tools. Whatever is in the home counts as a likely secret there.
    pub fn workspace(&self) -> crate::Result<Workspace> {
        let workspace = Workspace::open(self.directory())
            .map_err(|cause| crate::Error::Folder { path: self.directory().into(), cause })?;
        Ok(workspace.secret_folder(self.home()))
    }

    /// The configured endpoint, if there is one.
    pub fn endpoint(&self, key: Option<&str>) -> crate::Result<Option<Endpoint>> {
        let provider = &self.config().provider;
        let Some((url, model)) = provider.url.as_ref().zip(provider.model.as_ref()) else {
            return Ok(None);
        };
        let endpoint = Endpoint::new(url, model, key)?;
        Ok(Some(
            provider.context_tokens.into_iter().map(Into::into).fold(endpoint, Endpoint::context),
        ))
    }
}

#[async_trait]
impl LanguageModel for Model {
    fn context_tokens(&self) -> usize {
        self.engine.context_tokens()
    }

    fn count_tokens(&self, text: &str) -> usize {
        self.engine.count_tokens(text)
    }

    fn needs_examples(&self) -> bool {
        self.engine.needs_examples()
    }

    fn read_ahead(&self, request: Request) -> Option<Generation> {
        self.engine.read_ahead(request)
    }

    async fn reply(&self, request: Request, cancel: &Cancel, report: OnDelta<'_>) -> Result<Reply> {
        self.engine.reply(request, cancel, report).await
    }
}
