//! All that gives a conversation its meaning. A Session stores it once, and keeps to it.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    Agent, AgentBuilder, LanguageModel, Options, Thinking, Tool, ToolSpec, Workspace, system_prompt,
};
use crate::generation::with_defaults;
use crate::memory::SessionRecord;
use crate::workflows::provider::External;
use crate::{Emelex, Error, Result};

const VERSION: u32 = 1;

/// The model, instructions, sampling and tools of an agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentSettings {
    version: u32,
    /// What answers.
    pub source: ModelSource,
    /// The whole system prompt.
    pub system: String,
    /// The tools that the agent may ever have.
    pub tools: Vec<ToolSpec>,
    /// Whether the model reasons before it answers.
    pub thinking: Thinking,
    /// How hard it does, if it has such a setting.
    pub reasoning_effort: Option<String>,
    /// How it writes.
    #[serde(with = "sampling")]
    pub options: Options,
}

/// What answers in a Session.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "provider", rename_all = "lowercase")]
pub enum ModelSource {
    /// An installed model.
    Local {
        /// Its snapshot id.
        snapshot: String,
    },
    /// A model behind a URL.
    Endpoint {
        /// The base URL.
        url: String,
        /// The server's name for the model.
        model: String,
    },
    /// Another maker's agent.
    External(External),
}

/// What one agent has instead of the configured settings.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// Instructions that follow the built-in ones.
    pub system: Option<String>,
    /// Sampling. What is unset here is as configured.
    pub options: Options,
    /// Whether the model reasons before it answers.
    pub thinking: Thinking,
}

/// The stored form of the options.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Sampling {
    max_tokens: Option<usize>,
    thinking_budget: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: f32,
    frequency_penalty: f32,
    seed: Option<u64>,
    stop: Vec<String>,
}

impl Emelex {
    /// Settles the settings of a new agent. This reads the workspace's `AGENTS.md`.
    pub fn agent_settings(
        &self,
        source: ModelSource,
        workspace: &Workspace,
        tools: &[Arc<dyn Tool>],
        overrides: Overrides,
    ) -> Result<AgentSettings> {
        let config = self.config();
        let extra = overrides.system.as_ref().or(config.agent.system_prompt.as_ref());
        let system = system_prompt(workspace, tools, extra.map(String::as_str))
            .map_err(|cause| Error::Folder { path: workspace.path().into(), cause })?;
        // Another maker's agent has its own instructions, and reads the project's itself.
        let is_external = matches!(source, ModelSource::External(_));
        let system = if is_external { extra.cloned().unwrap_or_default() } else { system };
        Ok(AgentSettings {
            version: VERSION,
            source,
            system,
            tools: tools.iter().map(|tool| tool.spec()).collect(),
            thinking: overrides.thinking,
            reasoning_effort: config.provider.reasoning_effort.clone(),
            options: with_defaults(overrides.options, &config.inference),
        })
    }
}

impl AgentSettings {
    /// The settings that a Session began with.
    pub fn of(session: &SessionRecord) -> Result<Self> {
        let settings = Self::deserialize(&session.settings).ok();
        let settings = settings.filter(|settings| settings.version <= VERSION);
        settings.ok_or_else(|| Error::SessionSettings(session.info.id.clone()))
    }

    /// An agent with these settings. Of `available`, it gets only the tools that they name.
    pub fn agent(
        &self,
        model: Arc<dyn LanguageModel>,
        available: &[Arc<dyn Tool>],
    ) -> AgentBuilder {
        let mut agent = Agent::builder(model)
            .system(&self.system)
            .options(self.options.clone())
            .thinking(self.thinking);
        if let Some(effort) = &self.reasoning_effort {
            agent = agent.variable("reasoning_effort", effort.as_str());
        }
        self.tools.iter().fold(agent, |agent, spec| {
            match available.iter().find(|tool| tool.spec().name == spec.name) {
                Some(tool) => agent.tools([tool.clone()]),
                None => agent.retired_tool(spec.clone()),
            }
        })
    }
}

impl fmt::Display for ModelSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local { snapshot } => f.write_str(snapshot),
            Self::Endpoint { model, .. } => write!(f, "endpoint:{model}"),
            Self::External(external) => {
                write!(f, "{}:{}", external.program, external.model.as_deref().unwrap_or("default"))
            }
        }
    }
}

/// Copies the fields that are stored, in either direction.
macro_rules! copy_sampling {
    ($from:expr, $to:ident $(, ..$rest:expr)?) => {
        $to {
            max_tokens: $from.max_tokens,
            thinking_budget: $from.thinking_budget,
            temperature: $from.temperature,
            top_k: $from.top_k,
            top_p: $from.top_p,
            min_p: $from.min_p,
            repetition_penalty: $from.repetition_penalty,
            presence_penalty: $from.presence_penalty,
            frequency_penalty: $from.frequency_penalty,
            seed: $from.seed,
            stop: $from.stop.clone(),
            $(..$rest)?
        }
    };
}

mod sampling {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::{Options, Sampling};

    pub fn serialize<S: Serializer>(options: &Options, serializer: S) -> Result<S::Ok, S::Error> {
        copy_sampling!(options, Sampling).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Options, D::Error> {
        let stored = Sampling::deserialize(deserializer)?;
        Ok(copy_sampling!(stored, Options, ..Options::default()))
    }
}
