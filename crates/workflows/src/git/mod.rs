//! The user's own `git`, run so that it starts nothing of the repository's or the agent's.

mod checkpoint;

use std::ffi::OsStr;
use std::io::{Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use emelex_sandbox::{Access, Folder, Sandbox};

pub use self::checkpoint::{Checkpoint, LeftOut};
use crate::{Error, Result};

const SETTINGS: [&str; 4] =
    ["core.hooksPath=/dev/null", "core.fsmonitor=false", "gc.auto=0", "core.splitIndex=false"];
/// A run that was started from a hook or an alias inherits these.
const REDIRECTIONS: [&str; 4] = ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"];

/// The repository that encloses a workspace.
#[derive(Clone, Debug)]
pub struct Repository {
    program: PathBuf,
    root: PathBuf,
    git_folder: PathBuf,
    workspace: PathBuf,
}

impl Repository {
    /// Finds the repository around a sandbox's workspace, or makes one there if `may_create`.
    pub fn open(sandbox: &Sandbox, may_create: bool) -> Result<Self> {
        let missing = || Error::Git("it is not on PATH; install it".into());
        let (program, workspace) =
            (sandbox.find_program("git").ok_or_else(missing)?, sandbox.workspace());
        let git = |arguments: &[&str]| {
            run(command(&program).arg("-C").arg(workspace).args(arguments), b"")
        };
        let find = || git(&["rev-parse", "--show-toplevel", "--absolute-git-dir"]);
        let places = match find() {
            Err(Error::Git(problem)) if problem.contains("not a git repository (or any") => {
                if !may_create {
                    return Err(Error::NoRepository(workspace.into()));
                }
                git(&["init", "--quiet"]).and_then(|_| find())?
            }
            places => places?,
        };
        let mut places =
            places.split(|byte| *byte == b'\n').map(|line| PathBuf::from(OsStr::from_bytes(line)));
        let (root, git_folder) =
            (places.next().unwrap_or_default(), places.next().unwrap_or_default());
        Ok(Self { program, root, git_folder, workspace: workspace.into() })
    }

    pub(crate) fn git_folder(&self) -> &Path {
        &self.git_folder
    }

    /// Lets the agent read the repository, unless its settings hold a password.
    pub(crate) fn show_in(&self, sandbox: &mut Sandbox) {
        if sandbox.access(&self.root) == Access::Hidden {
            sandbox.set(&self.root, Access::ReadOnly);
        }
        sandbox.set(&self.git_folder, Access::ReadOnly);
        let settings = self.text(&["config", "--local", "--list"]).unwrap_or_default();
        let has_password = |line: &str| {
            let address = line
                .split_once("://")
                .map_or("", |(_, rest)| rest.split('/').next().unwrap_or(rest));
            line.contains("extraheader") || line.contains("=http") && address.contains('@')
        };
        if settings.lines().any(has_password) {
            sandbox.set(&self.git_folder.join("config"), Access::Hidden);
        }
    }

    /// Refuses a `.git` that has appeared in a workspace that was a subfolder, as when a run is killed
    /// before it can disarm one.
    pub(crate) fn vouch(&self, records: &Folder) -> Result<()> {
        const MARK: &str = "is-subfolder";
        match (self.workspace == self.root, records.dir().exists(MARK)) {
            (true, true) => Err(Error::NewRepository {
                git: self.root.join(".git"),
                mark: records.path().join(MARK),
            }),
            (false, false) => Ok(records.write(MARK, "")?),
            _ => Ok(()),
        }
    }

    /// Renames a `.git` that the agent has made in a subfolder, whose settings the next `git` would obey.
    pub(crate) fn disarm_nested(&self) -> Result<bool> {
        let nested = self.workspace.join(".git");
        let exists = self.workspace != self.root && nested.symlink_metadata().is_ok();
        if exists {
            let aside = tempfile::Builder::new()
                .prefix("git-made-by-agent-")
                .tempdir_in(&self.workspace)?;
            std::fs::rename(nested, aside.keep().join("git"))?;
        }
        Ok(exists)
    }

    /// The last commit that changed a file of the workspace, if the file is still as committed.
    pub(crate) fn commit_of(&self, path: &Path) -> Option<String> {
        let ask = |arguments: &[&str]| {
            run(self.command().args(arguments).arg("--").arg(self.workspace.join(path)), b"").ok()
        };
        ask(&["status", "--porcelain", "--ignored", "--ignore-submodules=all"])
            .filter(Vec::is_empty)?;
        let commit = ask(&["log", "--no-show-signature", "-1", "--format=%H"])?;
        Some(String::from_utf8_lossy(&commit).trim().to_owned()).filter(|commit| !commit.is_empty())
    }

    /// The workspace's files, tracked or not, and with `with_ignored` ignored ones too.
    pub(crate) fn files(&self, with_ignored: bool) -> Result<Vec<PathBuf>> {
        let mut command = self.command();
        command.arg("-C").arg(&self.workspace).args(["ls-files", "-z", "--cached", "--others"]);
        let listing = run(command.args((!with_ignored).then_some("--exclude-standard")), b"")?;
        Ok(records(&listing).map(|path| OsStr::from_bytes(path).into()).collect())
    }

    fn text(&self, arguments: &[&str]) -> Result<String> {
        Ok(String::from_utf8_lossy(&run(self.command().args(arguments), b"")?).trim().into())
    }

    fn command(&self) -> Command {
        let mut command = command(&self.program);
        command
            .arg("-C")
            .arg(&self.root)
            .env("GIT_DIR", &self.git_folder)
            .env("GIT_WORK_TREE", &self.root);
        command
    }
}

/// In a process group of its own, git finishes and leaves no lock when the supervisor is killed.
pub(crate) fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.args(SETTINGS.into_iter().flat_map(|setting| ["-c", setting]));
    command.args(["--literal-pathspecs", "--no-optional-locks"]).env("LC_ALL", "C");
    for name in REDIRECTIONS {
        command.env_remove(name);
    }
    command.current_dir("/").process_group(0);
    command
}

pub(crate) fn run(command: &mut Command, input: &[u8]) -> Result<Vec<u8>> {
    let mut file = tempfile::tempfile()?;
    file.write_all(input).and_then(|()| file.rewind())?;
    let output = command.stdin(file).output().map_err(|error| Error::Git(error.to_string()))?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    Err(Error::Git(String::from_utf8_lossy(&output.stderr).trim().into()))
}

fn records(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split(|byte| *byte == 0).filter(|record| !record.is_empty())
}
