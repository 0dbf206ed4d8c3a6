//! The names of models and of their snapshots.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const LOCAL_PREFIX: &str = "local:";
const MAX_NAME_LEN: usize = 96;
const MAX_QUANT_LEN: usize = 32;

/// A model by name: `REPO`, `NAMESPACE/REPO`, either with `:QUANT`, or `local:NAME`.
///
/// It means that model's newest install. As on the Hub, case does not matter.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ModelRef(Origin);

#[derive(Clone, Debug)]
enum Origin {
    Hub { repo: String, quant: Option<String> },
    Local { name: String },
}

/// One immutable install: `REPO@COMMIT` or `local:NAME@SHA256`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SnapshotId {
    model: ModelRef,
    revision: String,
}

/// Either way of naming a model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Selector {
    /// The newest install of a model.
    Newest(ModelRef),
    /// One install.
    Exact(SnapshotId),
}

impl ModelRef {
    /// Checks a reference. Every part of one that passes is safe in a path and in a URL.
    pub fn parse(text: &str) -> Result<Self> {
        if let Some(name) = text.strip_prefix(LOCAL_PREFIX) {
            return Self::local(name);
        }
        let (repo, quant) =
            text.split_once(':').map_or((text, None), |(repo, quant)| (repo, Some(quant)));
        // The Hub forbids `--`, which leaves it free to stand for `/` in the store.
        let repo_is_valid =
            !repo.contains("--") && repo.splitn(2, '/').all(|part| is_name(part, MAX_NAME_LEN));
        if !repo_is_valid || quant.is_some_and(|quant| !is_name(quant, MAX_QUANT_LEN)) {
            return Err(Error::InvalidReference(text.into()));
        }
        Ok(Self(Origin::Hub { repo: repo.into(), quant: quant.map(String::from) }))
    }

    /// The reference `local:NAME`.
    pub fn local(name: &str) -> Result<Self> {
        if !is_name(name, MAX_NAME_LEN) {
            return Err(Error::InvalidName(name.into()));
        }
        Ok(Self(Origin::Local { name: name.into() }))
    }

    /// The Hub repository, unless the model is local.
    pub fn repo(&self) -> Option<&str> {
        match &self.0 {
            Origin::Hub { repo, .. } => Some(repo),
            Origin::Local { .. } => None,
        }
    }

    /// The label that picks a GGUF file from the repository.
    pub fn quant(&self) -> Option<&str> {
        match &self.0 {
            Origin::Hub { quant, .. } => quant.as_deref(),
            Origin::Local { .. } => None,
        }
    }

    /// A file name that only this model has, on file systems that ignore case too.
    pub(crate) fn key(&self) -> String {
        let key = match &self.0 {
            Origin::Hub { repo, quant: None } => format!("hub+{}", repo.replace('/', "--")),
            Origin::Hub { repo, quant: Some(quant) } => {
                format!("hub+{}+{quant}", repo.replace('/', "--"))
            }
            Origin::Local { name } => format!("local+{name}"),
        };
        key.to_ascii_lowercase()
    }

    /// The inverse of [`Self::key`], up to case.
    pub(crate) fn from_key(key: &str) -> Option<Self> {
        match key.split_once('+')? {
            ("hub", rest) => Self::parse(&rest.replacen("--", "/", 1).replacen('+', ":", 1)).ok(),
            ("local", name) => Self::local(name).ok(),
            _ => None,
        }
    }
}

fn is_name(text: &str, max_len: usize) -> bool {
    text.len() <= max_len
        && !text.is_empty()
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        && !text.starts_with(['.', '-'])
        && !text.ends_with(['.', '-'])
        && !text.contains("..")
}

impl SnapshotId {
    /// Joins a model and its commit or, for a local model, the SHA-256 of its contents.
    pub fn new(model: ModelRef, revision: &str) -> Result<Self> {
        let digits = if model.repo().is_some() { 40 } else { 64 };
        if revision.len() != digits || !revision.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(Error::InvalidSnapshotId(format!("{model}@{revision}")));
        }
        Ok(Self { model, revision: revision.to_ascii_lowercase() })
    }

    /// Checks a snapshot id.
    pub fn parse(text: &str) -> Result<Self> {
        let (model, revision) =
            text.split_once('@').ok_or_else(|| Error::InvalidSnapshotId(text.into()))?;
        Self::new(ModelRef::parse(model)?, revision)
    }

    /// The model that this is a snapshot of.
    pub fn model(&self) -> &ModelRef {
        &self.model
    }

    /// The commit or content hash.
    pub fn revision(&self) -> &str {
        &self.revision
    }
}

impl Selector {
    /// Checks a reference or a snapshot id.
    pub fn parse(text: &str) -> Result<Self> {
        if text.contains('@') {
            SnapshotId::parse(text).map(Self::Exact)
        } else {
            ModelRef::parse(text).map(Self::Newest)
        }
    }

    /// The model that is named.
    pub fn model(&self) -> &ModelRef {
        match self {
            Self::Newest(model) => model,
            Self::Exact(id) => id.model(),
        }
    }
}

impl PartialEq for ModelRef {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for ModelRef {}

impl From<&ModelRef> for Selector {
    fn from(model: &ModelRef) -> Self {
        Self::Newest(model.clone())
    }
}

impl From<&SnapshotId> for Selector {
    fn from(id: &SnapshotId) -> Self {
        Self::Exact(id.clone())
    }
}

impl From<&Selector> for Selector {
    fn from(selector: &Self) -> Self {
        selector.clone()
    }
}

impl fmt::Display for ModelRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Origin::Hub { repo, quant: None } => f.write_str(repo),
            Origin::Hub { repo, quant: Some(quant) } => write!(f, "{repo}:{quant}"),
            Origin::Local { name } => write!(f, "{LOCAL_PREFIX}{name}"),
        }
    }
}

impl fmt::Display for SnapshotId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.model, self.revision)
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Newest(model) => model.fmt(f),
            Self::Exact(id) => id.fmt(f),
        }
    }
}

macro_rules! convert_as_text {
    ($($name:ty),*) => {$(
        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                Self::parse(text)
            }
        }

        impl TryFrom<String> for $name {
            type Error = Error;

            fn try_from(text: String) -> Result<Self> {
                Self::parse(&text)
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> Self {
                value.to_string()
            }
        }
    )*};
}

convert_as_text!(ModelRef, SnapshotId, Selector);

#[cfg(test)]
mod tests {
    use std::path::{Component, Path};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn every_form_prints_as_it_was_written() {
        let exact = format!("a/b:Q4_K_M@{}", "0f".repeat(20));
        let local = format!("local:mine@{}", "0f".repeat(32));
        for text in [
            "gpt2",
            "mlx-community/Qwen3.5-4B-4bit",
            "a/b-GGUF:UD-Q4_K_XL",
            "local:My.Model",
            &exact,
            &local,
        ] {
            assert_eq!(Selector::parse(text).unwrap().to_string(), text);
        }
    }

    #[test]
    fn paths_and_short_revisions_are_not_names() {
        for text in [
            "",
            "..",
            "../a",
            "a/..",
            "/a",
            "a/",
            "a/b/c",
            "a--b",
            "a/b:",
            "a/b:../c",
            "local:",
            "local:a/b",
            "a b",
            "a/b@main",
        ] {
            assert!(Selector::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn case_does_not_matter() {
        assert_eq!(
            ModelRef::parse("Org/Model:q4_0").unwrap(),
            ModelRef::parse("org/model:Q4_0").unwrap()
        );
        assert_ne!(ModelRef::parse("local:a").unwrap(), ModelRef::parse("local/a").unwrap());
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_key_is_one_file_name_that_leads_back_to_its_model(text in "(local:)?[aB1aB1._/:+-]{1,7}") {
            if let Ok(model) = ModelRef::parse(&text) {
                let key = model.key();
                prop_assert_eq!(Path::new(&key).components().collect::<Vec<_>>(), [Component::Normal(key.as_ref())]);
                prop_assert_eq!(ModelRef::from_key(&key).unwrap().to_string(), text.to_ascii_lowercase());
            }
        }
    }
}
