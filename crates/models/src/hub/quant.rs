//! Picks one model from a repository of GGUF files.

use std::collections::{BTreeMap, BTreeSet};

use crate::file_names::{file_name, gguf_stem, is_plain_name};
use crate::{Error, Result};

/// The usual balances of size and quality, the likeliest first.
const USUAL: [&str; 6] = ["Q4_K_M", "Q4_K_S", "Q4_0", "MXFP4", "Q5_K_M", "Q8_0"];

/// The label to offer for a repository of several models.
pub(super) fn usual(paths: &[&str]) -> Option<String> {
    let Err(Error::ChooseQuant { available }) = pick(paths, None) else { return None };
    let usual = USUAL.into_iter().find(|quant| pick(paths, Some(quant)).is_ok());
    usual.map(String::from).or_else(|| available.into_iter().next())
}

/// The GGUF file, or the parts of one, that `quant` names. A sole model needs no `quant`.
pub(super) fn pick<'a>(paths: &[&'a str], quant: Option<&str>) -> Result<Vec<&'a str>> {
    let mut sets = sets(paths);
    let labels = labels(&sets.keys().map(|stem| file_name(stem)).collect::<Vec<_>>());
    let exact = |label: &str| quant.is_none_or(|quant| label.eq_ignore_ascii_case(quant));
    let mut matches: Vec<_> =
        sets.keys().zip(&labels).filter(|(_, label)| exact(label)).map(|(stem, _)| *stem).collect();
    if let (Some(quant), true) = (quant, matches.is_empty()) {
        matches.extend(sets.keys().filter(|stem| ends_with_word(file_name(stem), quant)));
    }
    match matches[..] {
        [stem] => Ok(sets.remove(stem).unwrap_or_default()),
        _ if sets.is_empty() => Err(Error::NoGguf),
        _ => Err(Error::ChooseQuant { available: labels }),
    }
}

/// The language models among `paths`, each with its parts in order.
fn sets<'a>(paths: &[&'a str]) -> BTreeMap<&'a str, Vec<&'a str>> {
    let mut sets = BTreeMap::<_, Vec<_>>::new();
    for &path in BTreeSet::from_iter(paths) {
        let is_model =
            path.split('/').all(is_plain_name) && !path.to_ascii_lowercase().contains("mmproj");
        if let Some(stem) = gguf_stem(path).filter(|_| is_model) {
            sets.entry(stem).or_default().push(path);
        }
    }
    sets
}

/// Each name without the leading words that all share, which leaves labels such as `Q4_K_M`.
fn labels(names: &[&str]) -> Vec<String> {
    let first = names.first().copied().unwrap_or_default();
    let mut cuts = first.rmatch_indices(['-', '.']).map(|(at, _)| at + 1);
    let shared =
        cuts.find(|&cut| names.iter().all(|name| name.starts_with(&first[..cut]))).unwrap_or(0);
    names.iter().map(|name| name[shared..].into()).collect()
}

fn ends_with_word(name: &str, word: &str) -> bool {
    let name = name.to_ascii_lowercase();
    name.strip_suffix(&word.to_ascii_lowercase())
        .is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.', '_']))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GGUF_REPO: [&str; 9] = [
        "README.md",
        "Net-1.5B-Q4_K_M.gguf",
        "Net-1.5B-UD-Q4_K_M.gguf",
        "Net-1.5B-UD-Q2_K_XL.gguf",
        "Net-1.5B-F16.gguf",
        "mmproj-F16.gguf",
        "BF16/Net-1.5B-BF16-00002-of-00002.gguf",
        "BF16/Net-1.5B-BF16-00001-of-00002.gguf",
        "../Net-1.5B-Q8_0.gguf",
    ];

    #[test]
    fn a_label_picks_one_model_with_all_its_parts() {
        let pick = |quant| super::pick(&GGUF_REPO, Some(quant)).unwrap();
        assert_eq!(pick("q4_k_m"), [GGUF_REPO[1]]);
        assert_eq!(pick("UD-Q4_K_M"), [GGUF_REPO[2]]);
        assert_eq!(pick("Q2_K_XL"), [GGUF_REPO[3]]);
        assert_eq!(pick("F16"), [GGUF_REPO[4]]);
        assert_eq!(pick("BF16"), [GGUF_REPO[7], GGUF_REPO[6]]);
        assert_eq!(super::pick(&GGUF_REPO[..2], None).unwrap(), [GGUF_REPO[1]]);
    }

    #[test]
    fn a_missing_or_ambiguous_label_lists_the_choices() {
        for quant in [None, Some("Q8_0"), Some("K_M")] {
            let Err(Error::ChooseQuant { available }) = super::pick(&GGUF_REPO, quant) else {
                panic!("{quant:?} picked a file")
            };
            assert_eq!(available, ["BF16", "F16", "Q4_K_M", "UD-Q2_K_XL", "UD-Q4_K_M"]);
        }
    }
}
