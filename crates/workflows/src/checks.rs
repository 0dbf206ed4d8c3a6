//! Commands that decide whether a task is done, and that the agent cannot change.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use emelex_sandbox::Folder;
use serde::{Deserialize, Serialize};

use crate::{Result, digest};

const SCRIPT_EXTENSIONS: [&str; 14] =
    ["awk", "bash", "gp", "jl", "js", "lua", "m", "mk", "pl", "py", "R", "rb", "sh", "tcl"];
const MAKEFILES: [&str; 3] = ["GNUmakefile", "makefile", "Makefile"];
/// A file with one of these words in its name is what a check compares with, not what it examines.
const REFERENCE_WORDS: [&str; 4] = ["expected", "golden", "ref", "reference"];

/// Who wrote a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Author {
    /// It came from `--check`, or from an edit to the plan.
    User,
    /// It came from the planner or the auditor.
    Model,
}

/// A command, fixed before its task began.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Check {
    /// What is run.
    pub command: String,
    /// Who wrote it.
    pub author: Author,
    /// The scripts that it calls and the references that it reads, with their hashes.
    pub scripts: BTreeMap<PathBuf, String>,
    /// The scripts that it names and that the agent may write: they did not exist, or were released.
    pub open_scripts: Vec<PathBuf>,
    /// Whether it passed before any work, in which case it proves nothing about the work.
    pub passed_before: bool,
    /// How it did when it was last run after some work.
    pub passed: Option<bool>,
}

/// Copies of the checks' scripts, out of the agent's reach.
pub(crate) struct Vault<'a> {
    pub store: &'a Folder,
    pub workspace: &'a Folder,
}

impl Vault<'_> {
    /// Keeps the scripts that `command` names, those that they name in turn, and the files of `make`
    /// and `pytest`. `files` lists the workspace.
    pub fn fix(
        &self,
        command: &str,
        author: Author,
        files: &[PathBuf],
        editable: &[PathBuf],
    ) -> Result<Check> {
        let (mut scripts, mut open_scripts) = (BTreeMap::new(), Vec::new());
        let editable: Vec<_> = editable.iter().filter_map(|path| self.inside(path)).collect();
        let mut texts = vec![(PathBuf::new(), command.to_owned())];
        while let Some((folder, text)) = texts.pop() {
            let is_command = text == command;
            for path in named(&text, &folder, files).iter().filter_map(|path| self.inside(path)) {
                if scripts.contains_key(&path) || open_scripts.contains(&path) {
                    continue;
                }
                let is_editable = editable.iter().any(|released| path.starts_with(released));
                match self.script(&path) {
                    Some(bytes) if !is_editable => {
                        let hash = self.keep(&bytes)?;
                        texts.push((
                            path.parent().unwrap_or(&path).into(),
                            String::from_utf8_lossy(&bytes).into(),
                        ));
                        scripts.insert(path, hash);
                    }
                    Some(_) => open_scripts.push(path),
                    None if is_command && has_script_name(&path) => open_scripts.push(path),
                    None if author == Author::User && !is_editable && has_reference_name(&path) => {
                        if let Ok(bytes) = self.workspace.read(&path) {
                            scripts.insert(path, self.keep(&bytes)?);
                        }
                    }
                    None => {}
                }
            }
        }
        Ok(Check {
            command: command.into(),
            author,
            scripts,
            open_scripts,
            passed_before: false,
            passed: None,
        })
    }

    /// Stores a script, and gives its hash.
    pub fn keep(&self, bytes: &[u8]) -> Result<String> {
        let hash = digest::of(bytes);
        self.store.write(format!("fixed/{hash}"), bytes)?;
        Ok(hash)
    }

    /// The scripts that differ from their fixed copies.
    pub fn changed<'c>(&self, check: &'c Check) -> Vec<(&'c PathBuf, &'c String)> {
        let is_changed = |(path, hash): &(&PathBuf, &String)| {
            !self.workspace.read(path).is_ok_and(|it| digest::of(it) == **hash)
        };
        check.scripts.iter().filter(is_changed).collect()
    }

    /// Puts a script back, and says where the version that stood there has gone.
    pub fn restore(&self, path: &Path, hash: &str) -> Result<Option<PathBuf>> {
        let displaced = self
            .workspace
            .read(path)
            .ok()
            .map(|bytes| (format!("displaced/{}", digest::of(&bytes)), bytes));
        if let Some((name, bytes)) = &displaced {
            self.store.write(name, bytes)?;
        }
        let fixed = self.store.read(format!("fixed/{hash}"))?;
        if fixed.starts_with(b"#!") {
            self.workspace.write_script(path, fixed)?
        } else {
            self.workspace.write(path, fixed)?
        }
        Ok(displaced.map(|(name, _)| self.store.path().join(name)))
    }

    fn script(&self, path: &Path) -> Option<Vec<u8>> {
        let mut start = [0; 2];
        let has_shebang =
            self.workspace.file(path).ok()?.read_exact(&mut start).is_ok() && start == *b"#!";
        (has_shebang || has_script_name(path)).then(|| self.workspace.read(path).ok())?
    }

    /// A path as the plain one from the workspace, if it stays inside.
    fn inside(&self, path: &Path) -> Option<PathBuf> {
        let path = path.strip_prefix(self.workspace.path()).unwrap_or(path);
        let is_plain = |part: &Component| matches!(part, Component::Normal(_) | Component::CurDir);
        let plain = || {
            path.components()
                .all(|it| is_plain(&it))
                .then(|| path.strip_prefix(".").unwrap_or(path).into())
        };
        self.workspace.dir().canonicalize(path).ok().or_else(plain)
    }
}

/// The paths that a script in `folder` might mean by its words.
fn named(text: &str, folder: &Path, files: &[PathBuf]) -> Vec<PathBuf> {
    let code = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let is_separator = |char: char| char.is_whitespace() || "\"'`;|&<>()[],=:".contains(char);
    let words = code.flat_map(|line| {
        let quoted = line.split(['"', '\'']).skip(1).step_by(2);
        line.split(is_separator)
            .chain(quoted.filter(|it| files.iter().any(|file| file == Path::new(it))))
    });
    let (mut paths, mut folders) = (Vec::new(), vec![PathBuf::new(), folder.into()]);
    let mut previous = "";
    for word in words.filter(|word| !word.is_empty()) {
        // After `$(dirname "$0")` or `"$HERE"` comes a path from the script's own folder.
        let relative = word.trim_start_matches(|char| char != '/').trim_start_matches('/');
        let follows_expansion = previous.starts_with('$') || matches!(previous, "}" | "pwd" | "-P");
        let module = if previous == "-m" { word.replace('.', "/") } else { String::new() };
        if !module.is_empty() {
            let mains = [format!("{module}.py"), format!("{module}/__main__.py")];
            paths.extend(mains.iter().flat_map(|name| found(name, &folders, files)));
        }
        let names = match word {
            "make" => MAKEFILES.to_vec(),
            _ if word.starts_with('$') => vec![relative],
            _ if word.starts_with('/')
                && follows_expansion
                && !found(relative, &folders, files).is_empty() =>
            {
                vec![relative]
            }
            _ if word.starts_with('/') && previous == "$0" => vec![relative],
            _ => vec![word],
        };
        if matches!(previous, "cd" | "-C") {
            folders.push(word.into());
        }
        let is_test = |file: &&PathBuf| {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            name == "conftest.py"
                || name.ends_with("_test.py")
                || name.starts_with("test") && name.ends_with(".py")
        };
        if matches!(word, "pytest" | "unittest") {
            paths.extend(files.iter().filter(is_test).cloned());
        }
        for name in names {
            let existing = found(name, &folders, files);
            paths.extend(if existing.is_empty() && word != "make" {
                vec![name.into()]
            } else {
                existing
            });
        }
        previous = word;
    }
    paths
}

/// The files that `name` leads to from any of `folders`, through `.` and `..` too.
fn found(name: &str, folders: &[PathBuf], files: &[PathBuf]) -> Vec<PathBuf> {
    let step = |mut path: PathBuf, part: Component| match part {
        Component::CurDir => Some(path),
        Component::ParentDir => path.pop().then_some(path),
        _ => Some(path.join(part)),
    };
    let resolve = |folder: &PathBuf| folder.join(name).components().try_fold(PathBuf::new(), step);
    folders.iter().filter_map(resolve).filter(|path| files.contains(path)).collect()
}

fn has_reference_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.split(|char: char| !char.is_alphabetic()).any(|word| REFERENCE_WORDS.contains(&word))
}

fn has_script_name(path: &Path) -> bool {
    SCRIPT_EXTENSIONS.iter().any(|extension| path.extension().is_some_and(|it| it == *extension))
        || MAKEFILES.iter().any(|name| path.ends_with(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_is_fixed_with_what_it_calls_but_not_with_what_it_examines() {
        let (folder, store) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (workspace, store) =
            (&Folder::open(folder.path()).unwrap(), &Folder::open(store.path()).unwrap());
        let files = [
            (
                "my checks/all",
                "#!/bin/sh\n# not notes.py\npython \"$(dirname \"$0\")/compare.py\" out.dat\n./solve.py",
            ),
            ("my checks/compare.py", "import calc"),
            ("sub/Makefile", ""),
            ("tests/test_calc.py", ""),
            ("solve.py", ""),
            ("calc.py", ""),
            ("notes.py", ""),
            ("out.dat", "1"),
        ];
        files.iter().for_each(|(name, text)| workspace.write(name, text).unwrap());
        let (files, vault) =
            (files.map(|(name, _)| PathBuf::from(name)), Vault { store, workspace });
        let command = "'my checks/all' && pytest && python later.py; cd sub && make";
        let check = vault.fix(command, Author::User, &files, &["./solve.py".into()]).unwrap();
        assert!(check.scripts.keys().eq(&files[..4]), "{check:?}");
        assert_eq!(check.open_scripts, ["later.py", "solve.py"].map(PathBuf::from));
    }
}
