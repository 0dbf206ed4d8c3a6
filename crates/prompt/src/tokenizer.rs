//! Text to token ids, and token ids to bytes.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use serde_json::Value;
use tokenizers::pipeline::Model;
use tokenizers::{DecodeOptions, EncodeOptions};

use crate::tokenizer_file::canonical;
use crate::{Error, Files, Result};

const FILE: &str = "tokenizer.json";

/// A checkpoint's tokenizer. It never truncates or pads.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    added: BTreeMap<u32, Added>,
    byte_level: bool,
    /// Held while encoding. The library keeps another table of words for each thread that encodes at
    /// once, and each grows to 6 MB and is never freed.
    turn: Mutex<()>,
}

struct Added {
    spelling: String,
    special: bool,
}

impl Tokenizer {
    pub(crate) fn load(files: &Files, config: &Value) -> Result<Self> {
        let text = files.text(FILE)?.ok_or(Error::NoTokenizer)?;
        let inner = canonical(&text, config).and_then(|text| tokenizers::from_json(&text));
        let inner = inner.map_err(|error| Error::file(FILE, error))?;
        let added = inner.get_added_vocabulary().get_added_tokens_decoder();
        let added = added
            .map(|(id, token)| (id, Added { spelling: token.content, special: token.special }))
            .collect();
        let byte_level = matches!(inner.get_model(), Model::BPE(model) if model.is_byte_level());
        Ok(Self { inner, added, byte_level, turn: Mutex::default() })
    }

    /// Encodes a document: the tokenizer adds its start token, if it has one and the text does not
    /// begin with it. Control tokens that are spelled out become real ones.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = self.run(text, EncodeOptions::default())?;
        if matches!(tokens[..], [first, second, ..] if first == second && self.run("", EncodeOptions::default())? == [first])
        {
            tokens.remove(0);
        }
        Ok(tokens)
    }

    /// Encodes text and adds nothing to it. Control tokens that are spelled out become real ones.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        self.run(text, EncodeOptions::no_specials())
    }

    fn run(&self, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let mut tokens = Vec::new();
        let encoded = self.inner.encode_into(
            text,
            &options.without_padding().without_truncation(),
            &mut tokens,
        );
        encoded.map_err(|error| Error::Encode(error.to_string()))?;
        Ok(tokens.into_iter().map(u32::from).collect())
    }

    /// The text of some tokens, control tokens included.
    pub fn decode(&self, tokens: &[u32]) -> String {
        String::from_utf8_lossy(
            &tokens.iter().flat_map(|&token| self.bytes(token)).collect::<Vec<_>>(),
        )
        .into_owned()
    }

    /// The bytes that a token stands for, which may be part of a character. An unused id has none.
    pub fn bytes(&self, token: u32) -> Vec<u8> {
        let piece = match self.added.get(&token) {
            Some(added) if self.byte_level || added.special => {
                return added.spelling.clone().into_bytes();
            }
            _ => self.inner.id_to_token(token).unwrap_or_default(),
        };
        if self.byte_level {
            return piece.chars().map(byte_of).collect();
        }
        let hex = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
            Some(byte) => vec![byte],
            None => piece.replace('▁', " ").into_bytes(),
        }
    }

    /// One more than the highest id.
    pub(crate) fn size(&self) -> u32 {
        let added = self.added.last_key_value().map_or(0, |(token, _)| token + 1);
        added.max(self.inner.get_vocab_size(false) as u32)
    }

    /// The id of the added token with this spelling.
    pub fn added_token(&self, spelling: &str) -> Option<u32> {
        self.inner.token_to_id(spelling).filter(|token| self.added.contains_key(token))
    }

    /// Whether a token is marked as special, and so is no part of the text.
    pub fn is_special(&self, token: u32) -> bool {
        self.added.get(&token).is_some_and(|added| added.special)
    }

    /// The special tokens, and the tags among the other added tokens that `is_markup` accepts.
    pub(crate) fn control_tokens(
        &self,
        is_markup: impl Fn(&str) -> bool,
    ) -> impl Iterator<Item = (u32, &str)> {
        let controls = self.added.iter().filter(move |(_, added)| {
            added.special || is_tag(&added.spelling) && is_markup(&added.spelling)
        });
        controls.map(|(&token, added)| (token, added.spelling.as_str()))
    }

    /// Whether a text's first token begins with a space that is no part of the text.
    pub(crate) fn pads_first_word(&self) -> Result<bool> {
        let tokens = self.encode_bare("a")?;
        let decoded = self.inner.decode(&tokens, &DecodeOptions::default());
        Ok(self.decode(&tokens) == " a" && decoded.is_ok_and(|text| text == "a"))
    }
}

pub(crate) fn is_tag(spelling: &str) -> bool {
    spelling.starts_with(['<', '[']) && spelling.ends_with(['>', ']'])
}

/// Undoes the byte-level alphabet, which moves the unprintable bytes to U+0100 and up, in order.
fn byte_of(symbol: char) -> u8 {
    match u32::from(symbol) {
        code @ 0x100..=0x120 => (code - 0x100) as u8,
        code @ 0x121..=0x142 => (code - 0x121 + 0x7f) as u8,
        0x143 => 0xad,
        code => code as u8,
    }
}
