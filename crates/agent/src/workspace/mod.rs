//! The folder that an agent works in, and how paths are kept from leaving it unnoticed.
//!
//! A path is first resolved to a [`Place`], which has no link and no `..` in it. That is what is
//! judged and shown. It is then opened name by name without following links, so whatever is
//! swapped in between fails rather than leads elsewhere.

mod files;
mod undo;

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

pub(crate) use self::undo::Change;
pub use self::undo::Undone;
use crate::{Access, Attended, Policy, Verdict, is_likely_secret};

/// An open folder, and the policy of the tools that work in it.
pub struct Workspace {
    path: PathBuf,
    root: File,
    pub(crate) policy: Arc<dyn Policy>,
    secret_folders: Vec<PathBuf>,
    changes: Mutex<Vec<Change>>,
    seen: Mutex<HashSet<PathBuf>>,
}

/// Where a path really leads. Nothing need be there yet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Place {
    /// The absolute path, without links.
    pub path: PathBuf,
    /// Whether it is in the workspace.
    pub is_inside: bool,
    /// Whether it probably holds credentials.
    pub is_secret: bool,
    /// What the model and the user are shown: the path from the workspace, if it is inside.
    pub label: String,
}

impl Workspace {
    /// Opens a folder under the [`Attended`] policy.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref().canonicalize()?;
        let root = File::open(path.join("."))?;
        let (policy, changes) = (Arc::new(Attended), Mutex::default());
        Ok(Self { path, root, policy, secret_folders: Vec::new(), changes, seen: Mutex::default() })
    }

    /// Replaces the policy.
    #[must_use]
    pub fn policy(self, policy: Arc<dyn Policy>) -> Self {
        Self { policy, ..self }
    }

    /// Treats all in a folder as a likely secret, whatever its name.
    #[must_use]
    pub fn secret_folder(mut self, folder: &Path) -> Self {
        self.secret_folders.push(folder.canonicalize().unwrap_or_else(|_| folder.into()));
        self
    }

    /// The folder's absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What the policy says.
    pub fn judge(&self, access: Access<'_>) -> Verdict {
        self.policy.judge(access)
    }

    /// Finds where a path leads. A relative one starts at the workspace, and `~` at the user's home.
    pub fn locate(&self, path: &str) -> io::Result<Place> {
        self.check_identity()?;
        let in_home = Path::new(path).strip_prefix("~").ok().zip(std::env::home_dir());
        let spelled = in_home.map_or_else(|| self.path.join(path), |(rest, home)| home.join(rest));
        let existing = spelled.ancestors().find(|above| above.symlink_metadata().is_ok());
        let existing = existing.ok_or(io::ErrorKind::NotFound)?;
        let mut real = existing.canonicalize()?;
        for name in spelled.components().skip(existing.components().count()) {
            match name {
                std::path::Component::Normal(name) => real.push(name),
                _ => return Err(io::ErrorKind::NotFound.into()),
            }
        }
        let mut place = self.place(real);
        place.is_secret |= is_likely_secret(spelled.strip_prefix(&self.path).unwrap_or(&spelled));
        Ok(place)
    }

    /// The place of a path that is known to be absolute and without links.
    pub(crate) fn place(&self, path: PathBuf) -> Place {
        let inside = path.strip_prefix(&self.path).ok();
        let shown = inside.unwrap_or(&path);
        let is_secret = is_likely_secret(shown)
            || self.secret_folders.iter().any(|folder| path.starts_with(folder));
        let label = if shown == Path::new("") { ".".into() } else { shown.display().to_string() };
        Place { is_inside: inside.is_some(), is_secret, label, path }
    }

    /// Notes that a model has been shown a file or has written it, and says whether it had before.
    pub(crate) fn mark_seen(&self, place: &Place) -> bool {
        !self.seen.lock().unwrap_or_else(PoisonError::into_inner).insert(place.path.clone())
    }

    pub(crate) fn check_identity(&self) -> io::Result<()> {
        let identity = |found: fs::Metadata| (found.dev(), found.ino());
        if fs::metadata(&self.path).ok().map(identity) == Some(identity(self.root.metadata()?)) {
            return Ok(());
        }
        Err(io::Error::other("the workspace was moved or replaced; Emelex must be started again"))
    }
}
