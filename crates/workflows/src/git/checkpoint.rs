//! Commits made beside the user's index, which keeps whatever they had staged.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::{Repository, records, run};
use crate::packages::LINK;
use crate::site::is_secret;
use crate::{Error, Result};

const MAX_FILE_BYTES: u64 = 20_000_000;
const UNFINISHED_OPERATIONS: [&str; 5] =
    ["MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply"];
const UPDATE_INDEX: [&str; 6] = ["update-index", "--add", "--remove", "--replace", "-z", "--stdin"];

/// A commit of what a run changed.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Checkpoint {
    /// Its hash, unless there was nothing to commit.
    pub commit: Option<String>,
    /// The changed files that are not in it.
    pub left_out: Vec<LeftOut>,
}

/// A file that was not saved.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct LeftOut {
    /// Its path from the repository's root.
    pub path: String,
    /// Why.
    pub reason: &'static str,
}

impl Repository {
    /// Saves all uncommitted work under `reference`, and gives the paths that had any.
    pub(crate) fn save_work(&self, reference: &str) -> Result<(BTreeSet<String>, Checkpoint)> {
        let mut changed = self.changed()?;
        // Nothing else is writing yet, so these were left by a run that was killed.
        changed
            .retain(|path| !(is_draft(path) && std::fs::remove_file(self.root.join(path)).is_ok()));
        let names = changed.iter().map(|path| path.to_string_lossy().into()).collect();
        let (paths, mut left_out) = self.sift(changed, &BTreeSet::new());
        left_out.extend(self.submodules()?);
        let commit =
            self.commit(&paths, self.head().as_deref(), "Uncommitted work before an Emelex run")?;
        if let Some(commit) = &commit {
            self.text(&["update-ref", reference, commit, ""])?;
        }
        Ok((names, Checkpoint { commit, left_out }))
    }

    /// Commits every change but those to the files in `users`.
    pub(crate) fn checkpoint(&self, message: &str, users: &BTreeSet<String>) -> Result<Checkpoint> {
        if UNFINISHED_OPERATIONS.iter().any(|name| self.git_folder.join(name).exists()) {
            return Err(Error::Git("a merge or a rebase is under way".into()));
        }
        let ((paths, left_out), head) = (self.sift(self.changed()?, users), self.head());
        let commit = self.commit(&paths, head.as_deref(), message)?;
        if let Some(commit) = &commit {
            self.text(&[
                "update-ref",
                "-m",
                message,
                "HEAD",
                commit,
                head.as_deref().unwrap_or(""),
            ])?;
        }
        if !paths.is_empty() {
            run(self.command().args(UPDATE_INDEX), &joined(&paths))?;
        }
        Ok(Checkpoint { commit, left_out })
    }

    /// A path of the workspace, as a path from the repository's root.
    pub(crate) fn name_of(&self, path: &str) -> String {
        self.workspace
            .strip_prefix(&self.root)
            .unwrap_or(Path::new(""))
            .join(path)
            .to_string_lossy()
            .into()
    }

    fn head(&self) -> Option<String> {
        self.text(&["rev-parse", "--quiet", "--verify", "HEAD"]).ok()
    }

    fn changed(&self) -> Result<Vec<PathBuf>> {
        let flags = [
            "--porcelain",
            "-z",
            "--untracked-files=all",
            "--no-renames",
            "--ignore-submodules=all",
        ];
        let status =
            run(self.command().arg("status").args(flags).arg("--").arg(&self.workspace), b"")?;
        let paths = records(&status).filter_map(|record| record.get(3..)).map(OsStr::from_bytes);
        let link = self.name_of(LINK);
        Ok(paths.filter(|path| **path != *link).map(Into::into).collect())
    }

    /// Those that are checked out. Looking for changes in one would obey its settings.
    fn submodules(&self) -> Result<Vec<LeftOut>> {
        let listing = run(
            self.command().args(["ls-files", "-z", "--stage", "--"]).arg(&self.workspace),
            b"",
        )?;
        let entries = records(&listing).filter(|entry| entry.starts_with(b"160000 "));
        Ok(entries
            .filter_map(|entry| entry.splitn(2, |byte| *byte == b'\t').nth(1))
            .map(OsStr::from_bytes)
            .filter(|path| self.root.join(path).join(".git").exists())
            .map(|path| LeftOut { path: path.to_string_lossy().into(), reason: "a submodule" })
            .collect())
    }

    fn sift(&self, paths: Vec<PathBuf>, users: &BTreeSet<String>) -> (Vec<PathBuf>, Vec<LeftOut>) {
        let (mut kept, mut left_out) = (Vec::new(), Vec::new());
        for path in paths {
            let (name, found) =
                (path.to_string_lossy(), self.root.join(&path).symlink_metadata().ok());
            let reason = match found {
                _ if name.ends_with('/') => "a repository of its own",
                Some(_) if is_secret(&self.root, &path) => "a likely secret",
                Some(found) if found.len() > MAX_FILE_BYTES => "over 20 MB",
                _ if users.contains(&*name) => "your uncommitted work",
                _ => {
                    kept.push(path);
                    continue;
                }
            };
            left_out.push(LeftOut { path: name.into(), reason });
        }
        (kept, left_out)
    }

    /// A commit of `head` with `paths` as they are now, unless that changes nothing.
    fn commit(
        &self,
        paths: &[PathBuf],
        head: Option<&str>,
        message: &str,
    ) -> Result<Option<String>> {
        if paths.is_empty() {
            return Ok(None);
        }
        let scratch = tempfile::tempdir()?;
        let git = |arguments: &[&str], input: &[u8]| {
            let output = run(
                self.command().env("GIT_INDEX_FILE", scratch.path().join("index")).args(arguments),
                input,
            )?;
            Ok::<_, Error>(String::from_utf8_lossy(&output).trim().to_owned())
        };
        git(&["read-tree", head.unwrap_or("--empty")], b"")?;
        let before = git(&["write-tree"], b"")?;
        git(&UPDATE_INDEX, &joined(paths))?;
        let tree = git(&["write-tree"], b"")?;
        if tree == before {
            return Ok(None);
        }
        let mut arguments = Vec::new();
        if git(&["-c", "user.useConfigOnly=true", "var", "GIT_AUTHOR_IDENT"], b"").is_err() {
            arguments.extend(["-c", "user.name=Emelex", "-c", "user.email=emelex@localhost"]);
        }
        arguments.extend(["commit-tree", "--no-gpg-sign", &tree]);
        arguments.extend(head.into_iter().flat_map(|head| ["-p", head]));
        git(&arguments, format!("{message}\n").as_bytes()).map(Some)
    }
}

/// A file that was to replace another in one step.
fn is_draft(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let id = name.strip_prefix(".emelex-");
    id.is_some_and(|id| id.len() == 16 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn joined(paths: &[PathBuf]) -> Vec<u8> {
    paths.iter().flat_map(|path| path.as_os_str().as_bytes().iter().copied().chain([0])).collect()
}
