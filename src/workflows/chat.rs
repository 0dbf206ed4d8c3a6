//! What an attended chat takes from the workflows: packages, and the sandbox if it is asked for.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::packages::{Choice, Packages, Routing, upgrade_memory};
use super::{Mode, Result, Site};
use crate::Emelex;
use crate::agent::{Access, Agent, Attended, Cancel, Policy, Verdict};

/// Asks as [`Attended`] does, but packages can be read freely, and what a sandbox forbids is refused.
pub struct ChatPolicy {
    packages: Packages,
    site: Option<Site>,
}

/// Chooses a package for each message of a conversation.
pub struct Router {
    emelex: Emelex,
    workspace: Option<PathBuf>,
    pinned: Option<String>,
    current: Option<String>,
    has_begun: bool,
}

impl ChatPolicy {
    /// With a mode, commands run in the sandbox, which must work here.
    pub fn new(emelex: &Emelex, mode: Option<Mode>) -> Result<Self> {
        let site = mode.map(|mode| emelex.site(Some(mode))).transpose()?;
        site.iter().try_for_each(Site::probe)?;
        Ok(Self { packages: emelex.packages(), site })
    }
}

impl Policy for ChatPolicy {
    fn judge(&self, access: Access<'_>) -> Verdict {
        match (access, self.site.as_ref().map(|site| site.judge(access))) {
            (Access::Read(place), _) if self.packages.hold(&place.path) => Verdict::Allow,
            (Access::Write(place), _) if self.packages.hold(&place.path) => {
                Verdict::Deny("changes a package, which is read-only".into())
            }
            (_, Some(refusal @ Verdict::Deny(_))) => refusal,
            _ => Attended.judge(access),
        }
    }

    fn shell(&self, script: &str, workspace: &Path) -> io::Result<Command> {
        self.site
            .as_ref()
            .map_or_else(|| Attended.shell(script, workspace), |site| site.shell(script, workspace))
    }
}

impl Router {
    /// `pinned` must be installed. In a read-only `mode`, nothing is written to the workspace.
    pub fn new(emelex: &Emelex, pinned: Option<String>, mode: Option<Mode>) -> Result<Self> {
        pinned.iter().try_for_each(|id| emelex.packages().get(id).map(drop))?;
        let workspace = (mode != Some(Mode::ReadOnly)).then(|| emelex.directory().into());
        Ok(Self { emelex: emelex.clone(), workspace, pinned, current: None, has_begun: false })
    }

    /// Tells `agent` of the package for its next message, and gives that package if it is a new one.
    pub async fn prepare(
        &mut self,
        message: &str,
        agent: &mut Agent,
        cancel: &Cancel,
    ) -> Result<Option<Choice>> {
        let (packages, routing) = (
            self.emelex.packages(),
            Routing { pinned: self.pinned.as_deref(), current: self.current.as_deref() },
        );
        let mut choice = packages.route(message, &routing)?;
        if self.emelex.config().packages.second_opinion && self.pinned.is_none() {
            choice = packages.review(choice, message, &**agent.model(), cancel).await?;
        }
        // After `/clear`, the agent has been told nothing.
        let is_first =
            !std::mem::replace(&mut self.has_begun, true) || agent.transcript().messages.is_empty();
        let choice =
            choice.filter(|choice| is_first || self.current.as_ref() != Some(&choice.package.id));
        let note = match (&choice, &self.workspace) {
            (Some(choice), workspace) => {
                self.current = Some(choice.package.id.clone());
                Some(choice.package.bring_into(workspace.as_deref())?)
            }
            (None, Some(workspace)) if is_first => upgrade_memory(workspace)?,
            (None, _) => None,
        };
        note.into_iter().for_each(|note| agent.note(note));
        Ok(choice)
    }
}
