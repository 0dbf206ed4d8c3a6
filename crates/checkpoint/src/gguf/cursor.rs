//! Reads the values of a GGUF header.

use std::borrow::Cow;
use std::path::Path;

use serde_json::Value;

use crate::Error;

pub(super) const STRING: u32 = 8;
pub(super) const ARRAY: u32 = 9;

/// Why a header could not be read.
pub(super) enum Fault {
    /// It goes on past the bytes at hand.
    Ended,
    Invalid(String),
    Refused(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl Fault {
    pub fn into_error(self, path: &Path) -> Error {
        match self {
            Self::Ended => Error::damaged(path, "it is cut short, within its header"),
            Self::Invalid(reason) => Error::damaged(path, reason),
            Self::Refused(error) => error,
        }
    }
}

pub(super) struct Cursor<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8], position: usize) -> Self {
        Self { bytes, position }
    }

    pub fn position(&self) -> usize {
        self.position
    }

    pub fn take(&mut self, len: u64) -> Result<&'a [u8], Fault> {
        let taken = self.bytes[self.position..].get(..len as usize).ok_or(Fault::Ended)?;
        self.position += taken.len();
        Ok(taken)
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        self.take(N as u64)?.first_chunk().copied().ok_or(Fault::Ended)
    }

    pub fn u32(&mut self) -> Result<u32, Fault> {
        self.fixed().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Fault> {
        self.fixed().map(u64::from_le_bytes)
    }

    fn raw_string(&mut self) -> Result<&'a [u8], Fault> {
        let len = self.u64()?;
        self.take(len)
    }

    pub fn string(&mut self) -> Result<Cow<'a, str>, Fault> {
        self.raw_string().map(String::from_utf8_lossy)
    }

    /// Reads a value that is not an array.
    pub fn scalar(&mut self, kind: u32) -> Result<Value, Fault> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.fixed()?).into(),
            1 => i8::from_le_bytes(self.fixed()?).into(),
            2 => u16::from_le_bytes(self.fixed()?).into(),
            3 => i16::from_le_bytes(self.fixed()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.fixed()?).into(),
            6 => f32::from_le_bytes(self.fixed()?).into(),
            7 => (self.fixed()? != [0]).into(),
            STRING => self.string()?.into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.fixed()?).into(),
            12 => f64::from_le_bytes(self.fixed()?).into(),
            _ => {
                return Err(Fault::Invalid(format!(
                    "its metadata has a value of the unknown type {kind}"
                )));
            }
        })
    }

    /// Passes over a value of any type, checking that it is all there.
    pub fn skip(&mut self, kind: u32) -> Result<(), Fault> {
        let (kind, count) = if kind == ARRAY { (self.u32()?, self.u64()?) } else { (kind, 1) };
        if kind == STRING {
            return (0..count).try_for_each(|_| self.raw_string().map(drop));
        }
        let mut probe = Cursor::new(&[0; 8], 0);
        probe.scalar(kind)?;
        self.take(count.saturating_mul(probe.position as u64)).map(drop)
    }
}
