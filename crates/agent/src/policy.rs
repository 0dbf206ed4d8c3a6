//! What the built-in tools may do.

use std::io;
use std::path::Path;
use std::process::Command;

use crate::{Place, Url};

/// Something that a built-in tool is about to do.
#[derive(Clone, Copy, Debug)]
pub enum Access<'a> {
    /// Read a file or list a folder. A search asks about each entry, and skips those that would
    /// need more than its starting folder did.
    Read(&'a Place),
    /// Create or change a file.
    Write(&'a Place),
    /// Run a script.
    Shell(&'a str),
    /// Fetch an address. Each redirect is asked about too.
    Web(&'a Url),
}

/// A policy's answer, with its reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Go ahead.
    Allow,
    /// Ask the approver.
    Ask(String),
    /// Refuse, whatever the approver would say.
    Deny(String),
}

/// Confines the built-in tools.
pub trait Policy: Send + Sync {
    /// Whether a tool may do this.
    fn judge(&self, access: Access<'_>) -> Verdict;

    /// The command that runs `script`. The tool then sets its streams and, if it has none, its
    /// folder, and removes inherited secrets from its environment.
    fn shell(&self, script: &str, _workspace: &Path) -> io::Result<Command> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", script]);
        Ok(command)
    }
}

/// Allows ordinary reads in the workspace, and asks about everything else.
#[derive(Clone, Copy, Debug)]
pub struct Attended;

impl Policy for Attended {
    fn judge(&self, access: Access<'_>) -> Verdict {
        Verdict::Ask(String::from(match access {
            Access::Read(place) if place.is_secret => "reads a likely secret",
            Access::Read(place) if !place.is_inside => "reads outside the workspace",
            Access::Read(_) => return Verdict::Allow,
            Access::Write(place) if !place.is_inside => "changes a file outside the workspace",
            Access::Write(place) if place.is_secret => "reads and changes a likely secret",
            Access::Write(_) => "changes a file",
            Access::Shell(_) => "runs a command on this machine",
            Access::Web(_) => "sends a request over the network",
        }))
    }
}
