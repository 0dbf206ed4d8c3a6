//! The flags that chats and workflows share: the package, the sandbox and the repository.

use anyhow::Result;
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use emelex::Emelex;
use emelex::workflows::{Error, Mode, Repository, Router};

use crate::terminal::Terminal;

#[derive(Args, Default)]
#[command(next_help_heading = "Workspace")]
pub struct PlaceArgs {
    /// Use this package, instead of choosing one by the request
    #[arg(long, value_name = "ID")]
    pub package: Option<String>,
    /// Confine the agent in this mode
    #[arg(long, value_name = "MODE", value_parser = mode_parser())]
    pub sandbox: Option<Mode>,
    /// Make a Git repository if the workspace is in none
    #[arg(long)]
    init_git: bool,
    /// Fail if the workspace is in no Git repository
    #[arg(long, conflicts_with = "init_git")]
    no_init_git: bool,
}

impl PlaceArgs {
    /// For a chat, which needs no repository unless a flag says so.
    pub fn open_chat(&self, emelex: &Emelex) -> Result<Router> {
        if self.init_git || self.no_init_git {
            open(emelex, self.init_git)?;
        }
        Ok(Router::new(emelex, self.package.clone(), self.sandbox)?)
    }

    /// For a workflow. Where no flag says and a repository is missing, a person is asked.
    pub fn may_init_git(&self, emelex: &Emelex, terminal: Terminal) -> Result<bool> {
        let is_open = !self.init_git && !self.no_init_git && terminal.is_attended();
        if is_open && matches!(open(emelex, false), Err(Error::NoRepository(_))) {
            let question = "Checkpoints need a Git repository. Make one here?";
            return Ok(dialoguer::Confirm::new().with_prompt(question).interact()?);
        }
        Ok(self.init_git)
    }
}

fn open(emelex: &Emelex, may_create: bool) -> Result<Repository, Error> {
    Repository::open(
        &emelex.confinement(None).sandbox(emelex.directory(), emelex.home()),
        may_create,
    )
}

pub fn mode_parser() -> impl TypedValueParser<Value = Mode> {
    PossibleValuesParser::new(["read-only", "workspace-write", "danger-full-access"])
        .try_map(|mode| mode.parse::<Mode>())
}
