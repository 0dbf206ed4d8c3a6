//! Finds fixed strings in text that arrives in pieces.

/// Holds text back for as long as it may be the start of a needle.
#[derive(Debug)]
pub(super) struct Scanner<T> {
    needles: Vec<T>,
    held: String,
}

impl<T: AsRef<str> + Clone> Scanner<T> {
    pub fn new(needles: Vec<T>) -> Self {
        Self { needles, held: String::new() }
    }

    pub fn needles(&self) -> &[T] {
        &self.needles
    }

    pub fn held(&self) -> &str {
        &self.held
    }

    pub fn push(&mut self, text: &str) {
        self.held += text;
    }

    /// Takes the text up to the next needle, and that needle; or else the text that is sure to be
    /// free of needles. The first needle to end wins, so the size of the pieces changes nothing.
    pub fn next(&mut self) -> (String, Option<T>) {
        let found = self.needles.iter().filter_map(|needle| {
            let start = self.held.find(needle.as_ref())?;
            Some((start + needle.as_ref().len(), start, needle))
        });
        if let Some((end, start, needle)) = found.min_by_key(|&(end, start, _)| (end, start)) {
            let before = self.held[..start].into();
            self.held.drain(..end);
            return (before, Some(needle.clone()));
        }
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let partial = starts.find(|&start| {
            self.needles.iter().any(|needle| needle.as_ref().starts_with(&self.held[start..]))
        });
        let rest = self.held.split_off(partial.unwrap_or(self.held.len()));
        (std::mem::replace(&mut self.held, rest), None)
    }

    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
