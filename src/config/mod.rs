//! Settings: the defaults, then `<home>/config.toml`, then the project's `.emelex.toml`.

mod agent;
mod file;
mod workflows;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use emelex_models::{HubCredentials, Selector};
use serde::Deserialize;

pub use self::agent::{AgentConfig, MemoryConfig, Provider, ProviderConfig};
use self::file::ConfigFile;
pub use self::workflows::{PackagesConfig, SandboxConfig};
use crate::Result;
use crate::agent::McpServer;
use crate::generation::Thinking;

const GLOBAL_FILE: &str = "config.toml";
const PROJECT_FILE: &str = ".emelex.toml";

/// The resolved settings. They never hold a secret.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Config {
    /// The model to use when none is named.
    pub default_model: Option<Selector>,
    /// The `[inference]` table.
    pub inference: InferenceConfig,
    /// The `[hub]` table, without its token.
    pub hub: HubConfig,
    /// The `[agent]` table.
    pub agent: AgentConfig,
    /// The `[provider]` table.
    pub provider: ProviderConfig,
    /// The `[memory]` table.
    pub memory: MemoryConfig,
    /// The `[mcp.NAME]` tables.
    pub mcp: BTreeMap<String, McpServer>,
    /// The `[sandbox]` table.
    pub sandbox: SandboxConfig,
    /// The `[packages]` table.
    pub packages: PackagesConfig,
}

/// Defaults for generation. What is unset comes from the checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct InferenceConfig {
    /// The longest reply.
    pub max_tokens: Option<NonZeroUsize>,
    /// A ceiling on the context, which is otherwise the longest that fits.
    pub context_tokens: Option<NonZeroUsize>,
    /// Divides the logits; zero takes the likeliest token.
    pub temperature: Option<f32>,
    /// Keeps the likeliest tokens that hold this share of the probability.
    pub top_p: Option<f32>,
    /// Keeps this many of the likeliest tokens; zero keeps all.
    pub top_k: Option<usize>,
    /// Keeps tokens at least this likely, relative to the likeliest.
    pub min_p: Option<f32>,
    /// Makes sampling repeatable.
    pub seed: Option<u64>,
    /// Whether the model reasons before it answers.
    pub thinking: Option<Thinking>,
    /// Whether tokens are guessed from repeated text. This is on by default.
    pub speculation: Option<bool>,
    /// Whether prompts are cached, in memory and on disk. This is on by default.
    pub prompt_cache: Option<bool>,
    /// Where prompts are cached. A relative path starts at the home.
    pub prompt_cache_dir: Option<PathBuf>,
    /// The most that cached prompts may take on disk; zero keeps them in memory only.
    pub prompt_cache_disk_bytes: Option<u64>,
}

/// How to talk to the Hub.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct HubConfig {
    /// How often in a row a request that gets nowhere is repeated.
    pub retries: Option<u32>,
    /// How long a connection may stay silent before it is given up.
    pub stall_seconds: Option<u64>,
    /// The most results on a page of a search.
    pub results: Option<usize>,
}

impl Config {
    /// Reads the settings and, apart from them, the stored token.
    pub(crate) fn load(home: &Path, project: Option<&Path>) -> Result<(Self, HubCredentials)> {
        let mut global = ConfigFile::read(home.join(GLOBAL_FILE))?;
        let credentials = global.take_credentials();
        let mut config = global.settings()?;
        if let Some(path) = project {
            let project = ConfigFile::read(path.into())?;
            project.refuse_global_keys()?;
            config = config.tightened_by(project.settings()?, |key| project.sets(key));
        }
        Ok((config, credentials))
    }

    /// A project may choose how to sample, but can only lower a limit.
    fn tightened_by(self, project: Self, sets: impl Fn(&str) -> bool) -> Self {
        let (ours, theirs) = (self.inference, project.inference);
        let retries = project
            .hub
            .retries
            .map(|retries| retries.min(self.hub.retries.unwrap_or(emelex_models::DEFAULT_RETRIES)));
        Self {
            default_model: project.default_model.or(self.default_model),
            inference: InferenceConfig {
                max_tokens: ours.max_tokens.into_iter().chain(theirs.max_tokens).min(),
                context_tokens: ours.context_tokens.into_iter().chain(theirs.context_tokens).min(),
                temperature: theirs.temperature.or(ours.temperature),
                top_p: theirs.top_p.or(ours.top_p),
                top_k: theirs.top_k.or(ours.top_k),
                min_p: theirs.min_p.or(ours.min_p),
                seed: theirs.seed.or(ours.seed),
                thinking: theirs.thinking.or(ours.thinking),
                speculation: ours.speculation.into_iter().chain(theirs.speculation).min(),
                prompt_cache: ours.prompt_cache.into_iter().chain(theirs.prompt_cache).min(),
                ..ours
            },
            hub: HubConfig {
                retries: retries.or(self.hub.retries),
                results: project.hub.results.or(self.hub.results),
                ..self.hub
            },
            agent: self.agent.tightened_by(&project.agent, &sets),
            memory: self.memory.tightened_by(&project.memory, &sets),
            sandbox: self.sandbox.tightened_by(&project.sandbox, &sets),
            ..self
        }
    }
}

/// The nearest project file from `directory` up to the root of its Git repository, if it is in one.
pub(crate) fn find_project_file(directory: &Path) -> Option<PathBuf> {
    let depth = directory.ancestors().position(|folder| folder.join(".git").exists()).unwrap_or(0);
    directory
        .ancestors()
        .take(depth + 1)
        .map(|folder| folder.join(PROJECT_FILE))
        .find(|path| path.exists())
}

/// Sets or clears `default_model` in the global file, keeping the rest as it was written.
pub(crate) fn store_default_model(home: &Path, model: Option<&Selector>) -> Result<()> {
    let mut global = ConfigFile::read(home.join(GLOBAL_FILE))?;
    global.set("default_model", model.map(Selector::to_string));
    global.write()
}

pub(crate) fn store_hub_token(home: &Path, token: Option<&str>) -> Result<()> {
    let mut global = ConfigFile::read(home.join(GLOBAL_FILE))?;
    match token {
        Some(token) => HubCredentials::token(token).check().map_err(emelex_models::Error::from)?,
        None if !global.sets(file::TOKEN) => return Ok(()),
        None => {}
    }
    global.set(file::TOKEN, token);
    global.write()
}

pub(crate) fn store_provider(home: &Path, provider: &ProviderConfig) -> Result<()> {
    let mut global = ConfigFile::read(home.join(GLOBAL_FILE))?;
    global.set("provider.kind", Some(provider.kind.to_string()));
    global.set("provider.url", provider.url.as_ref());
    global.set("provider.model", provider.model.as_ref());
    global.set("provider.reasoning_effort", provider.reasoning_effort.as_ref());
    let tokens = provider.context_tokens.and_then(|tokens| i64::try_from(tokens.get()).ok());
    global.set("provider.context_tokens", tokens);
    global.write()
}

pub(crate) fn store_sandbox_mode(home: &Path, mode: crate::workflows::Mode) -> Result<()> {
    let mut global = ConfigFile::read(home.join(GLOBAL_FILE))?;
    global.set("sandbox.mode", Some(mode.to_string()));
    global.write()
}
