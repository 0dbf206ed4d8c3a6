//! `write_file` and `edit_file`. Both are approved as the diff that they will make.

mod matching;

use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use regex::Regex;
use serde::Deserialize;
use similar::TextDiff;

use self::matching::Edit;
use super::paths::{explain, locate};
use super::spec;
use super::text::Text;
use crate::tool::Preview;
use crate::workspace::Change;
use crate::{
    Access, Action, Arguments, Context, Place, Tool, ToolResult, ToolSpec, Verdict, Workspace,
    parse,
};

const DIFF_TIMEOUT: Duration = Duration::from_secs(1);
/// A rewrite that drops more than half of a file of this many lines is pointed out.
const NOTABLE_LINES: usize = 20;
const SHOWN_BYTES: usize = 1000;

/// A comment such as `// ... rest of the code unchanged`.
static ELISION: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let (opener, dots) = (r"^\s*(//|#|/\*|<!--|--|%|!)", r"(\.\.\.|…)");
    let words = "(rest of|existing|unchanged|remaining|same as before|previous)";
    let kept = "(rest of|existing|remaining).*(unchanged|the same|goes here)";
    Regex::new(&format!("(?i){opener}.*({dots}.*{words}|{words}.*{dots}|{kept})")).ok()
});

pub struct WriteFile(pub Arc<Workspace>);
pub struct EditFile(pub Arc<Workspace>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Write {
    path: String,
    content: String,
}

/// A file as it is before the change.
struct Target {
    workspace: Arc<Workspace>,
    place: Place,
    verdict: Verdict,
    bytes: Option<Vec<u8>>,
    text: Text,
}

impl Tool for WriteFile {
    fn spec(&self) -> ToolSpec {
        spec("write_file", "Create a new file.", &["path", "content"], &[])
    }

    fn prepare(&self, arguments: Arguments, context: &Context) -> ToolResult<Action> {
        let Write { path, content } = parse(arguments)?;
        Target::open(&self.0, &path)?.change(context, move |target| {
            refuse_elision(&target.text.content, &content)?;
            let (old, new) = (target.text.content.lines().count(), content.lines().count());
            if 2 * new < old && !target.workspace.mark_seen(&target.place) {
                return Err(target.warn_of_loss());
            }
            let mut report = format!("Wrote {}.", target.place.label);
            if old >= NOTABLE_LINES && 2 * new < old {
                report += &format!(" It had {old} lines and now has only {new}.");
            }
            Ok((target.text.with_line_ends(&content), report))
        })
    }
}

impl Tool for EditFile {
    fn spec(&self) -> ToolSpec {
        let description = "Change a file: replace old_text with new_text. Empty old_text appends.";
        spec("edit_file", description, &["path", "old_text", "new_text"], &["start_line"])
    }

    fn prepare(&self, arguments: Arguments, context: &Context) -> ToolResult<Action> {
        let edit: Edit = parse(arguments)?;
        if edit.old_text.is_empty() && edit.new_text.is_empty() {
            return Err(
                "old_text and new_text are both empty. To delete a file, call shell.".into()
            );
        }
        Target::open(&self.0, &edit.path)?.change(context, move |target| {
            if target.bytes.is_none() && !edit.old_text.is_empty() {
                return Err(target.explain(&io::ErrorKind::NotFound.into()));
            }
            refuse_elision(&target.text.content, &edit.new_text)?;
            let (content, line) = edit.apply(&target.text)?;
            Ok((content, format!("Edited {} at line {line}.", target.place.label)))
        })
    }
}

impl Target {
    fn open(workspace: &Arc<Workspace>, path: &str) -> ToolResult<Self> {
        let place = locate(workspace, path)?;
        let verdict = workspace.judge(Access::Write(&place));
        // Changing a file shows what is in it, so it needs the right to read it too.
        let verdict = match (verdict, workspace.judge(Access::Read(&place))) {
            (Verdict::Deny(reason), _) | (_, Verdict::Deny(reason)) => {
                return Err(format!("Denied: {reason}."));
            }
            (Verdict::Allow, verdict) | (verdict, _) => verdict,
        };
        let explain = |error| explain(workspace, &place.label, &error);
        let bytes = workspace.read_if_present(&place).map_err(explain)?;
        let text = bytes.as_deref().map_or(Ok(Text::empty()), Text::decode).map_err(explain)?;
        Ok(Self { workspace: workspace.clone(), place, verdict, bytes, text })
    }

    /// `work_out` gives the new content, and what to tell the model once it is written.
    fn change(
        self,
        context: &Context,
        work_out: impl FnOnce(&Self) -> ToolResult<(String, String)>,
    ) -> ToolResult<Action> {
        let planned = work_out(&self).and_then(|(content, report)| {
            let after = self.text.encode(&content).map_err(|error| self.explain(&error))?;
            if self.bytes.as_ref() == Some(&after) {
                return Err(format!("That would leave {} exactly as it is.", self.place.label));
            }
            Ok((self.diff(&content), after, report))
        });
        let reading = self.workspace.judge(Access::Read(&self.place));
        let private = |diff| Preview::Private { label: self.place.label.clone(), diff };
        let is_private = reading != Verdict::Allow && self.bytes.is_some();
        let (diff, after, report) = match (planned, reading) {
            (Ok(planned), _) => planned,
            (Err(problem), Verdict::Allow) => return Err(problem),
            // Even the reason for a miss tells something of the file.
            (Err(problem), verdict) => {
                let action = Action::new(async { Err(problem) });
                return Ok(action.verdict(verdict).preview(private(None)));
            }
        };
        let preview = if is_private { private(Some(diff)) } else { Preview::Diff(diff) };
        let Self { workspace, place, verdict, bytes: before, .. } = self;
        let (label, change) =
            (place.label.clone(), Change { turn: context.turn, place, before, after });
        let action = Action::new(async move {
            workspace
                .apply(change)
                .map(|()| report)
                .map_err(|error| explain(&workspace, &label, &error))
        });
        Ok(action.verdict(verdict).preview(preview))
    }

    fn warn_of_loss(&self) -> String {
        let (label, content) = (&self.place.label, self.text.content.trim_end());
        let start = &content[..content.floor_char_boundary(SHOWN_BYTES)];
        let more = if start.len() < content.len() { "\n[It goes on.]" } else { "" };
        format!(
            "Nothing changed, because that would erase {label}, which holds:\n{start}{more}\n\
            Call edit_file to change only a part."
        )
    }

    fn diff(&self, content: &str) -> String {
        let label = self.place.label.escape_debug();
        let old = if self.bytes.is_some() { label.to_string() } else { "/dev/null".into() };
        let diff =
            TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(&*self.text.content, content);
        format!("--- {old}\n+++ {label}\n{}", diff.unified_diff().missing_newline_hint(false))
    }

    fn explain(&self, error: &io::Error) -> String {
        explain(&self.workspace, &self.place.label, error)
    }
}

/// A placeholder in a file that had none would stand where real code was.
fn refuse_elision(old: &str, new: &str) -> ToolResult<()> {
    let is_elision = |line: &&str| ELISION.as_ref().is_some_and(|elision| elision.is_match(line));
    match new.lines().filter(is_elision).find(|line| !old.is_empty() && !old.contains(line.trim()))
    {
        Some(line) => Err(format!(
            "`{}` is a placeholder, and the code that it stands for would be lost. Write that code \
            out, or change only a small part with edit_file.",
            line.trim()
        )),
        None => Ok(()),
    }
}
