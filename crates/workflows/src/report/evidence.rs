//! Ties what the agent claims to files that exist.

use std::path::{Path, PathBuf};

use emelex_sandbox::{Access, Folder};

use crate::memory::{self, Memory};
use crate::run::Run;
use crate::{Result, digest};

const FIGURE_EXTENSIONS: [&str; 5] = ["gif", "jpeg", "jpg", "png", "svg"];

/// A bullet of the form `id | metric | value | conditions | evidence path`.
pub struct KeyResult {
    pub line: String,
    pub id: String,
    pub metric: String,
    pub value: String,
    pub conditions: String,
    /// From the workspace.
    pub evidence: PathBuf,
}

pub struct Evidence {
    pub sha256: String,
    /// Nothing, if the file as it stands is in no commit.
    pub commit: Option<String>,
    /// Whether a number in the file rounds to the result's value, if both can be read.
    pub has_value: Option<bool>,
}

impl KeyResult {
    /// The evidence, if it is a file in the workspace or somewhere else that the agent may write.
    pub fn locate(&self, run: &Run) -> Option<(Folder, PathBuf)> {
        let (folder, name) = run.site.sandbox.locate(&self.evidence).ok()?;
        let is_inside = folder.path().starts_with(run.files.path());
        let is_ours = is_inside || run.site.sandbox.access(folder.path()) == Access::Writable;
        (is_ours && folder.file(&name).is_ok()).then_some((folder, name))
    }
}

/// The key results that this run has added to the memory.
pub fn key_results(run: &Run) -> Vec<KeyResult> {
    let bullets = Memory::read(&run.files)
        .map(|memory| memory.bullets(memory::KEY_RESULTS))
        .unwrap_or_default();
    let result = |line: String| {
        let mut fields: Vec<_> =
            line.split('|').map(|field| field.trim().trim_matches('`').to_owned()).collect();
        let evidence =
            PathBuf::from(fields.pop().filter(|_| !fields.is_empty()).unwrap_or_default());
        let evidence = evidence.strip_prefix(run.files.path()).unwrap_or(&evidence).into();
        let field = |at: usize| fields.get(at).cloned().unwrap_or_default();
        let (id, conditions) = (
            fields.first().unwrap_or(&line).clone(),
            fields.get(3..).unwrap_or_default().join(" | "),
        );
        KeyResult { id, metric: field(1), value: field(2), conditions, evidence, line }
    };
    bullets
        .into_iter()
        .filter(|line| !run.state.earlier_results.contains(line))
        .map(result)
        .collect()
}

pub fn examine(run: &Run, result: &KeyResult) -> Option<Evidence> {
    let (folder, name) = result.locate(run)?;
    Some(Evidence {
        sha256: digest::of_stream(folder.file(&name).ok()?).ok()?,
        commit: run.repository.commit_of(&result.evidence),
        has_value: folder.text(&name).ok().flatten().and_then(|text| holds(&text, &result.value)),
    })
}

/// The images that have been written since the run began.
pub fn figures(run: &Run) -> Result<Vec<PathBuf>> {
    // A file's date comes from a coarser clock, or from a file server's.
    let start = std::time::SystemTime::from(run.state.created) - std::time::Duration::from_secs(1);
    let is_figure = |path: &PathBuf| {
        let is_hidden = path
            .iter()
            .any(|name| name.as_encoded_bytes().starts_with(b".") || name == "site-packages");
        let modified = || run.files.file(path).ok()?.metadata().ok()?.modified().ok();
        is_image(path) && !is_hidden && modified().is_some_and(|modified| modified >= start)
    };
    Ok(run.repository.files(true)?.into_iter().filter(is_figure).collect())
}

fn is_image(path: &Path) -> bool {
    path.extension()
        .is_some_and(|it| FIGURE_EXTENSIONS.iter().any(|known| it.eq_ignore_ascii_case(known)))
}

fn holds(text: &str, value: &str) -> Option<bool> {
    let value = value.replace('−', "-");
    let (spelling, wanted) = numbers(&value).next()?;
    let (digits, exponent) = spelling.split_once(['e', 'E']).unwrap_or((spelling, "0"));
    let decimals =
        i32::try_from(digits.split_once('.').map_or(0, |(_, decimals)| decimals.len())).ok()?;
    let tolerance = 0.500_001 * 10_f64.powi(exponent.parse::<i32>().ok()?.saturating_sub(decimals));
    Some(numbers(text).any(|(_, found)| (found - wanted).abs() <= tolerance))
}

fn numbers(text: &str) -> impl Iterator<Item = (&str, f64)> {
    let words = text.split(|char: char| !char.is_ascii_digit() && !"+-.eE".contains(char));
    words
        .map(|word| word.trim_end_matches(['.', 'e', 'E']))
        .filter_map(|word| Some((word, word.parse().ok()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_found_to_the_digits_that_it_gives() {
        let text = "T=1.6471, E -2.2812e+00\n3.04e-5";
        for (value, expected) in [
            ("1.65", true),
            ("−2.28 eV", true),
            ("3.0e-5 ± 1", true),
            ("1.64", false),
            ("2.28", false),
        ] {
            assert_eq!(holds(text, value), Some(expected), "{value}");
        }
        assert_eq!(holds(text, "liquid"), None);
    }
}
