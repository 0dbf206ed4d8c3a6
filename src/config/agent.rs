//! The settings of the agent, its provider and its memory.

use std::fmt;
use std::num::{NonZeroU64, NonZeroUsize};
use std::time::Duration;

use emelex_models::Selector;
use serde::{Deserialize, Serialize};

use crate::agent::{DEFAULT_MAX_STEPS, Toolbox};
use crate::workflows::provider::Program;

/// What the agent is told, and what it may use.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct AgentConfig {
    /// Instructions that follow the built-in ones.
    pub system_prompt: Option<String>,
    /// How many replies the model may write for one message.
    pub max_turns: usize,
    /// Whether it has the file tools.
    pub files: bool,
    /// Whether it has the shell.
    pub shell: bool,
    /// Whether it has the web tools.
    pub web: bool,
    /// How long a command may run.
    pub shell_timeout_seconds: u64,
}

/// What answers the agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ProviderConfig {
    /// Its kind.
    pub kind: Provider,
    /// An endpoint's base URL.
    pub url: Option<String>,
    /// The model, by the provider's name for it.
    pub model: Option<String>,
    /// How hard a model that has such a setting thinks.
    pub reasoning_effort: Option<String>,
    /// The context of an endpoint's model.
    pub context_tokens: Option<NonZeroUsize>,
}

/// A kind of provider.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    /// An installed model, in this process.
    #[default]
    Local,
    /// A server that speaks OpenAI's chat completions.
    Endpoint,
    /// OpenAI's Codex, which brings its own tools.
    Codex,
    /// Anthropic's Claude Code, likewise.
    Claude,
    /// Google's Gemini CLI, likewise.
    Gemini,
}

impl Provider {
    /// The program to run, for the kinds that are one.
    pub fn program(self) -> Option<Program> {
        match self {
            Self::Local | Self::Endpoint => None,
            Self::Codex => Some(Program::Codex),
            Self::Claude => Some(Program::Claude),
            Self::Gemini => Some(Program::Gemini),
        }
    }
}

/// How memory is made, used and kept.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MemoryConfig {
    /// The model for memory jobs, instead of the one that a new chat would have.
    pub model: Option<Selector>,
    /// How many Knowledge entries may be recalled for one message.
    pub recall_entries: usize,
    /// How long an unused Session survives garbage collection. Without it, for ever.
    pub retention_days: Option<NonZeroU64>,
}

impl Default for AgentConfig {
    fn default() -> Self {
        let Toolbox { files, shell, web, shell_timeout, .. } = Toolbox::default();
        let (max_turns, shell_timeout_seconds) = (DEFAULT_MAX_STEPS, shell_timeout.as_secs());
        Self { system_prompt: None, max_turns, files, shell, web, shell_timeout_seconds }
    }
}

impl AgentConfig {
    /// The built-in tools that these settings allow.
    pub fn toolbox(&self) -> Toolbox {
        let Self { files, shell, web, .. } = *self;
        let shell_timeout = Duration::from_secs(self.shell_timeout_seconds);
        Toolbox { files, shell, web, shell_timeout, ..Toolbox::default() }
    }

    /// What a project leaves out must not pull a raised limit back to its default.
    pub(super) fn tightened_by(self, project: &Self, sets: impl Fn(&str) -> bool) -> Self {
        let mut tight = self;
        tight.files &= project.files;
        tight.shell &= project.shell;
        tight.web &= project.web;
        if sets("agent.max_turns") {
            tight.max_turns = tight.max_turns.min(project.max_turns);
        }
        if sets("agent.shell_timeout_seconds") {
            tight.shell_timeout_seconds =
                tight.shell_timeout_seconds.min(project.shell_timeout_seconds);
        }
        tight
    }
}

impl Default for MemoryConfig {
    fn default() -> Self {
        Self { model: None, recall_entries: 8, retention_days: None }
    }
}

impl MemoryConfig {
    pub(super) fn tightened_by(mut self, project: &Self, sets: impl Fn(&str) -> bool) -> Self {
        if sets("memory.recall_entries") {
            self.recall_entries = self.recall_entries.min(project.recall_entries);
        }
        self
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
