//! Reads a request's JSON, naming the field at fault.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, DeserializeOwned, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use crate::error::{Error, Kind, Result};

/// The top level of a request. A field that is null is absent, and unknown ones are ignored.
pub(crate) struct Fields(Map<String, Value>);

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let mut fields: Map<String, Value> = serde_json::from_slice(body).map_err(|cause| {
            Error::new(Kind::Invalid, format!("the body must be a JSON object: {cause}"))
        })?;
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields))
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let read = |value| {
            serde_path_to_error::deserialize(value).map_err(|error| {
                let field = match error.path().to_string() {
                    path if path == "." => name.into(),
                    path if path.starts_with('[') => format!("{name}{path}"),
                    path => format!("{name}.{path}"),
                };
                Error::invalid(&field, error.inner())
            })
        };
        self.0.get(name).map(read).transpose()
    }

    pub fn or_default<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        Ok(self.get(name)?.unwrap_or_default())
    }

    pub fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| Error::invalid(name, "this field is required"))
    }

    /// Refuses a field that would change the answer, unless it has the value that changes nothing.
    pub fn refuse(&self, name: &str, harmless: Value, advice: &str) -> Result<()> {
        match self.0.get(name) {
            Some(value) if *value != harmless => {
                Err(Error::invalid(name, format_args!("this is not supported; {advice}")))
            }
            _ => Ok(()),
        }
    }
}

/// A list, for which a string stands as its one item.
pub(super) struct TextOrList<T>(pub Vec<T>);

impl<T> Default for TextOrList<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

// An untagged enum would hide what is wrong inside the list.
impl<'de, T: Deserialize<'de> + From<String>> Deserialize<'de> for TextOrList<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Either(PhantomData)).map(Self)
    }
}

struct Either<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de> + From<String>> Visitor<'de> for Either<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string or a list")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        Ok(vec![text.to_owned().into()])
    }

    fn visit_unit<E: de::Error>(self) -> Result<Vec<T>, E> {
        Ok(Vec::new())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items))
    }
}
