//! `find_files` and `grep`.

use std::sync::Arc;

use globset::{GlobBuilder, GlobMatcher};
use regex::{Regex, RegexBuilder};
use serde::Deserialize;

use super::paths::{explain, locate, walk};
use super::read::kept_output;
use super::spec;
use super::text::Text;
use crate::{
    Access, Action, Arguments, Cancel, Context, Place, Tool, ToolResult, ToolSpec, Verdict,
    Workspace, parse,
};

const MOST_RESULTS: usize = 1000;
const SHOWN_LINE_BYTES: usize = 300;
const NAMED_SKIPS: usize = 5;

pub struct FindFiles(pub Arc<Workspace>);
pub struct Grep(pub Arc<Workspace>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Query {
    pattern: String,
    #[serde(default)]
    path: String,
}

#[derive(Default)]
struct Findings {
    lines: Vec<String>,
    withheld: Vec<String>,
    unreadable: Vec<String>,
}

impl Tool for FindFiles {
    fn spec(&self) -> ToolSpec {
        spec("find_files", "Find files by name, such as *.py.", &["pattern"], &["path"])
    }

    fn prepare(&self, arguments: Arguments, _: &Context) -> ToolResult<Action> {
        let Query { pattern, path } = parse(arguments)?;
        let glob = glob(&pattern)?;
        search(&self.0, &path, glob, |workspace, place, findings| {
            if workspace.holds(place) {
                findings.lines.push(place.label.clone());
            }
        })
    }
}

impl Tool for Grep {
    fn spec(&self) -> ToolSpec {
        spec("grep", "Search inside files for a regular expression.", &["pattern"], &["path"])
    }

    fn prepare(&self, arguments: Arguments, context: &Context) -> ToolResult<Action> {
        let Query { pattern, path } = parse(arguments)?;
        let regex = regex(&pattern)?;
        if let Some(text) = kept_output(&path, context)? {
            return Ok(Action::new(async move {
                let mut findings = Findings::default();
                findings.add_matches(&regex, &path, &text);
                Ok(findings.report())
            }));
        }
        // A path such as `src/*.rs` says where to start and which files to read.
        let is_glob = |name: &&str| name.contains(['*', '?']);
        let start: Vec<_> = path.split('/').take_while(|name| !is_glob(name)).collect();
        let files: Vec<_> = path.split('/').skip(start.len()).collect();
        let files = glob(&files.join("/"))?;
        search(&self.0, &start.join("/"), files, move |workspace, place, findings| match workspace
            .read(place)
            .map(|bytes| Text::decode(&bytes))
        {
            Ok(Ok(text)) => findings.add_matches(&regex, &place.label, &text.content),
            Ok(Err(_binary)) => {}
            Err(_) if place.path.is_symlink() => {}
            Err(_) => findings.unreadable.push(place.label.clone()),
        })
    }
}

/// Matches at any depth. A plain word matches any name that holds it.
fn glob(pattern: &str) -> ToolResult<GlobMatcher> {
    let pattern = pattern.trim_start_matches("./");
    let is_plain = !pattern.contains(['*', '?', '[', '{']);
    let whole = match pattern {
        "" => "**".into(),
        _ if is_plain => format!("**/*{pattern}*"),
        _ => format!("**/{pattern}"),
    };
    match GlobBuilder::new(&whole).literal_separator(true).case_insensitive(true).build() {
        Ok(glob) => Ok(glob.compile_matcher()),
        Err(error) => Err(format!("Bad pattern: {}. Use one like src/**/*.py.", error.kind())),
    }
}

/// Case counts only if the pattern has a capital. What is no expression, like `f(`, is plain text.
fn regex(pattern: &str) -> ToolResult<Regex> {
    let ignores_case = !pattern.contains(char::is_uppercase);
    let build = |pattern: &str| {
        RegexBuilder::new(pattern)
            .case_insensitive(ignores_case)
            .multi_line(true)
            .crlf(true)
            .build()
    };
    build(pattern).or_else(|error| {
        let is_meant_as_text = !pattern.contains(['\\', '|']) && !pattern.contains("(?");
        let as_text = build(&regex::escape(pattern)).ok().filter(|_| is_meant_as_text);
        as_text.ok_or(format!("Bad pattern: {error}"))
    })
}

/// Visits the matching files beneath a path, on a thread that stops when the action is dropped.
fn search(
    workspace: &Arc<Workspace>,
    path: &str,
    files: GlobMatcher,
    visit: impl Fn(&Workspace, &Place, &mut Findings) + Send + 'static,
) -> ToolResult<Action> {
    let (workspace, start) = (workspace.clone(), locate(workspace, path)?);
    let (verdict, label) = (workspace.judge(Access::Read(&start)), start.label.clone());
    let (granted, stop) = (verdict.clone(), Cancel::new());
    let guard = stop.clone().drop_guard();
    let work = move || {
        workspace.open_place(&start).map_err(|error| explain(&workspace, &start.label, &error))?;
        let mut findings = Findings::default();
        for entry in walk(&start.path) {
            if stop.is_cancelled() || findings.lines.len() > MOST_RESULTS {
                break;
            }
            let is_file = entry.file_type().is_some_and(|kind| kind.is_file() || kind.is_symlink());
            let path = entry.path().strip_prefix(workspace.path()).unwrap_or(entry.path());
            if is_file && files.is_match(path) {
                let place = workspace.place(entry.into_path());
                match workspace.judge(Access::Read(&place)) {
                    Verdict::Allow => visit(&workspace, &place, &mut findings),
                    verdict if verdict == granted => visit(&workspace, &place, &mut findings),
                    _ => findings.withheld.push(place.label),
                }
            }
        }
        Ok(findings.report())
    };
    let action = Action::new(async move {
        let _guard = guard;
        tokio::task::spawn_blocking(work).await.map_err(|error| error.to_string())?
    });
    Ok(action.verdict(verdict).showing(format!("everything in {label}")))
}

impl Findings {
    fn add_matches(&mut self, regex: &Regex, label: &str, text: &str) {
        if !regex.is_match(text) {
            return;
        }
        let matches = text.lines().zip(1..).filter_map(|(line, number): (_, usize)| {
            let start = regex.find(line)?.start().saturating_sub(SHOWN_LINE_BYTES / 2);
            let start = line.floor_char_boundary(start);
            let end = line.floor_char_boundary(start + SHOWN_LINE_BYTES);
            let dots = |is_cut| if is_cut { "…" } else { "" };
            let (before, after) = (dots(start > 0), dots(end < line.len()));
            Some(format!("{label}:{number}: {before}{}{after}", &line[start..end]))
        });
        self.lines.extend(matches.take(MOST_RESULTS + 1));
    }

    fn report(mut self) -> String {
        if self.lines.len() > MOST_RESULTS {
            self.lines.truncate(MOST_RESULTS);
            self.lines.push("[There are more. Use a narrower pattern or path.]".into());
        } else if self.lines.is_empty() {
            self.lines.push("No matches.".into());
        }
        let skipped = [
            ("likely secrets or off limits", self.withheld),
            ("unreadable or over 64 MiB", self.unreadable),
        ];
        for (reason, files) in skipped.into_iter().filter(|(_, files)| !files.is_empty()) {
            let (count, named) = (files.len(), files[..files.len().min(NAMED_SKIPS)].join(", "));
            self.lines.push(format!("[Skipped {count} as {reason}: {named}]"));
        }
        self.lines.join("\n")
    }
}
