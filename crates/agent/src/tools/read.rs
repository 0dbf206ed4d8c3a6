//! `read_file` and `list_directory`.

use std::io;
use std::sync::Arc;

use rustix::fs::{AtFlags, Dir, FileType, statat};
use serde::Deserialize;

use super::paths::{explain, locate};
use super::spec;
use super::text::Text;
use crate::{
    Access, Action, Arguments, Context, Place, Tool, ToolResult, ToolSpec, Workspace, output, parse,
};

pub struct ReadFile(pub Arc<Workspace>);
pub struct ListDirectory(pub Arc<Workspace>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Range {
    path: String,
    start_line: Option<usize>,
    end_line: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Folder {
    #[serde(default)]
    path: String,
}

impl Tool for ReadFile {
    fn spec(&self) -> ToolSpec {
        spec("read_file", "Read a text file.", &["path"], &["start_line", "end_line"])
    }

    fn prepare(&self, arguments: Arguments, context: &Context) -> ToolResult<Action> {
        let (range, workspace, context) =
            (parse::<Range>(arguments)?, self.0.clone(), context.clone());
        if let Some(text) = kept_output(&range.path, &context)? {
            return Ok(Action::new(async move { range.of(&text, &context) }));
        }
        let place = locate(&workspace, &range.path)?;
        let (verdict, label) = (workspace.judge(Access::Read(&place)), place.label.clone());
        let action = Action::new(async move {
            let text = workspace.read(&place).and_then(|bytes| Text::decode(&bytes));
            let text = text.map_err(|error| explain(&workspace, &place.label, &error))?;
            workspace.mark_seen(&place);
            range.of(&text.content, &context)
        });
        Ok(action.verdict(verdict).showing(label))
    }
}

/// The long result that a path names, if it names one.
pub fn kept_output(path: &str, context: &Context) -> ToolResult<Option<Arc<str>>> {
    match context.outputs.get(path) {
        None if path.starts_with(output::PREFIX) => {
            Err(format!("{path} is no longer kept. Make the call that gave it again."))
        }
        kept => Ok(kept),
    }
}

impl Range {
    /// The lines are not numbered, since small models copy the numbers into their edits.
    fn of(&self, text: &str, context: &Context) -> ToolResult {
        let lines: Vec<_> = text.lines().collect();
        let (all, first) = (lines.len(), self.start_line.unwrap_or(1).max(1));
        if all == 0 {
            return Ok("[The file is empty.]".into());
        }
        if first > all {
            return Err(format!("{} has only {all} lines. Use a smaller start_line.", self.path));
        }
        let last = self.end_line.filter(|&last| last >= first).map_or(all, |last| last.min(all));
        let show = |count: usize| {
            let (end, text) = (first - 1 + count, lines[first - 1..][..count].join("\n"));
            match (first, end == all) {
                (1, true) => text,
                (_, true) => format!("{text}\n[Lines {first}-{end} of {all}.]"),
                (_, false) => format!(
                    "{text}\n[Lines {first}-{end} of {all}. For more, use start_line {}.]",
                    end + 1
                ),
            }
        };
        Ok(show(context.most_that_fit((last + 1 - first).min(context.budget), show).max(1)))
    }
}

impl Tool for ListDirectory {
    fn spec(&self) -> ToolSpec {
        spec("list_directory", "List the files in a folder.", &[], &["path"])
    }

    fn prepare(&self, arguments: Arguments, _: &Context) -> ToolResult<Action> {
        let (Folder { path }, workspace) = (parse(arguments)?, self.0.clone());
        let place = locate(&workspace, &path)?;
        let (verdict, label) = (workspace.judge(Access::Read(&place)), place.label.clone());
        let action = Action::new(async move {
            list(&workspace, &place).map_err(|error| match error.kind() {
                io::ErrorKind::NotADirectory => format!("{path} is a file. Call read_file on it."),
                _ => explain(&workspace, &place.label, &error),
            })
        });
        Ok(action.verdict(verdict).showing(label))
    }
}

fn list(workspace: &Workspace, place: &Place) -> io::Result<String> {
    let (folder, mut names) = (workspace.open_place(place)?, Vec::new());
    for entry in Dir::read_from(&folder)? {
        let entry = entry?;
        let kind = match entry.file_type() {
            FileType::Unknown => statat(&folder, entry.file_name(), AtFlags::SYMLINK_NOFOLLOW)
                .map_or(FileType::Unknown, |found| FileType::from_raw_mode(found.st_mode)),
            kind => kind,
        };
        match entry.file_name().to_string_lossy() {
            name if name == "." || name == ".." => {}
            name => names.push(format!("{name}{}", if kind.is_dir() { "/" } else { "" })),
        }
    }
    names.sort();
    Ok(if names.is_empty() { "[The folder is empty.]".into() } else { names.join("\n") })
}
