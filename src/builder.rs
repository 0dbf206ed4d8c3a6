//! Where everything starts: the home, the settings and the device.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{env, io};

use emelex_engine::DiskCache;
use emelex_models::{HubCredentials, HubSettings, Selector, TokenSource};

use crate::config::{self, Config, ProviderConfig};
use crate::device::{Device, Hardware};
use crate::model::Models;
use crate::{Error, Result};

const CACHE_FOLDER: &str = "cache/prompts";

/// A home with its settings, and a device. Clones share the device.
#[derive(Clone, Debug)]
pub struct Emelex(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    home: PathBuf,
    directory: PathBuf,
    project_file: Option<PathBuf>,
    config: Config,
    hub: HubSettings,
    is_offline: bool,
    device: Device,
    threads: Option<NonZeroUsize>,
    hardware: OnceLock<Hardware>,
}

/// Sets up an [`Emelex`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EmelexBuilder {
    home: Option<PathBuf>,
    directory: Option<PathBuf>,
    ignores_project: bool,
    device: Device,
    threads: Option<NonZeroUsize>,
    hub: HubSettings,
    is_offline: bool,
}

impl Emelex {
    /// Starts from the defaults.
    pub fn builder() -> EmelexBuilder {
        EmelexBuilder::default()
    }

    /// The models in this home. A home that cannot be a folder is an error.
    pub fn models(&self) -> Result<Models> {
        if self.home().exists() {
            folder(self.home())?;
        }
        Ok(Models::new(self.clone()))
    }

    /// The folder that holds everything that Emelex owns.
    pub fn home(&self) -> &Path {
        &self.0.home
    }

    /// The workspace: the folder that tools work in, and that Sessions and Knowledge belong to.
    pub fn directory(&self) -> &Path {
        &self.0.directory
    }

    /// The project's settings file, if one was read.
    pub fn project_file(&self) -> Option<&Path> {
        self.0.project_file.as_deref()
    }

    /// The settings, as they were when this was built.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// Writes `default_model` to the global settings, for whatever is built from now on.
    pub fn store_default_model(&self, model: Option<&Selector>) -> Result<()> {
        config::store_default_model(self.home(), model)
    }

    /// Writes `sandbox.mode` to the global settings, for whatever is built from now on.
    pub fn store_sandbox_mode(&self, mode: crate::workflows::Mode) -> Result<()> {
        config::store_sandbox_mode(self.home(), mode)
    }

    /// Writes `[provider]` to the global settings, for whatever is built from now on.
    pub fn store_provider(&self, provider: &ProviderConfig) -> Result<()> {
        config::store_provider(self.home(), provider)
    }

    /// Writes the Hub token to the global settings, or deletes it, for whatever is built from now on.
    pub fn store_hub_token(&self, token: Option<&str>) -> Result<()> {
        config::store_hub_token(self.home(), token)
    }

    /// Which token requests to the Hub carry, if any.
    pub fn hub_token_source(&self) -> TokenSource {
        self.0.hub.token_source()
    }

    /// The chosen device, which the first call opens.
    pub fn hardware(&self) -> Result<&Hardware> {
        if let Some(hardware) = self.0.hardware.get() {
            return Ok(hardware);
        }
        let hardware = Hardware::open(self.0.device, self.0.threads, self.home())?;
        Ok(self.0.hardware.get_or_init(|| hardware))
    }

    /// Opens, one at a time, every tuned backend that this machine can run.
    pub fn every_backend(&self) -> impl Iterator<Item = Result<Hardware>> {
        Hardware::every(self.0.device, self.0.threads, self.home())
    }

    /// Deletes what the requests of a [`conversation`](crate::generation::Options::conversation)
    /// have left in the prompt cache on disk, for every model.
    pub fn forget_conversation(&self, conversation: &str) -> Result<()> {
        let path = self.prompt_cache_folder();
        DiskCache::forget(&path, conversation).map_err(|cause| Error::Folder { path, cause })
    }

    pub(crate) fn prompt_cache_folder(&self) -> PathBuf {
        let configured = self.config().inference.prompt_cache_dir.as_deref();
        self.home().join(configured.unwrap_or(Path::new(CACHE_FOLDER)))
    }

    pub(crate) fn hub_settings(&self) -> Result<&HubSettings> {
        if self.0.is_offline { Err(Error::Offline) } else { Ok(&self.0.hub) }
    }
}

impl EmelexBuilder {
    /// The home. Without this it is `EMELEX_HOME`, or else `~/.emelex`.
    pub fn home(self, home: impl Into<PathBuf>) -> Self {
        Self { home: Some(home.into()), ..self }
    }

    /// The workspace, where a project's settings are looked for too, instead of the current directory.
    pub fn directory(self, directory: impl Into<PathBuf>) -> Self {
        Self { directory: Some(directory.into()), ..self }
    }

    /// Whether to read the project's `.emelex.toml`, as is done by default.
    pub fn project_config(self, enabled: bool) -> Self {
        Self { ignores_project: !enabled, ..self }
    }

    /// Where to run models.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// How many threads the processor computes with.
    pub fn threads(self, threads: NonZeroUsize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// A mirror of the Hub. It never gets the stored token.
    pub fn hub_endpoint(mut self, endpoint: impl Into<String>) -> Self {
        self.hub.endpoint = endpoint.into();
        self
    }

    /// Credentials to use instead of the stored token.
    pub fn hub_credentials(mut self, credentials: HubCredentials) -> Self {
        self.hub.credentials = Some(credentials);
        self
    }

    /// A Hugging Face cache, from which downloads copy the files that it has.
    pub fn hub_cache(mut self, folder: impl Into<PathBuf>) -> Self {
        self.hub.cache = Some(folder.into());
        self
    }

    /// Whether to refuse all use of the Hub, of arXiv and of package channels.
    pub fn offline(self, is_offline: bool) -> Self {
        Self { is_offline, ..self }
    }

    /// Reads the settings. It writes nothing, and opens neither the device nor the network.
    pub fn build(self) -> Result<Emelex> {
        let from_environment =
            || env::var_os("EMELEX_HOME").filter(|home| !home.is_empty()).map(PathBuf::from);
        let home = self
            .home
            .or_else(from_environment)
            .or_else(|| Some(env::home_dir()?.join(".emelex")))
            .ok_or(Error::NoHome)?;
        let home =
            std::path::absolute(&home).map_err(|cause| Error::Folder { path: home, cause })?;
        let directory = folder(self.directory.as_deref().unwrap_or(Path::new(".")))?;
        let project_file =
            if self.ignores_project { None } else { config::find_project_file(&directory) };

        let (config, stored_credentials) = Config::load(&home, project_file.as_deref())?;
        let hub = HubSettings {
            stored_credentials,
            retries: config.hub.retries.unwrap_or(self.hub.retries),
            stall_timeout: config
                .hub
                .stall_seconds
                .map_or(self.hub.stall_timeout, Duration::from_secs),
            ..self.hub
        };
        Ok(Emelex(Arc::new(Shared {
            home,
            directory,
            project_file,
            config,
            hub,
            is_offline: self.is_offline,
            device: self.device,
            threads: self.threads,
            hardware: OnceLock::new(),
        })))
    }
}

fn folder(path: &Path) -> Result<PathBuf> {
    let canonical = path.canonicalize().and_then(|path| {
        if path.is_dir() { Ok(path) } else { Err(io::ErrorKind::NotADirectory.into()) }
    });
    canonical.map_err(|cause| Error::Folder { path: path.into(), cause })
}
