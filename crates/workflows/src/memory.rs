//! `projects/memory.md`, the agent's notes between turns, and Emelex's block in `AGENTS.md`.

use std::ops::Range;

use emelex_sandbox::Folder;

use crate::{Result, tags};

pub const FILE: &str = "projects/memory.md";
pub const KEY_RESULTS: &str = "### Key results";
pub const SKILL_UPDATES: &str = "### Suggested skills updates";
pub const PROGRESS: &str = "### Progress log";
const REQUEST: &str = "## Original request";
const SHORT_TERM: &str = "## Short-Term Memory (Operational)";
const LONG_TERM: &str = "## Long-Term Memory (Persistent)";
const OUTLINE: [(&str, &[&str]); 3] = [
    (REQUEST, &[]),
    (SHORT_TERM, &["### Plan", PROGRESS]),
    (
        LONG_TERM,
        &[
            "### File map",
            "### Simulation history",
            KEY_RESULTS,
            "### Parameter source mapping",
            "### Simulation uncertainty",
            SKILL_UPDATES,
        ],
    ),
];

const INSTRUCTIONS_FILE: &str = "AGENTS.md";
const BLOCK_START: &str = "<!-- emelex:begin -->";
const BLOCK_END: &str = "<!-- emelex:end -->";

pub struct Memory {
    lines: Vec<String>,
    line_end: &'static str,
}

impl Memory {
    pub fn read(workspace: &Folder) -> Result<Self> {
        Ok(Self::of(&workspace.text(FILE)?.unwrap_or("# Project memory\n".into())))
    }

    pub fn of(text: &str) -> Self {
        let lines = text.trim_start_matches('\u{feff}').lines().map(Into::into).collect();
        Self { lines, line_end: line_end(text) }
    }

    /// Adds the headings that are missing, and writes the file if that or anything else changed it.
    pub fn write(mut self, workspace: &Folder) -> Result<()> {
        self.complete();
        let text = self.text();
        if workspace.text(FILE)?.as_ref() != Some(&text) {
            workspace.write(FILE, text)?;
        }
        Ok(())
    }

    pub fn text(&self) -> String {
        self.lines.join(self.line_end).trim_end().to_owned() + self.line_end
    }

    /// What stands under a heading.
    pub fn section(&self, heading: &str) -> String {
        self.body(heading).map(|body| self.lines[body].join("\n").trim().into()).unwrap_or_default()
    }

    /// The bullets under a heading, without their marks.
    pub fn bullets(&self, heading: &str) -> Vec<String> {
        let bullet = |line: &str| {
            Some(line.trim().strip_prefix(['-', '*'])?.strip_prefix(' ')?.trim().into())
        };
        self.section(heading).lines().filter_map(bullet).collect()
    }

    /// Quotes the request, so that its own headings are not taken for ours.
    pub fn set_request(&mut self, request: &str) {
        let quoted = request.lines().map(|line| format!("> {line}").trim_end().to_owned());
        self.replace(REQUEST, quoted.collect());
    }

    pub fn reset_short_term(&mut self) {
        self.replace(SHORT_TERM, Vec::new());
    }

    fn replace(&mut self, heading: &str, mut lines: Vec<String>) {
        self.complete();
        lines.push(String::new());
        if let Some(body) = self.body(heading) {
            self.lines.splice(body, lines);
        }
    }

    fn complete(&mut self) {
        for (part, sections) in OUTLINE {
            for heading in [part].iter().chain(sections) {
                if self.body(heading).is_none() {
                    let at = self.body(part).map_or(self.lines.len(), |body| body.end);
                    let gap = (at > 0 && !self.lines[at - 1].is_empty()).then(String::new);
                    self.lines.splice(
                        at..at,
                        gap.into_iter().chain([heading.to_string(), String::new()]),
                    );
                }
            }
        }
    }

    /// The lines after a heading, up to the next one of its rank or higher.
    fn body(&self, heading: &str) -> Option<Range<usize>> {
        let rank = |line: &str| {
            line.split_once(' ')
                .filter(|(marks, _)| marks.bytes().all(|it| it == b'#'))
                .map(|it| it.0.len())
        };
        let text = self.lines.join("\n");
        // A fence that the agent left open must not swallow the rest of the memory.
        let is_ours = |line: &str| {
            OUTLINE.iter().any(|(part, sections)| *part == line || sections.contains(&line))
        };
        let mut headings = tags::lines(&text).enumerate().filter(|(_, (line, is_code))| {
            is_ours(line.trim_end()) || !is_code && rank(line).is_some_and(|rank| rank > 1)
        });
        let (start, _) =
            headings.find(|(_, (line, _))| line.trim().eq_ignore_ascii_case(heading))?;
        let end = headings.find(|(_, (line, _))| rank(line) <= rank(heading));
        Some(start + 1..end.map_or(self.lines.len(), |(at, _)| at))
    }
}

/// Keeps one marked block in `AGENTS.md`, and touches nothing around it.
pub fn sync_instructions(workspace: &Folder, package_note: Option<&str>) -> Result<()> {
    let is_link =
        workspace.dir().symlink_metadata(INSTRUCTIONS_FILE).is_ok_and(|it| it.is_symlink());
    if is_link {
        // It belongs to another tool or another project, and each prompt says all that the block does.
        return Ok(());
    }
    let old = workspace.text(INSTRUCTIONS_FILE)?.unwrap_or_default();
    let end = line_end(&old);
    let notes = format!("Notes from earlier work are in {FILE}.");
    let block: Vec<_> = [Some(BLOCK_START), Some(&*notes), package_note, Some(BLOCK_END)]
        .into_iter()
        .flatten()
        .collect();
    let block = block.join(end);
    let place = old
        .rfind(BLOCK_START)
        .and_then(|start| Some(start..start + old[start..].find(BLOCK_END)? + BLOCK_END.len()));
    let mut new = old.clone();
    match place {
        Some(place) => new.replace_range(place, &block),
        None if old.is_empty() => new.extend([&block, end]),
        None => new.extend([if old.ends_with('\n') { "" } else { end }, end, &block, end]),
    }
    if new != old {
        workspace.write(INSTRUCTIONS_FILE, new)?;
    }
    Ok(())
}

fn line_end(text: &str) -> &'static str {
    if text.contains("\r\n") { "\r\n" } else { "\n" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_file_gains_its_headings_and_a_reset_keeps_the_long_term() {
        let old = format!(
            "\u{feff}Mine\r\n{SHORT_TERM}\r\n### Plan\r\n```\r\n# old\r\n{LONG_TERM}\r\n{KEY_RESULTS}\r\n- a | b\r\n"
        );
        let mut memory = Memory::of(&old);
        memory.reset_short_term();
        memory.set_request("## Goal\nMelt");
        memory.complete();
        let text = memory.text();
        assert!(text.starts_with("Mine\r\n") && !text.contains("# old"), "{text}");
        assert_eq!(memory.bullets(KEY_RESULTS), ["a | b"]);
        assert_eq!(memory.section(REQUEST), "> ## Goal\n> Melt");
        assert_eq!(text.lines().filter(|line| line.starts_with("##")).count(), 11, "{text}");
    }

    #[test]
    fn the_users_instructions_are_never_touched() {
        let folder = tempfile::tempdir().unwrap();
        let workspace = Folder::open(folder.path()).unwrap();
        let users = format!("\u{feff}Use tabs.\r\n{BLOCK_START} is a stray mark");
        workspace.write(INSTRUCTIONS_FILE, &users).unwrap();
        for note in ["First package.", "Second package."] {
            sync_instructions(&workspace, Some(note)).unwrap();
        }
        let text = workspace.text(INSTRUCTIONS_FILE).unwrap().unwrap();
        assert!(
            text.starts_with(&users) && text.contains("Second") && !text.contains("First"),
            "{text}"
        );
    }
}
