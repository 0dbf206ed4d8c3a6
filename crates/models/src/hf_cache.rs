//! The layout of the Hugging Face cache, which Emelex reads and never changes.
//!
//! `models--NAMESPACE--REPO` holds `blobs/HASH`, links to them in `snapshots/COMMIT/`, and `refs/main`.

use std::fs;
use std::path::{Path, PathBuf};

use crate::file_names::is_plain_name;

const PREFIX: &str = "models--";
const SNAPSHOTS: &str = "snapshots";

/// The folder of `repo`, in whatever case it was written.
pub(crate) fn repository(cache: &Path, repo: &str) -> Option<PathBuf> {
    let name = format!("{PREFIX}{}", repo.replace('/', "--"));
    let mut entries = fs::read_dir(cache).ok()?.flatten();
    entries.find(|entry| entry.file_name().eq_ignore_ascii_case(&name)).map(|entry| entry.path())
}

/// Where a file may be. On a file system without links there are no blobs.
pub(crate) fn places(
    repository: &Path,
    commit: &str,
    path: &str,
    hash: &str,
) -> impl Iterator<Item = PathBuf> {
    let blob = is_plain_name(hash).then(|| repository.join("blobs").join(hash));
    let is_inside = path.split('/').all(is_plain_name);
    blob.into_iter().chain(is_inside.then(|| repository.join(SNAPSHOTS).join(commit).join(path)))
}

/// If `folder` is a repository's, the snapshot of its main branch, or else its only one.
pub(crate) fn main_snapshot(folder: &Path) -> Option<PathBuf> {
    repo_name(folder)?;
    let snapshots = folder.join(SNAPSHOTS);
    match fs::read_to_string(folder.join("refs/main")) {
        Ok(commit) => is_plain_name(commit.trim()).then(|| snapshots.join(commit.trim())),
        Err(_) => match &fs::read_dir(snapshots).ok()?.flatten().collect::<Vec<_>>()[..] {
            [only] => Some(only.path()),
            _ => None,
        },
    }
}

/// If `folder` is a snapshot, the name of its repository without the namespace.
pub(crate) fn snapshot_name(folder: &Path) -> Option<&str> {
    repo_name(folder.parent().filter(|parent| parent.ends_with(SNAPSHOTS))?.parent()?)
}

fn repo_name(folder: &Path) -> Option<&str> {
    folder.file_name()?.to_str()?.strip_prefix(PREFIX)?.rsplit("--").next()
}
