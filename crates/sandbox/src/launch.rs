//! The words that put a command in the sandbox.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::{Command, Stdio};

use crate::{Access, Sandbox, seatbelt};

/// A site's settings for Open MPI may name interfaces that the sandbox does not have.
const LOOPBACK_SETTINGS: [&str; 2] = ["OMPI_MCA_oob_tcp_if_include", "OMPI_MCA_btl_tcp_if_include"];

/// How long a confined command may live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// It ends with the thread that started it, and takes its children along.
    Attached,
    /// It outlives the supervisor. The caller gives it a session without a terminal.
    Detached,
}

/// Commands cannot be confined on this machine.
#[derive(Debug, thiserror::Error)]
#[error(
    "commands cannot be confined here ({0}); on Linux, install bubblewrap and allow user namespaces, \
    or run unconfined with `emelex agent --bypass-sandbox` or `--sandbox danger-full-access`"
)]
pub struct Unavailable(String);

impl Sandbox {
    /// Names the private temporary folder of a launched command. Without it, one is made in memory.
    pub const TEMPORARY_FOLDER_VARIABLE: &str = "EMELEX_TMPDIR";

    /// The words to put before a command's own.
    pub fn launcher(&self, lifetime: Lifetime) -> Vec<OsString> {
        let mut words = vec![OsString::from("/usr/bin/env")];
        words.extend(self.withheld_variables.iter().flat_map(|name| ["-u".into(), name.clone()]));
        if !self.is_confined() {
        } else if cfg!(target_os = "macos") {
            words.extend(seatbelt::launcher(self));
        } else {
            words.extend(self.bubblewrap(lifetime));
        }
        words
    }

    /// A confined command that starts in the workspace, and whose temporary files go to `temporary`.
    pub fn command(&self, program: impl AsRef<OsStr>, temporary: &Path) -> Command {
        let launcher = self.launcher(Lifetime::Attached);
        let mut command = Command::new(&launcher[0]);
        // An empty entry in LD_LIBRARY_PATH would load the agent's libraries into the launcher.
        let starts_outside = self.is_confined() && !cfg!(target_os = "macos");
        command.current_dir(if starts_outside { Path::new("/") } else { self.workspace() });
        command.args(&launcher[1..]).arg(program);
        command.env(Self::TEMPORARY_FOLDER_VARIABLE, temporary).env("TMPDIR", temporary);
        command
    }

    /// Runs a command that does nothing, to learn whether confinement works here.
    pub fn probe(&self, temporary: &Path) -> Result<(), Unavailable> {
        if !self.is_confined() {
            return Ok(());
        }
        match self.command("true", temporary).stdin(Stdio::null()).output() {
            Ok(output) if output.status.success() => Ok(()),
            Ok(output) => Err(Unavailable(String::from_utf8_lossy(&output.stderr).trim().into())),
            Err(error) => Err(Unavailable(error.to_string())),
        }
    }

    fn bubblewrap(&self, lifetime: Lifetime) -> Vec<OsString> {
        let bash = self.find_program("bash").unwrap_or_else(|| "/bin/bash".into());
        // With -p, bash reads no start-up file and imports no function, yet passes both on.
        let mut words = vec![bash.into_os_string()];
        words.extend(["-pc", include_str!("bubblewrap.bash"), "sandbox"].map(Into::into));
        let mut add = |rule: &str, value: &OsStr| words.extend([rule.into(), value.into()]);
        add("trust", &self.trusted_path());
        if !self.has_network {
            add("flag", "--unshare-net".as_ref());
            for word in LOOPBACK_SETTINGS.into_iter().flat_map(|name| ["--setenv", name, "lo"]) {
                add("flag", word.as_ref());
            }
        }
        if lifetime == Lifetime::Attached {
            add("flag", "--die-with-parent".as_ref());
            add("flag", "--new-session".as_ref());
            add("flag", "--chdir".as_ref());
            add("flag", self.workspace().as_os_str());
        }
        for (path, access) in &self.rules {
            let rule = match access {
                Access::Hidden => "hide",
                Access::ReadOnly => "read",
                Access::Writable => "write",
            };
            add(rule, path.as_os_str());
        }
        words.push("--".into());
        words
    }
}
