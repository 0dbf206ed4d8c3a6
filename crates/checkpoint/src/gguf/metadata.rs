//! The key-value pairs of a GGUF file.

use std::borrow::Cow;
use std::collections::HashMap;

use bytes::Bytes;
use serde_json::Value;

use super::cursor::{ARRAY, Cursor, Fault, STRING};

/// A GGUF file's metadata. Values are decoded on demand, since a vocabulary is large.
pub struct Metadata {
    bytes: Bytes,
    /// The type and the position of each value.
    entries: HashMap<String, (u32, usize)>,
}

impl Metadata {
    pub(super) fn read(bytes: &Bytes, cursor: &mut Cursor<'_>, count: u64) -> Result<Self, Fault> {
        let mut entries = HashMap::new();
        for _ in 0..count {
            let (key, kind) = (cursor.string()?, cursor.u32()?);
            entries.insert(key.into_owned(), (kind, cursor.position()));
            cursor.skip(kind)?;
        }
        Ok(Self { bytes: bytes.clone(), entries })
    }

    /// The value of a key, or null.
    pub fn get(&self, key: &str) -> Value {
        let value = match self.entries.get(key) {
            Some((ARRAY, _)) => {
                self.array(key, |cursor, kind| cursor.scalar(kind).ok()).map(Value::Array)
            }
            Some(&(kind, position)) => Cursor::new(&self.bytes, position).scalar(kind).ok(),
            None => None,
        };
        value.unwrap_or_default()
    }

    pub(super) fn count(&self, key: &str) -> Option<u64> {
        self.get(key).as_u64()
    }

    pub(super) fn strings(&self, key: &str) -> Option<Vec<Cow<'_, str>>> {
        self.array(key, |cursor, kind| (kind == STRING).then(|| cursor.string().ok())?)
    }

    pub(super) fn numbers(&self, key: &str) -> Option<Vec<f32>> {
        self.array(key, |cursor, kind| Some(cursor.scalar(kind).ok()?.as_f64()? as f32))
    }

    fn array<'a, T>(
        &'a self,
        key: &str,
        item: impl Fn(&mut Cursor<'a>, u32) -> Option<T>,
    ) -> Option<Vec<T>> {
        let &(_, position) = self.entries.get(key).filter(|(kind, _)| *kind == ARRAY)?;
        let mut cursor = Cursor::new(&self.bytes, position);
        let (kind, count) = (cursor.u32().ok()?, cursor.u64().ok()?);
        (0..count).map(|_| item(&mut cursor, kind)).collect()
    }

    /// The name of the mix of tensor types that the file declares.
    pub(crate) fn file_type(&self) -> Option<&'static str> {
        Some(match self.count("general.file_type")? {
            2 => "Q4_0",
            3 => "Q4_1",
            7 => "Q8_0",
            8 => "Q5_0",
            9 => "Q5_1",
            10 => "Q2_K",
            11 => "Q3_K_S",
            12 => "Q3_K_M",
            13 => "Q3_K_L",
            14 => "Q4_K_S",
            15 => "Q4_K_M",
            16 => "Q5_K_S",
            17 => "Q5_K_M",
            18 => "Q6_K",
            21 => "Q2_K_S",
            25 => "IQ4_NL",
            30 => "IQ4_XS",
            38 => "MXFP4",
            _ => return None,
        })
    }
}
