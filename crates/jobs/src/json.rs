//! JSON files, with errors that name the file, the line and the field.

use std::collections::HashMap;
use std::path::Path;

use emelex_sandbox::Folder;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{Error, Result};

/// Parses the text of the file at `path`.
pub fn parse<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    let bad_file = |field: String, error: &serde_json::Error| {
        let place = format!(" at line {} column {}", error.line(), error.column());
        let problem = error.to_string().trim_end_matches(&place).into();
        let field = field.trim_matches(['.', '?']).to_owned();
        // The parser finds a bad value only after reading past it, perhaps into the next line.
        let line = error.is_data().then(|| line_of(text, &field)).flatten();
        Error::BadFile {
            path: path.into(),
            line: line.unwrap_or(error.line().max(1)),
            field,
            problem,
        }
    };
    let mut source = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
    let value = serde_path_to_error::deserialize(&mut source)
        .map_err(|error| bad_file(error.path().to_string(), error.inner()))?;
    source.end().map_err(|error| bad_file(String::new(), &error))?;
    Ok(value)
}

/// The line on which the value of a field such as `tasks[2].id` starts.
pub fn line_of(text: &str, field: &str) -> Option<usize> {
    let text = text.trim_start_matches('\u{feff}');
    let mut value = text;
    for step in field.split(['.', '[']) {
        let inner = match step.strip_suffix(']') {
            Some(index) => {
                let items: Vec<&RawValue> = serde_json::from_str(value).ok()?;
                items.into_iter().nth(index.parse().ok()?)?
            }
            None => serde_json::from_str::<HashMap<String, &RawValue>>(value).ok()?.remove(step)?,
        };
        value = inner.get();
    }
    Some(1 + text[..value.as_ptr().addr() - text.as_ptr().addr()].matches('\n').count())
}

/// Reads a record whose `version` is at most `newest`, if the file exists.
pub fn load<T: DeserializeOwned>(folder: &Folder, name: &str, newest: u32) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let (path, Some(text)) = (folder.path().join(name), folder.text(name)?) else {
        return Ok(None);
    };
    if parse::<Versioned>(&path, &text)?.version > newest {
        return Err(Error::Newer(path));
    }
    parse(&path, &text).map(Some)
}

/// A value as the text of a file.
pub fn text(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value).map_err(std::io::Error::from)? + "\n")
}
