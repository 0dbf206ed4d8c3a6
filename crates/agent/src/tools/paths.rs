//! What the file tools share: finding a place, walking a folder, and explaining a failure.

use std::io;
use std::path::Path;

use ignore::{DirEntry, WalkBuilder};

use crate::{Access, Place, ToolResult, Verdict, Workspace};

/// How many files are compared with a path that names none.
const MOST_COMPARED: usize = 5000;
const VERSION_CONTROL: [&str; 3] = [".git", ".hg", ".svn"];

pub fn locate(workspace: &Workspace, path: &str) -> ToolResult<Place> {
    workspace.locate(path).map_err(|error| explain(workspace, path, &error))
}

/// Says what went wrong with a path, and what to do instead.
pub fn explain(workspace: &Workspace, path: &str, error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::NotFound => match likest(workspace, path) {
            Some(likest) => format!("{path} does not exist. Did you mean {likest}?"),
            None => format!("{path} does not exist. Call list_directory to see what is there."),
        },
        io::ErrorKind::IsADirectory => format!("{path} is a folder. Call list_directory on it."),
        io::ErrorKind::FileTooLarge => {
            format!("{path} is over 64 MiB. Use shell commands such as head, tail or sed on it.")
        }
        _ => format!("Cannot use {path}: {error}."),
    }
}

/// All beneath a folder that its `.gitignore` files do not exclude, in order. Links are not followed.
pub fn walk(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    WalkBuilder::new(folder)
        .hidden(false)
        .require_git(false)
        .parents(folder.ancestors().any(|above| above.join(".git").exists()))
        .filter_entry(|entry| !VERSION_CONTROL.iter().any(|name| entry.file_name() == *name))
        .sort_by_file_name(Ord::cmp)
        .build()
        .flatten()
}

fn likest(workspace: &Workspace, path: &str) -> Option<String> {
    let name = Path::new(path).file_name()?.to_string_lossy().to_lowercase();
    let scored = walk(workspace.path()).skip(1).take(MOST_COMPARED).map(|entry| {
        let other = entry.file_name().to_string_lossy().to_lowercase();
        (strsim::normalized_damerau_levenshtein(&name, &other), entry)
    });
    let (_, entry) =
        scored.filter(|(likeness, _)| *likeness >= 0.7).min_by(|(a, _), (b, _)| b.total_cmp(a))?;
    let place = workspace.place(entry.into_path());
    (workspace.judge(Access::Read(&place)) == Verdict::Allow).then_some(place.label)
}
