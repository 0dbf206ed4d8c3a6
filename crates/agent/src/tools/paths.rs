//! What the file tools share: finding a place, walking a folder, and explaining a failure.

use std::io;
use std::path::Path;

use ignore::{DirEntry, WalkBuilder};

use crate::{Access, Place, ToolResult, Verdict, Workspace};

/// How many files are compared with a path that names none.
const MOST_COMPARED: usize = 5000;
/// What small models call the workspace. They are taken at their word where such a folder exists.
const IMAGINED_FOLDERS: [&str; 3] = ["/home/user", "/path/to", "/workspace"];
const VERSION_CONTROL: [&str; 3] = [".git", ".hg", ".svn"];

pub fn locate(workspace: &Workspace, path: &str) -> ToolResult<Place> {
    let imagined = IMAGINED_FOLDERS.into_iter().find_map(|folder| {
        let rest = Path::new(path).strip_prefix(folder).ok()?.to_str();
        rest.filter(|_| !Path::new(folder).exists())
    });
    let path = imagined.unwrap_or(path);
    workspace.locate(path).map_err(|error| explain(workspace, path, &error))
}

/// Says what went wrong with a path, and what to do instead.
pub fn explain(workspace: &Workspace, path: &str, error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::NotFound => match likest(workspace, path) {
            Some(likest) => format!("{path} does not exist. Try the path \"{likest}\"."),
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
