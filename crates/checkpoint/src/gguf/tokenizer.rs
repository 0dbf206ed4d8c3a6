//! Turns a GGUF file's vocabulary into a `tokenizer.json`.

use std::borrow::Cow;
use std::collections::HashMap;

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::Metadata;
use crate::{Error, Result};

const SPACE_MARK: &str = "▁";
const CONTRACTIONS: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const BLANKS: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// What merges can make.
    Piece,
    Control,
    /// Text that is matched whole.
    Added,
    /// A raw byte, or padding.
    Other,
}

pub(super) struct Vocabulary<'a> {
    texts: Vec<Cow<'a, str>>,
    kinds: Vec<Kind>,
}

impl<'a> Vocabulary<'a> {
    pub fn read(metadata: &'a Metadata) -> Option<Self> {
        let texts = metadata.strings("tokenizer.ggml.tokens")?;
        let types = metadata.numbers("tokenizer.ggml.token_type").unwrap_or_default();
        let kind = |id: usize| match types.get(id).map_or(1, |&kind| kind as i32) {
            1 => Kind::Piece,
            2 | 3 => Kind::Control,
            4 => Kind::Added,
            _ => Kind::Other,
        };
        Some(Self { kinds: (0..texts.len()).map(kind).collect(), texts })
    }

    pub fn entries(&self) -> impl Iterator<Item = (usize, &str, Kind)> {
        self.texts
            .iter()
            .zip(&self.kinds)
            .enumerate()
            .map(|(id, (text, &kind))| (id, &**text, kind))
    }

    /// SentencePiece has scores in place of merges: any two pieces may join, best score first.
    fn derive_merges(&self, scores: &[f32]) -> Vec<(&str, &str)> {
        let pieces = || self.entries().filter(|(_, _, kind)| *kind == Kind::Piece);
        let ids: HashMap<_, _> = pieces().map(|(id, text, _)| (text, id)).collect();
        let mut merges = Vec::new();
        for (id, text, _) in pieces() {
            let splits = text.char_indices().skip(1).map(|(at, _)| text.split_at(at));
            merges.extend(
                splits
                    .filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right))
                    .map(|pair| (id, pair)),
            );
        }
        merges.sort_by(|(a, a_pair), (b, b_pair)| {
            scores[*b]
                .total_cmp(&scores[*a])
                .then(a.cmp(b))
                .then(b_pair.0.len().cmp(&a_pair.0.len()))
        });
        merges.into_iter().map(|(_, pair)| pair).collect()
    }

    /// Gemma lists runs of blanks as added tokens. As pieces that merge first, longest first, they
    /// split text the same way, and also do so where added tokens are not looked for.
    fn make_blank_runs_pieces(&mut self, scores: &mut [f32]) {
        for ((text, kind), score) in self.texts.iter_mut().zip(&mut self.kinds).zip(scores) {
            if *kind == Kind::Added
                && text.chars().all(|letter| matches!(letter, ' ' | '\t' | '\n' | '▁'))
            {
                *score = text.chars().count() as f32;
                *text = text.replace(' ', SPACE_MARK).into();
                *kind = Kind::Piece;
            }
        }
    }
}

impl Serialize for Vocabulary<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.entries().map(|(id, text, _)| (text, id)))
    }
}

/// What happens to text before and after the merges.
#[derive(Serialize)]
struct Pipeline {
    normalizer: Value,
    pre_tokenizer: Value,
    decoder: Value,
    #[serde(skip)]
    whole_words_first: bool,
    #[serde(skip)]
    starts_with_bos: bool,
}

#[derive(Serialize)]
struct TokenizerFile<'a> {
    version: &'a str,
    added_tokens: Vec<Value>,
    #[serde(flatten)]
    pipeline: &'a Pipeline,
    post_processor: Value,
    model: Bpe<'a>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "BPE")]
struct Bpe<'a> {
    byte_fallback: bool,
    ignore_merges: bool,
    vocab: &'a Vocabulary<'a>,
    merges: Vec<(&'a str, &'a str)>,
}

pub(crate) fn tokenizer(metadata: &Metadata) -> Result<Vec<u8>> {
    let lacks = |what: &str| {
        Error::Incomplete(format!(
            "the GGUF file has no {what} for its tokenizer; convert the model again"
        ))
    };
    let mut vocabulary = Vocabulary::read(metadata).ok_or_else(|| lacks("vocabulary"))?;
    let flag = |key: &str| metadata.get(&format!("tokenizer.ggml.{key}")).as_bool();
    let model = metadata.get("tokenizer.ggml.model");
    let pipeline = match model.as_str() {
        Some("gpt2") => byte_level(&metadata.get("tokenizer.ggml.pre"))?,
        Some("llama" | "gemma4") => {
            marked_spaces(flag("add_space_prefix").unwrap_or(model == "llama"))
        }
        _ => return Err(unsupported("tokenizer", &model)),
    };

    let listed = metadata.strings("tokenizer.ggml.merges");
    let merges = if model == "llama" {
        let scores = metadata
            .numbers("tokenizer.ggml.scores")
            .filter(|scores| scores.len() == vocabulary.texts.len());
        let mut scores = scores.ok_or_else(|| lacks("scores"))?;
        vocabulary.make_blank_runs_pieces(&mut scores);
        vocabulary.derive_merges(&scores)
    } else {
        let pairs = listed
            .as_ref()
            .and_then(|merges| merges.iter().map(|merge| merge.split_once(' ')).collect());
        pairs.ok_or_else(|| lacks("valid merges"))?
    };

    let added = vocabulary
        .entries()
        .filter(|(_, text, kind)| matches!(kind, Kind::Control | Kind::Added) && !text.is_empty());
    let added = added.map(|(id, text, kind)| {
        json!({"id": id, "content": text, "special": kind == Kind::Control,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let bos = metadata
        .count("tokenizer.ggml.bos_token_id")
        .filter(|_| flag("add_bos_token").unwrap_or(pipeline.starts_with_bos));
    let file = TokenizerFile {
        version: "1.0",
        added_tokens: added.collect(),
        pipeline: &pipeline,
        post_processor: bos
            .and_then(|id| Some(prefix_with(id, vocabulary.texts.get(id as usize)?)))
            .unwrap_or_default(),
        model: Bpe {
            byte_fallback: model != "gpt2",
            ignore_merges: pipeline.whole_words_first,
            vocab: &vocabulary,
            merges,
        },
    };
    serde_json::to_vec(&file).map_err(|cause| Error::Unsupported(cause.to_string()))
}

/// GGUF names a model's splitting pattern instead of storing it. Each must come out spelled as its
/// maker spells it, since that is how the tokenizer recognises the ones that it has fast code for.
fn byte_level(name: &Value) -> Result<Pipeline> {
    let words = |marks: &str, digits: &str| {
        let letter = if marks.is_empty() { r"\p{L}".into() } else { format!(r"[\p{{L}}{marks}]") };
        format!(
            r"{CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?{letter}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{BLANKS}"
        )
    };
    let cased_words = |ending: &str, digits: &str| {
        let (lead, upper, lower) = (
            r"[^\r\n\p{L}\p{N}]?",
            r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
            r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
        );
        format!(
            r"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{BLANKS}"
        )
    };
    let split = |pattern: String| {
        json!({"type": "Split", "pattern": {"Regex": pattern},
               "behavior": "Isolated", "invert": false})
    };
    let bytes = |use_regex: bool| {
        json!({"type": "ByteLevel", "use_regex": use_regex,
               "add_prefix_space": false, "trim_offsets": false})
    };
    let family = name.as_str().unwrap_or_default();
    let is_llama3 = matches!(family, "llama3" | "llama-v3" | "llama-bpe" | "falcon3");
    let is_tekken = matches!(family, "tekken" | "pixtral");
    let is_qwen2 = matches!(family, "qwen2" | "deepseek-r1-qwen");
    let steps = match family {
        "gpt-2" => vec![bytes(true)],
        "smollm" | "starcoder" => {
            vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)]
        }
        "qwen35" => vec![split(words(r"\p{M}", r"\p{N}")), bytes(false)],
        "gpt-4o" => {
            vec![split(cased_words(&format!("{CONTRACTIONS}?"), r"\p{N}{1,3}")), bytes(false)]
        }
        _ if is_llama3 => vec![split(words("", r"\p{N}{1,3}")), bytes(false)],
        _ if is_qwen2 => vec![split(words("", r"\p{N}")), bytes(false)],
        _ if is_tekken => vec![split(cased_words("", r"\p{N}")), bytes(false)],
        _ => return Err(unsupported("pre-tokenizer", name)),
    };
    Ok(Pipeline {
        normalizer: if is_qwen2 || family == "qwen35" {
            json!({"type": "NFC"})
        } else {
            Value::Null
        },
        pre_tokenizer: json!({"type": "Sequence", "pretokenizers": steps}),
        decoder: bytes(true),
        whole_words_first: is_llama3 || is_tekken || family == "gpt-4o",
        starts_with_bos: is_llama3 || is_tekken,
    })
}

/// SentencePiece's way: spaces become a mark, and unknown characters become bytes.
fn marked_spaces(space_prefix: bool) -> Pipeline {
    let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let mut normalizer = replace(" ", SPACE_MARK);
    let mut decoders =
        vec![replace(SPACE_MARK, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if space_prefix {
        normalizer = json!({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": SPACE_MARK}, normalizer]});
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    Pipeline {
        normalizer,
        pre_tokenizer: Value::Null,
        decoder: json!({"type": "Sequence", "decoders": decoders}),
        whole_words_first: false,
        starts_with_bos: true,
    }
}

fn prefix_with(id: u64, token: &str) -> Value {
    let first = json!({"SpecialToken": {"id": token, "type_id": 0}});
    let text = |name: &str| json!({"Sequence": {"id": name, "type_id": 0}});
    json!({
        "type": "TemplateProcessing",
        "single": [first, text("A")],
        "pair": [first, text("A"), first, text("B")],
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]}},
    })
}

fn unsupported(what: &str, name: &Value) -> Error {
    Error::Unsupported(format!(
        "the GGUF {what} {name} is not supported; use a safetensors or MLX version of the model"
    ))
}
