//! The names of a snapshot's files.

use std::path::{Path, PathBuf};

/// Whether `name` stays inside any folder that it is joined to.
pub(crate) fn is_plain_name(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with('.')
        && !name.chars().any(|char| matches!(char, '/' | '\\') || char.is_control())
}

/// The name under which the file at a repository's `path` is stored.
pub(crate) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// What to open, given a snapshot's folder and its files in order.
pub(crate) fn entry_point<'a>(folder: &Path, mut names: impl Iterator<Item = &'a str>) -> PathBuf {
    names.find(|name| name.ends_with(".gguf")).map_or(folder.into(), |name| folder.join(name))
}

/// A GGUF path without its extension and any `-00001-of-00003`.
pub(crate) fn gguf_stem(path: &str) -> Option<&str> {
    let stem = path.strip_suffix(".gguf")?;
    let is_count = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [total, "of", part, stem] if is_count(total) && is_count(part) => Some(stem),
        _ => Some(stem),
    }
}
