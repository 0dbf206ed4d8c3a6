//! Where a checkpoint's tokenizer, template and generation settings come from.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::PathBuf;
use std::{fs, io};

use serde_json::{Map, Value};

use crate::{Error, Result};

/// A checkpoint's text files, under the names that they have on the Hub. Each is read on demand.
#[derive(Clone, Debug)]
pub struct Files(Place);

#[derive(Clone, Debug)]
enum Place {
    Folder(PathBuf),
    Memory(HashMap<String, String>),
}

impl Files {
    /// The files in a model folder.
    pub fn folder(path: impl Into<PathBuf>) -> Self {
        Self(Place::Folder(path.into()))
    }

    /// Files given as pairs of name and text, such as those made from GGUF metadata.
    pub fn memory(files: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        Self(Place::Memory(
            files.into_iter().map(|(name, text)| (name.into(), text.into())).collect(),
        ))
    }

    pub(crate) fn text(&self, name: &'static str) -> Result<Option<Cow<'_, str>>> {
        let mut text = match &self.0 {
            Place::Memory(files) => files.get(name).map(Cow::from),
            Place::Folder(path) => match fs::read_to_string(path.join(name)) {
                Ok(text) => Some(text.into()),
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                Err(error) => return Err(Error::file(name, error)),
            },
        };
        if let Some(text) = text.as_mut().filter(|text| text.starts_with('\u{feff}')) {
            text.to_mut().remove(0);
        }
        Ok(text)
    }

    /// The JSON object in a file, or null, which has no fields, if there is no such file.
    pub(crate) fn json(&self, name: &'static str) -> Result<Value> {
        let Some(text) = self.text(name)? else { return Ok(Value::Null) };
        serde_json::from_str(&text).map(Value::Object).map_err(|error| Error::file(name, error))
    }

    /// The spellings of `bos_token`, `eos_token` and their like.
    pub(crate) fn named_tokens(&self, tokenizer_config: &Value) -> Result<Map<String, Value>> {
        let legacy = self.json("special_tokens_map.json")?;
        let sources = [&legacy, &tokenizer_config["extra_special_tokens"], tokenizer_config];
        let fields = sources.into_iter().filter_map(Value::as_object).flatten();
        let spellings =
            fields.filter(|(name, _)| name.ends_with("_token")).filter_map(|(name, token)| {
                Some((name.clone(), token.as_str().or(token["content"].as_str())?.into()))
            });
        Ok(spellings.collect())
    }
}
