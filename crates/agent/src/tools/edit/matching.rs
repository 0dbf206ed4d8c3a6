//! Finding the text that an edit means, or saying why it cannot be found.

use std::ops::Range;

use serde::Deserialize;

use crate::ToolResult;
use crate::tools::text::Text;

const NAMED_MATCHES: usize = 8;
const SHOWN_LINES: usize = 20;
const COMPARED_CHARS: usize = 200;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    pub path: String,
    pub old_text: String,
    pub new_text: String,
    /// Chooses among several matches or, without `old_text`, the line to insert before.
    pub start_line: Option<usize>,
}

/// A range of the text with Unix line ends, and what takes its place.
type Replacement = (Range<usize>, String);

impl Edit {
    /// The new content, and the line where the change begins. No other byte changes.
    pub fn apply(&self, file: &Text) -> ToolResult<(String, usize)> {
        let unix = |text: &str| text.replace("\r\n", "\n");
        let (text, old, new) = (unix(&file.content), unix(&self.old_text), unix(&self.new_text));
        let (range, new) = if old.is_empty() {
            self.insertion(&text, new)
        } else {
            let mut found = exact(&text, &old, &new);
            if found.is_empty() {
                found = ignoring_spaces(&text, &old, &new);
            }
            self.choose(&text, &old, found)?
        };
        let original = |offset: usize| {
            let pairs = file.content.match_indices("\r\n").enumerate();
            offset + pairs.take_while(|(earlier, (at, _))| at - earlier < offset).count()
        };
        let mut content = file.content.clone();
        content
            .replace_range(original(range.start)..original(range.end), &file.with_line_ends(&new));
        Ok((content, line_at(&text, range.start)))
    }

    /// Whole lines, before `start_line` or else at the end.
    fn insertion(&self, text: &str, mut new: String) -> Replacement {
        let before = self.start_line.map_or(usize::MAX, |line| line.saturating_sub(1));
        let at = text.split_inclusive('\n').take(before).map(str::len).sum();
        if at > 0 && !text[..at].ends_with('\n') && !new.starts_with('\n') {
            new.insert(0, '\n');
        } else if !new.ends_with('\n') {
            new.push('\n');
        }
        (at..at, new)
    }

    fn choose(
        &self,
        text: &str,
        old: &str,
        mut found: Vec<Replacement>,
    ) -> ToolResult<Replacement> {
        if found.len() == 1 {
            return Ok(found.remove(0));
        }
        if found.is_empty() {
            return Err(self.explain_miss(text, old));
        }
        let starts: Vec<_> = text.match_indices('\n').map(|(at, _)| at + 1).collect();
        let line = |(range, _): &Replacement| 1 + starts.partition_point(|&at| at <= range.start);
        let mut chosen = found.iter().filter(|found| Some(line(found)) == self.start_line);
        if let (Some(only), None) = (chosen.next(), chosen.next()) {
            return Ok(only.clone());
        }
        let lines: Vec<_> = text.lines().collect();
        let named = found.iter().take(NAMED_MATCHES).map(line);
        let named: Vec<_> =
            named.map(|line| format!("line {line}: {}", start(lines[line - 1]))).collect();
        Err(format!(
            "old_text is in {} {} times:\n{}\nCall edit_file again with a longer old_text, such as \
            the whole line, or with the start_line that you mean.",
            self.path,
            found.len(),
            named.join("\n")
        ))
    }

    fn explain_miss(&self, text: &str, old: &str) -> String {
        let lines: Vec<_> = text.lines().collect();
        let wanted = start(old.lines().find(|line| !line.trim().is_empty()).unwrap_or(old).trim());
        let likeness = |at: &usize| strsim::sorensen_dice(wanted, start(lines[*at].trim()));
        let scored = (0..lines.len()).map(|at| (likeness(&at), at));
        let likest = scored.min_by(|(a, _), (b, _)| b.total_cmp(a)).map_or(0, |(_, at)| at);
        let shown = if lines.len() <= SHOWN_LINES {
            0..lines.len()
        } else {
            likest.saturating_sub(2)
                ..lines.len().min(likest + old.lines().count().min(SHOWN_LINES) + 2)
        };
        format!(
            "old_text is not in {}, so nothing changed. Lines {}-{} are:\n{}\nCall edit_file again \
            with old_text copied from these lines.",
            self.path,
            shown.start + 1,
            shown.end,
            lines[shown.clone()].join("\n")
        )
    }
}

/// Overlapping matches count too, since each is another edit.
fn exact(text: &str, old: &str, new: &str) -> Vec<Replacement> {
    let find = |from: usize| Some(from + text.get(from..)?.find(old)?);
    let starts = std::iter::successors(find(0), |&at| find(text.ceil_char_boundary(at + 1)));
    starts.take(100_000).map(|at| (at..at + old.len(), new.into())).collect()
}

/// Whole lines that differ only in white space. The new text takes the file's indentation.
fn ignoring_spaces(text: &str, old: &str, new: &str) -> Vec<Replacement> {
    let wanted: Vec<_> = old.trim_matches('\n').lines().collect();
    if old.trim().is_empty() {
        return Vec::new();
    }
    let lines: Vec<_> = text.split('\n').collect();
    let is_same = |(a, b): (&&str, &&str)| a.split_whitespace().eq(b.split_whitespace());
    let (mut found, mut at) = (Vec::new(), 0);
    for window in lines.windows(wanted.len()) {
        if window.iter().zip(&wanted).all(is_same) {
            let end = at + window.iter().map(|line| line.len() + 1).sum::<usize>() - 1;
            let end = if new.is_empty() { text.len().min(end + 1) } else { end };
            found.push((at..end, reindent(new.trim_matches('\n'), &wanted, window)));
        }
        at += window[0].len() + 1;
    }
    found
}

/// Each indentation of the model's old lines stands for that of the file's line.
fn reindent(new: &str, assumed: &[&str], actual: &[&str]) -> String {
    let indentation = |line: &'_ str| line[..line.len() - line.trim_start().len()].to_owned();
    let pairs = assumed.iter().zip(actual).filter(|(line, _)| !line.trim().is_empty());
    let pairs: Vec<_> = pairs.map(|(from, to)| (indentation(from), indentation(to))).collect();
    let line = |line: &str| {
        let fitting = pairs.iter().rev().filter(|(from, _)| line.starts_with(from));
        match fitting.max_by_key(|(from, _)| from.len()).filter(|_| !line.trim().is_empty()) {
            Some((from, to)) => format!("{to}{}", &line[from.len()..]),
            None => line.into(),
        }
    };
    // A line that the edit keeps stays exactly as the file has it.
    let kept = |line: &str| {
        let mut same = assumed.iter().zip(actual).filter(|(old, _)| **old == line);
        same.next().filter(|_| same.next().is_none()).map(|(_, actual)| actual.to_string())
    };
    new.split('\n').map(|new| kept(new).unwrap_or_else(|| line(new))).collect::<Vec<_>>().join("\n")
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text[..offset].matches('\n').count()
}

fn start(line: &str) -> &str {
    &line[..line.floor_char_boundary(COMPARED_CHARS)]
}
