//! The settings of the sandbox and of packages.

use std::path::PathBuf;

use serde::Deserialize;

use crate::workflows::Mode;

/// What an unattended agent may do.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct SandboxConfig {
    /// The mode of runs that name none.
    pub mode: Mode,
    /// Folders outside the workspace that it may change.
    pub writable_roots: Vec<PathBuf>,
    /// Whether it reaches the network.
    pub network: bool,
}

/// Where packages come from, and how one is chosen.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PackagesConfig {
    /// The address under which each package has a Git repository.
    pub channel: Option<String>,
    /// Whether the model reviews the package that keywords choose.
    pub second_opinion: bool,
}

impl SandboxConfig {
    pub(super) fn tightened_by(mut self, project: &Self, sets: impl Fn(&str) -> bool) -> Self {
        if sets("sandbox.mode") {
            self.mode = self.mode.min(project.mode);
        }
        self.network &= project.network || !sets("sandbox.network");
        self
    }
}
