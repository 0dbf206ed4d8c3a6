//! What may be read and written.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{env, fmt, fs, io};

use serde::{Deserialize, Serialize};

use crate::Folder;

/// Where the host keeps its sockets, and other programs their temporary files.
const SHARED_FOLDERS: [&str; 3] = ["/run", "/tmp", "/var/tmp"];
/// What systems keep under `/run` that programs cannot do without.
const SYSTEM_FOLDERS: [&str; 2] = ["/run/current-system", "/run/opengl-driver"];
const SYSTEM_SECRETS: [&str; 4] = ["/etc/munge", "/etc/shadow", "/etc/ssh", "/etc/ssl/private"];
const HOME_SECRETS: &str = ".aws .azure .bash_history .cache/huggingface/stored_tokens \
    .cache/huggingface/token .cargo/credentials .cargo/credentials.toml .claude .claude.json .codex \
    .config/chromium .config/gcloud .config/gh .config/git/credentials .config/google-chrome \
    .config/rclone .docker .emelex .gemini .git-credentials .globus .gnupg .huggingface .kube \
    .local/share/keyrings .mozilla .netrc .npmrc .password-store .pgpass .pypirc .ssh .Xauthority \
    .zsh_history Library/Cookies Library/Keychains";
/// Installed libraries hold certificates and samples that look like secrets, and break without them.
const LIBRARY_MARKS: [&str; 2] = ["pyvenv.cfg", "conda-meta"];
/// The search for secrets goes breadth first and stops here, since results can be millions of files.
const MAX_SEARCHED_ENTRIES: usize = 200_000;

/// How much an agent may do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// It changes nothing but its temporary folder.
    ReadOnly,
    /// It changes the workspace.
    #[default]
    WorkspaceWrite,
    /// It is not confined.
    DangerFullAccess,
}

/// What may be done with a path and all beneath it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Nothing.
    Hidden,
    /// Reading.
    ReadOnly,
    /// Reading and writing.
    Writable,
}

/// The rules for one workspace. The rule for the longest path wins.
#[derive(Clone, Debug)]
pub struct Sandbox {
    mode: Mode,
    workspace: PathBuf,
    pub(crate) rules: BTreeMap<PathBuf, Access>,
    pub(crate) has_network: bool,
    pub(crate) withheld_variables: Vec<OsString>,
}

impl Sandbox {
    /// The system can be read, but for well-known secrets. There is no network.
    pub fn new(mode: Mode, workspace: &Path) -> Self {
        let mut sandbox = Self {
            mode,
            workspace: canonical(workspace),
            rules: BTreeMap::new(),
            has_network: false,
            withheld_variables: Vec::new(),
        };
        let home = env::home_dir().unwrap_or_default();
        let secrets = HOME_SECRETS.split_whitespace().map(|name| home.join(name));
        let fixed = SHARED_FOLDERS.into_iter().chain(SYSTEM_SECRETS).map(PathBuf::from);
        for path in secrets.chain(fixed).filter(|path| path.is_absolute()) {
            sandbox.set(&path, Access::Hidden);
        }
        sandbox.rules.extend(SYSTEM_FOLDERS.map(|path| (path.into(), Access::ReadOnly)));
        let access = if mode == Mode::ReadOnly { Access::ReadOnly } else { Access::Writable };
        sandbox.set(workspace, access);
        sandbox.set(&workspace.join(".git"), Access::ReadOnly);
        sandbox
    }

    /// Adds a rule.
    pub fn set(&mut self, path: &Path, access: Access) {
        let path = canonical(path);
        if access != Access::Writable {
            // A folder with a rule of its own cannot be renamed, which would carry `path` out of its rule.
            for folder in path.ancestors().skip(1) {
                if self.access(folder) == Access::Writable {
                    self.rules.insert(folder.into(), Access::Writable);
                }
            }
        }
        self.rules.insert(path, access);
    }

    /// Opens or closes the network.
    pub fn set_network(&mut self, has_network: bool) {
        self.has_network = has_network;
        let resolver = canonical(Path::new("/etc/resolv.conf"));
        if has_network && self.access(&resolver) == Access::Hidden {
            self.set(&resolver, Access::ReadOnly);
        }
    }

    /// Keeps these environment variables from every command, confined or not.
    pub fn withhold(&mut self, variables: impl IntoIterator<Item = OsString>) {
        self.withheld_variables.extend(variables);
    }

    /// Lets the variables through again whose names start with one of `prefixes`.
    pub fn release(&mut self, prefixes: &[&str]) {
        self.withheld_variables
            .retain(|name| !prefixes.iter().any(|it| name.to_string_lossy().starts_with(it)));
    }

    /// Hides what `is_secret` picks in the workspace, and protects the repositories nested in it.
    pub fn hide_secrets(&mut self, is_secret: impl Fn(&Path) -> bool) {
        let mut folders = VecDeque::from([self.workspace.clone()]);
        let mut budget = if self.is_confined() { MAX_SEARCHED_ENTRIES } else { 0 };
        while let Some(folder) = folders.pop_front().filter(|_| budget > 0) {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten().take(budget) {
                budget -= 1;
                let (path, Ok(kind)) = (entry.path(), entry.file_type()) else { continue };
                let is_library = || {
                    entry.file_name() == "node_modules"
                        || LIBRARY_MARKS.iter().any(|mark| path.join(mark).exists())
                };
                if kind.is_symlink() || self.rules.get(&path) == Some(&Access::Hidden) {
                } else if entry.file_name() == ".git" {
                    self.set(&path, Access::ReadOnly);
                } else if kind.is_dir() && is_library() {
                } else if is_secret(path.strip_prefix(&self.workspace).unwrap_or(&path)) {
                    self.set(&path, Access::Hidden);
                } else if kind.is_dir() {
                    folders.push_back(path);
                }
            }
        }
    }

    /// What may be done with a path that has no links in it.
    pub fn access(&self, path: &Path) -> Access {
        if !self.is_confined() {
            return Access::Writable;
        }
        let rule = path.ancestors().find_map(|folder| self.rules.get(folder));
        rule.copied().unwrap_or(Access::ReadOnly)
    }

    /// Finds a file that the agent named, for the supervisor to read on its behalf.
    pub fn locate(&self, path: &Path) -> io::Result<(Folder, PathBuf)> {
        let path = canonical(&self.workspace.join(path));
        let folder = Folder::open(path.parent().unwrap_or(&path))?;
        let name = PathBuf::from(path.file_name().unwrap_or_default());
        if self.access(&folder.path().join(&name)) == Access::Hidden {
            return Err(io::Error::other(format!("{} is outside the sandbox", path.display())));
        }
        Ok((folder, name))
    }

    /// The mode that this was made with.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Whether any rule applies.
    pub fn is_confined(&self) -> bool {
        self.mode != Mode::DangerFullAccess
    }

    /// Whether commands and tools reach the network.
    pub fn has_network(&self) -> bool {
        self.has_network || !self.is_confined()
    }

    /// The folder that the agent works in.
    pub fn workspace(&self) -> &Path {
        &self.workspace
    }

    /// The paths that have this rule.
    pub fn paths(&self, access: Access) -> impl Iterator<Item = &Path> {
        self.rules.iter().filter(move |rule| *rule.1 == access).map(|rule| rule.0.as_path())
    }

    /// The same rules, not enforced.
    pub fn unconfined(&self) -> Self {
        Self { mode: Mode::DangerFullAccess, ..self.clone() }
    }

    /// `PATH` without the folders in which the agent could plant a program, such as an active
    /// virtual environment in the workspace.
    pub fn trusted_path(&self) -> OsString {
        let is_trusted = |folder: &PathBuf| {
            let is_beyond_reach = |path: &Path| self.access(path) != Access::Writable;
            !self.is_confined()
                || folder.is_absolute()
                    && is_beyond_reach(folder)
                    && is_beyond_reach(&canonical(folder))
        };
        let path = env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
        env::join_paths(env::split_paths(&path).filter(is_trusted)).unwrap_or_default()
    }

    /// Finds a program for the supervisor to run unconfined.
    pub fn find_program(&self, name: &str) -> Option<PathBuf> {
        env::split_paths(&self.trusted_path()).map(|folder| folder.join(name)).find(|path| {
            fs::metadata(path).is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
        })
    }
}

/// Resolves the links in as much of `path` as exists.
fn canonical(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => canonical(parent).join(name),
        _ => path.into(),
    })
}

impl Mode {
    const NAMES: [(Self, &str); 3] = [
        (Self::ReadOnly, "read-only"),
        (Self::WorkspaceWrite, "workspace-write"),
        (Self::DangerFullAccess, "danger-full-access"),
    ];
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for Mode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found = Self::NAMES.into_iter().find(|(_, name)| *name == text);
        found.map(|(mode, _)| mode).ok_or("choose read-only, workspace-write or danger-full-access")
    }
}
