//! Text files in the encodings that people save them in. What is read can be written back as it was.

use std::collections::HashSet;
use std::io;

const BOM: &str = "\u{feff}";

/// A file's text, with its own line ends and without a byte-order mark.
pub struct Text {
    pub content: String,
    encoding: Encoding,
}

#[derive(Clone, Copy, Default)]
enum Encoding {
    #[default]
    Utf8,
    MarkedUtf8,
    Utf16 {
        is_little_endian: bool,
    },
    /// Any other bytes, each taken as one character, so that all of them survive an edit.
    Latin1,
}

impl Text {
    pub fn empty() -> Self {
        Self { content: String::new(), encoding: Encoding::default() }
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        let binary = || io::Error::new(io::ErrorKind::InvalidData, "it is not a text file");
        let (content, encoding) = match (bytes, str::from_utf8(bytes)) {
            ([0xff, 0xfe, rest @ ..] | [0xfe, 0xff, rest @ ..], _) => {
                let (units, []) = rest.as_chunks() else { return Err(binary()) };
                // UTF-32 begins with the same mark.
                if units.contains(&[0, 0]) {
                    return Err(binary());
                }
                let is_little_endian = bytes[0] == 0xff;
                let unit = if is_little_endian { u16::from_le_bytes } else { u16::from_be_bytes };
                let content = char::decode_utf16(units.iter().copied().map(unit));
                let content = content.collect::<Result<_, _>>().map_err(|_| binary())?;
                (content, Encoding::Utf16 { is_little_endian })
            }
            _ if bytes.contains(&0) => return Err(binary()),
            (_, Ok(text)) => match text.strip_prefix(BOM) {
                Some(text) => (text.into(), Encoding::MarkedUtf8),
                None => (text.into(), Encoding::Utf8),
            },
            (_, Err(_)) => (bytes.iter().copied().map(char::from).collect(), Encoding::Latin1),
        };
        Ok(Self { content, encoding })
    }

    /// Other content, in this file's encoding.
    pub fn encode(&self, content: &str) -> io::Result<Vec<u8>> {
        match self.encoding {
            Encoding::Utf8 => Ok(content.into()),
            Encoding::MarkedUtf8 => Ok([BOM, content].concat().into()),
            Encoding::Utf16 { is_little_endian } => {
                let bytes = if is_little_endian { u16::to_le_bytes } else { u16::to_be_bytes };
                Ok(BOM.encode_utf16().chain(content.encode_utf16()).flat_map(bytes).collect())
            }
            Encoding::Latin1 => {
                // The real encoding is not known, so neither are the bytes of a new character.
                let known: HashSet<_> =
                    self.content.chars().filter(|old| !old.is_ascii()).collect();
                let byte = |char: char| match u8::try_from(char) {
                    Ok(byte) if char.is_ascii() || known.contains(&char) => Ok(byte),
                    _ => Err(io::Error::other(format!(
                        "it is not UTF-8, so `{char}` cannot be added. Use ASCII, or convert the \
                        file with iconv first"
                    ))),
                };
                content.chars().map(byte).collect()
            }
        }
    }

    /// New text, with the line ends that most of this file has.
    pub fn with_line_ends(&self, text: &str) -> String {
        let (all, windows) =
            (self.content.matches('\n').count(), self.content.matches("\r\n").count());
        match all {
            0 => text.into(),
            _ if 2 * windows > all => text.replace("\r\n", "\n").replace('\n', "\r\n"),
            _ => text.replace("\r\n", "\n"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn whatever_decodes_encodes_to_the_same_bytes(
            mark in prop::sample::select(vec![&b""[..], b"\xff\xfe", b"\xfe\xff", b"\xef\xbb\xbf"]),
            rest in prop::collection::vec(any::<u8>(), 0..12),
        ) {
            let bytes = [mark, &rest].concat();
            if let Ok(text) = Text::decode(&bytes) {
                prop_assert_eq!(text.encode(&text.content).unwrap(), bytes);
            }
        }
    }
}
