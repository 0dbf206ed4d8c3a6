//! Unattended work: `exec`, `loop`, `reproduce` and `research`, with their jobs and packages.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use emelex::workflows::{Assistant, Kind, Source};
//!
//! # fn run(emelex: &emelex::Emelex) -> Result<(), Box<dyn std::error::Error>> {
//! let mut workflow = emelex.workflow(Kind::Loop, Source::text("Make the tests pass."))?;
//! workflow.checks.push("cargo test".into());
//! let show = Arc::new(|event| println!("{event:?}"));
//! let mut assistant = Assistant::new(emelex.provider(None, None)?, Default::default(), show)?;
//! assert!(workflow.run(&mut assistant)?.failures.is_empty());
//! # Ok(())
//! # }
//! ```

mod chat;

use std::sync::Arc;

pub use emelex_sandbox::{Mode, process};
pub use emelex_workflows::*;

pub use self::chat::{ChatPolicy, Router};
use self::jobs::Profile;
use self::packages::Packages;
use self::provider::{Builtin, External};
use crate::Emelex;
use crate::agent::{LanguageModel, Options};
use crate::config::Provider as Configured;
use crate::generation::with_defaults;
use crate::model::{LoadOptions, Snapshot};

/// Local and SLURM jobs.
pub mod jobs {
    pub use emelex_jobs::{Error, Job, JobId, Jobs, Notice, Outcome, Owner, Profile, State, TICK};
}

const PROFILE_FILE: &str = "hpc_profile.json";

impl Emelex {
    /// A workflow in the workspace, with the configured sandbox and the default HPC profile.
    pub fn workflow(&self, kind: Kind, source: Source) -> Result<Workflow> {
        let mut workflow =
            Workflow::new(kind, source, Workspace::new(self.home(), self.directory())?);
        workflow.confinement = self.confinement(None);
        workflow.profile = self.hpc_profile()?;
        workflow.second_opinion = self.config().packages.second_opinion;
        workflow.arxiv.take_if(|_| self.hub_settings().is_err());
        Ok(workflow)
    }

    /// The configured provider, or the local `model` if one is given. No model is loaded until it is needed.
    pub fn provider(
        &self,
        model: Option<Snapshot>,
        endpoint_key: Option<&str>,
    ) -> crate::Result<Box<dyn Provider>> {
        let (config, emelex) = (self.config(), self.clone());
        let mut provider = match (model, config.provider.kind, self.external()) {
            (None, _, Some(external)) => return Ok(Box::new(external)),
            (None, Configured::Endpoint, _) => {
                let endpoint: Arc<dyn LanguageModel> =
                    Arc::new(self.endpoint(endpoint_key)?.ok_or(crate::Error::NoProvider)?);
                Builtin::new(move || Ok(endpoint.clone()))
            }
            (model, ..) => {
                let configured = || {
                    let named = config.provider.model.as_deref().map(str::parse).transpose()?;
                    self.models()?.resolve(
                        named.or(config.default_model.clone()).ok_or(crate::Error::NoProvider)?,
                    )
                };
                let snapshot = model.map_or_else(configured, Ok)?;
                Builtin::new(move || {
                    Ok(Arc::new(emelex.models()?.load(&snapshot, &LoadOptions::default())?))
                })
            }
        };
        let config = config.clone();
        (provider.toolbox, provider.system_prompt) =
            (config.agent.toolbox(), config.agent.system_prompt.clone());
        provider.configure = Box::new(move |agent| {
            let agent = agent.options(with_defaults(Options::default(), &config.inference));
            let agent = agent
                .thinking(config.inference.thinking.unwrap_or_default())
                .max_steps(config.agent.max_turns);
            config
                .provider
                .reasoning_effort
                .iter()
                .fold(agent, |agent, effort| agent.variable("reasoning_effort", &**effort))
        });
        Ok(Box::new(provider))
    }

    /// The configured provider, if it is another maker's program.
    pub fn external(&self) -> Option<External> {
        let provider = self.config().provider.clone();
        Some(External {
            program: provider.kind.program()?,
            model: provider.model,
            reasoning_effort: provider.reasoning_effort,
            is_read_only: false,
        })
    }

    /// The configured sandbox, in another mode if one is given.
    pub fn confinement(&self, mode: Option<Mode>) -> Confinement {
        let sandbox = self.config().sandbox.clone();
        Confinement {
            mode: mode.unwrap_or(sandbox.mode),
            writable_roots: sandbox.writable_roots,
            network: sandbox.network,
        }
    }

    /// The workspace under that sandbox, from which every package can be read.
    pub fn site(&self, mode: Option<Mode>) -> Result<Site> {
        let mut site = Site::open(&self.confinement(mode), self.directory(), self.home())?;
        self.packages().show_in(&mut site);
        Ok(site)
    }

    /// The packages in this home.
    pub fn packages(&self) -> Packages {
        Packages::new(self.home())
    }

    /// Where packages are fetched from, unless Emelex is offline.
    pub fn package_channel(&self) -> Option<&str> {
        let channel =
            self.config().packages.channel.as_deref().unwrap_or(packages::DEFAULT_CHANNEL);
        (self.hub_settings().is_ok() || channel.starts_with("file://")).then_some(channel)
    }

    /// The profile for runs that name none.
    pub fn hpc_profile(&self) -> Result<Option<Profile>> {
        let path = self.home().join(PROFILE_FILE);
        Ok(path.exists().then(|| Profile::read(&path)).transpose()?)
    }

    /// Sets or clears [`Self::hpc_profile`].
    pub fn store_hpc_profile(&self, profile: Option<&Profile>) -> Result<()> {
        let home = emelex_sandbox::Folder::create(self.home())?;
        match profile {
            Some(profile) => home.write(PROFILE_FILE, emelex_jobs::json::text(profile)?)?,
            None if home.dir().exists(PROFILE_FILE) => home.dir().remove_file(PROFILE_FILE)?,
            None => {}
        }
        Ok(())
    }
}
