//! Where an agent works: its sandbox, with a private folder beside it.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs};

use emelex_agent::{
    Access as Asked, Cancel, Policy, Verdict, drop_secret_variables, is_likely_secret,
};
use emelex_sandbox::{Access, Folder, Mode, Sandbox, process};
use tempfile::TempDir;

use crate::{Error, Result};

/// Checks and post-processing are quick. Longer work belongs in a job.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// The user's settings for the sandbox.
#[derive(Clone, Debug, Default)]
pub struct Confinement {
    /// How much the agent may do.
    pub mode: Mode,
    /// Further folders that it may change.
    pub writable_roots: Vec<PathBuf>,
    /// Whether it reaches the network.
    pub network: bool,
}

/// A sandbox that an agent's tools obey. Clones share the private folder.
#[derive(Clone, Debug)]
pub struct Site {
    /// The rules.
    pub sandbox: Sandbox,
    private: Arc<TempDir>,
    private_path: PathBuf,
}

impl Confinement {
    /// The rules for a workspace, with the Emelex home hidden.
    pub fn sandbox(&self, workspace: &Path, home: &Path) -> Sandbox {
        let mut sandbox = Sandbox::new(self.mode, workspace);
        for root in self.writable_roots.iter().filter(|_| self.mode != Mode::ReadOnly) {
            sandbox.set(root, Access::Writable);
        }
        sandbox.set(home, Access::Hidden);
        sandbox.set_network(self.network);
        let mut probe = Command::new("");
        drop_secret_variables(&mut probe);
        sandbox.withhold(probe.get_envs().map(|(name, _)| name.to_owned()));
        sandbox
    }
}

impl Site {
    /// Sets up the rules, and hides the likely secrets that the workspace has now.
    pub fn open(confinement: &Confinement, workspace: &Path, home: &Path) -> Result<Self> {
        let mut sandbox = confinement.sandbox(workspace, home);
        let workspace = sandbox.workspace().to_owned();
        let user_home = env::home_dir().and_then(|home| home.canonicalize().ok());
        if confinement.mode == Mode::WorkspaceWrite
            && user_home.is_some_and(|it| it.starts_with(&workspace))
        {
            return Err(Error::WideWorkspace(workspace));
        }
        sandbox.hide_secrets(|path| is_secret(&workspace, path));
        let private = Arc::new(TempDir::with_prefix("emelex-")?);
        let mut site = Self { sandbox, private_path: private.path().canonicalize()?, private };
        for (folder, access) in [
            (site.programs(), Access::ReadOnly),
            (site.requests(), Access::Writable),
            (site.temporary(), Access::Writable),
        ] {
            fs::create_dir(&folder)?;
            site.sandbox.set(&folder, access);
        }
        Ok(site)
    }

    /// Fails where commands cannot be confined.
    pub fn probe(&self) -> Result<()> {
        Ok(self.sandbox.probe(&self.temporary())?)
    }

    /// A folder of the supervisor's own, which lasts as long as the site.
    pub(crate) fn private(&self) -> &Path {
        self.private.path()
    }

    /// The stand-ins that lead the agent's `PATH`.
    pub(crate) fn programs(&self) -> PathBuf {
        self.private_path.join("bin")
    }

    /// Where the stand-ins leave their requests.
    pub(crate) fn requests(&self) -> PathBuf {
        self.private_path.join("requests")
    }

    pub(crate) fn temporary(&self) -> PathBuf {
        self.private_path.join("tmp")
    }

    /// Puts the stand-ins first on a command's `PATH`, and then `preferred`.
    pub(crate) fn lead_path(&self, command: &mut Command, preferred: Option<OsString>) {
        let inherited = env::var_os("PATH").unwrap_or(self.sandbox.trusted_path());
        let rest = preferred.iter().chain([&inherited]).flat_map(env::split_paths);
        let path = env::join_paths([self.programs()].into_iter().chain(rest));
        command.env("PATH", path.unwrap_or(inherited.clone()));
    }

    /// Runs a script in the sandbox. Gives whether it succeeded, and the end of its output.
    pub(crate) fn run(&self, script: &str, cancel: &Cancel) -> Result<(bool, String)> {
        let mut output = tempfile::NamedTempFile::new_in(self.private())?;
        let mut command = self.bash(script);
        command.env("PYTHONDONTWRITEBYTECODE", "1").stdin(Stdio::null());
        command.stdout(output.as_file().try_clone()?).stderr(output.as_file().try_clone()?);
        let start = Instant::now();
        let gives_up = || cancel.is_cancelled() || start.elapsed() > COMMAND_TIMEOUT;
        let status = process::wait(&mut process::tether(&mut command).spawn()?, gives_up)?;
        match status {
            None if cancel.is_cancelled() => return Err(Error::Cancelled),
            None => write!(output, "\n[stopped after 30 minutes]")?,
            Some(status) if !status.success() => write!(output, "[{status}]")?,
            Some(_) => {}
        }
        let name = output.path().file_name().unwrap_or_default();
        Ok((
            status.is_some_and(|it| it.success()),
            Folder::open(self.private())?.tail(name, 20, 1500),
        ))
    }

    fn bash(&self, script: &str) -> Command {
        let mut command = self.sandbox.command("bash", &self.temporary());
        command.args(["-c", script]);
        command
    }

    /// The search for secrets covers the workspace. Elsewhere the tools go by a file's name.
    fn is_stray_secret(&self, path: &Path) -> bool {
        let opened =
            self.sandbox.paths(Access::ReadOnly).chain(self.sandbox.paths(Access::Writable));
        let root = opened.filter(|root| path.starts_with(root)).last().unwrap_or(Path::new("/"));
        is_secret(root, path.strip_prefix(root).unwrap_or(path))
    }
}

impl Policy for Site {
    fn judge(&self, asked: Asked<'_>) -> Verdict {
        let access = |path| self.sandbox.access(path);
        Verdict::Deny(String::from(match asked {
            _ if !self.sandbox.is_confined() => return Verdict::Allow,
            Asked::Read(place) | Asked::Write(place)
                if access(&place.path) == Access::Hidden
                    || !place.is_inside && self.is_stray_secret(&place.path) =>
            {
                "uses a place that the sandbox hides; work in the workspace"
            }
            Asked::Write(place) if access(&place.path) != Access::Writable => {
                "changes a file that is read-only"
            }
            Asked::Web(_) if !self.sandbox.has_network() => {
                "uses the network, which the sandbox closes"
            }
            _ => return Verdict::Allow,
        }))
    }

    fn shell(&self, script: &str, _: &Path) -> io::Result<Command> {
        let mut command = self.bash(script);
        self.lead_path(&mut command, None);
        Ok(command)
    }
}

/// Whether a file is likely a secret. Tinker and LS-DYNA call their input decks `.key`.
pub(crate) fn is_secret(root: &Path, path: &Path) -> bool {
    if root.join(path).is_dir() {
        // A folder named `secrets` may be source code. One named `.ssh` makes any file in it a secret.
        return is_likely_secret(&path.join("file"));
    }
    let is_input_deck = || {
        let mut start = String::new();
        let file = Folder::open(root).and_then(|root| root.file(path));
        file.and_then(|file| file.take(4096).read_to_string(&mut start)).is_ok()
            && start.lines().filter(|line| line.trim().contains(' ')).count() > 1
            && !start.contains("-----BEGIN")
    };
    let is_key = path.extension().is_some_and(|it| it == "key")
        && !is_likely_secret(&path.with_extension("in"));
    is_likely_secret(path) && !(is_key && is_input_deck())
}
