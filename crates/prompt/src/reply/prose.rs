//! Removes the line breaks that frame markers from the reasoning and the answer.

/// A run of reasoning or answer text between two markers.
#[derive(Debug, Default)]
pub(super) struct Prose {
    /// What the run may begin with that is no part of it.
    label: &'static str,
    trims_start: bool,
    trims_end: bool,
    held: String,
}

impl Prose {
    pub fn new(label: &'static str, trims_start: bool, trims_end: bool) -> Self {
        Self { label, trims_start, trims_end, held: String::new() }
    }

    /// Whether nothing but line breaks has followed the last marker.
    pub fn is_empty(&self) -> bool {
        self.trims_start
    }

    pub fn is_past_label(&self) -> bool {
        self.label.is_empty()
    }

    /// Gives what is sure to be text.
    pub fn push(&mut self, text: &str) -> String {
        self.held += text;
        if !self.label.is_empty() {
            match self.held.strip_prefix(self.label) {
                Some(rest) => self.held = rest.into(),
                None if self.label.starts_with(&self.held) => return String::new(),
                None => {}
            }
            self.label = "";
        }
        if self.trims_start {
            self.held = self.held.trim_start_matches('\n').into();
            self.trims_start = self.held.is_empty();
        }
        let sure = if self.trims_end { self.held.trim_end_matches('\n') } else { &self.held };
        let rest = self.held.split_off(sure.len());
        std::mem::replace(&mut self.held, rest)
    }

    /// Gives what was held back, less the line breaks that lead up to a marker.
    pub fn end(&mut self, at_marker: bool) -> String {
        let held = std::mem::take(&mut self.held);
        if at_marker { held.trim_end_matches('\n').into() } else { held }
    }
}
