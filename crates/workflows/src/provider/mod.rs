//! Whose agent does the work: Emelex's own on some model, or another maker's program.

mod claude;
mod codex;
mod external;
mod gemini;

use std::sync::Arc;

use emelex_agent::{
    Agent, AgentBuilder, BoxError, LanguageModel, Toolbox, Workspace, system_prompt,
};

pub use self::external::{External, Program};
use crate::{Error, Result, Site};

/// Makes agents.
pub trait Provider: Send {
    /// The model, for questions that need no tools.
    fn model(&mut self, site: &Site) -> Result<Arc<dyn LanguageModel>>;

    /// An agent that works at `site` without asking.
    fn agent(&mut self, site: &Site, instructions: &str) -> Result<AgentBuilder>;

    /// Whether the agent brings its own tools and sandbox.
    fn is_external(&self) -> bool {
        false
    }

    /// Frees what can be loaded again, because a long wait has begun.
    fn rest(&mut self) {}
}

type Load = Box<dyn FnMut() -> Result<Arc<dyn LanguageModel>, BoxError> + Send>;

/// Emelex's own agent, on a local model or an endpoint.
pub struct Builtin {
    load: Load,
    loaded: Option<Arc<dyn LanguageModel>>,
    /// Which tools the agent has. The web tools also need a sandbox with a network.
    pub toolbox: Toolbox,
    /// The user's own instructions.
    pub system_prompt: Option<String>,
    /// Sets how each agent samples and thinks.
    pub configure: Box<dyn Fn(AgentBuilder) -> AgentBuilder + Send>,
}

impl Builtin {
    /// `load` is called on first use, and again after a long wait.
    pub fn new(
        load: impl FnMut() -> Result<Arc<dyn LanguageModel>, BoxError> + Send + 'static,
    ) -> Self {
        let (toolbox, configure) = (Toolbox::default(), Box::new(|agent| agent));
        Self { load: Box::new(load), loaded: None, toolbox, system_prompt: None, configure }
    }
}

impl Provider for Builtin {
    fn model(&mut self, _: &Site) -> Result<Arc<dyn LanguageModel>> {
        let model = self.loaded.take().map_or_else(&mut self.load, Ok).map_err(Error::Provider)?;
        Ok(self.loaded.insert(model).clone())
    }

    fn agent(&mut self, site: &Site, instructions: &str) -> Result<AgentBuilder> {
        let workspace =
            Arc::new(Workspace::open(site.sandbox.workspace())?.policy(Arc::new(site.clone())));
        let web = self.toolbox.web && site.sandbox.has_network();
        let tools =
            Toolbox { web, keep_background: !site.sandbox.is_confined(), ..self.toolbox.clone() };
        let tools = tools.build(&workspace);
        let extra: Vec<_> =
            [instructions].into_iter().chain(self.system_prompt.as_deref()).collect();
        let system = system_prompt(&workspace, &tools, Some(&extra.join("\n\n")))?;
        let agent = Agent::builder(self.model(site)?).system(system).tools(tools);
        Ok((self.configure)(agent))
    }

    fn rest(&mut self) {
        self.loaded = None;
    }
}
