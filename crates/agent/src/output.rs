//! Results that are too long for the context: cut, and kept so that the rest can be read.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use crate::Context;

/// The file tools take this, followed by a name, as a path.
pub const PREFIX: &str = "output:";
const KEPT: usize = 16;

/// The latest long results.
#[derive(Default)]
pub struct Outputs(Mutex<VecDeque<(String, Arc<str>)>>);

impl Outputs {
    pub fn get(&self, path: &str) -> Option<Arc<str>> {
        let kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        kept.iter().find(|(name, _)| name == path).map(|(_, text)| text.clone())
    }

    /// Names are random, so that one from before a restart finds nothing rather than another text.
    fn keep(&self, text: &str) -> String {
        let path = format!("{PREFIX}{:04x}", fastrand::u16(..));
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        kept.truncate(KEPT - 1);
        kept.push_front((path.clone(), text.into()));
        path
    }
}

/// Keeps as much of both ends as fits, and says how to get the middle.
pub fn fit(text: String, context: &Context, can_read: bool) -> String {
    if context.fits(&text) {
        return text;
    }
    let text = wrap(&text, (context.budget / 2).clamp(16, 1000));
    let path = context.outputs.keep(&text);
    let lines: Vec<_> = text.split_inclusive('\n').collect();
    let cut = |kept: usize| {
        let (first, last) = (kept + 1, lines.len() - kept);
        let advice = if can_read {
            format!("To see them, call read_file with path \"{path}\" and start_line {first}")
        } else {
            "Ask for less to see them".into()
        };
        let (head, tail, all) = (lines[..kept].concat(), lines[last..].concat(), lines.len());
        format!("{head}[Lines {first}-{last} of {all} are left out. {advice}.]\n{tail}")
    };
    cut(context.most_that_fit(((lines.len() - 1) / 2).min(context.budget), cut))
}

/// Breaks long lines, so that every part of a text can be reached by its line.
fn wrap(text: &str, width: usize) -> String {
    let mut wrapped = String::with_capacity(text.len());
    for mut line in text.split_inclusive('\n') {
        while line.trim_end_matches('\n').len() > width {
            let (start, rest) = line.split_at(line.floor_char_boundary(width));
            wrapped.extend([start, "\n"]);
            line = rest;
        }
        wrapped += line;
    }
    wrapped
}

/// The greatest number up to `most` that passes a test which all smaller ones pass too, or zero.
pub fn greatest(most: usize, passes: impl Fn(usize) -> bool) -> usize {
    if passes(most) {
        return most;
    }
    let (mut low, mut high) = (0, most);
    while high - low > 1 {
        let middle = low.midpoint(high);
        *(if passes(middle) { &mut low } else { &mut high }) = middle;
    }
    low
}
