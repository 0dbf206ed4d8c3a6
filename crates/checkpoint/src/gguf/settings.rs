//! A GGUF file's template, special tokens and sampling defaults, as `transformers` would store them.

use serde_json::{Value, json};

use super::Metadata;
use super::tokenizer::{Kind, Vocabulary};

/// Control tokens that end a turn. GGUF has room for only three, and often records just one.
const TURN_ENDS: [&str; 11] = [
    "</s>",
    "<eos>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<turn|>",
    "<|return|>",
    "<|call|>",
];

/// Gemma 4 waits for a tool's result here, though the token is not marked as a control token.
const AWAITS_TOOL: &str = "<|tool_response>";

pub(crate) fn tokenizer_config(metadata: &Metadata) -> Value {
    let tokens = metadata.strings("tokenizer.ggml.tokens").unwrap_or_default();
    let spelling = |role: &str| {
        json!(
            metadata
                .count(&format!("tokenizer.ggml.{role}_token_id"))
                .and_then(|id| tokens.get(id as usize))
        )
    };
    let mut template = metadata.get("tokenizer.chat_template");
    if let Value::Array(names) = metadata.get("tokenizer.chat_templates") {
        let named = names
            .iter()
            .filter_map(Value::as_str)
            .map(|name| (name, metadata.get(&format!("tokenizer.chat_template.{name}"))));
        let all = [("default", template)]
            .into_iter()
            .chain(named)
            .filter(|(_, template)| template.is_string());
        template =
            all.map(|(name, template)| json!({"name": name, "template": template})).collect();
    }
    present([
        ("chat_template", template),
        ("bos_token", spelling("bos")),
        ("eos_token", spelling("eos")),
        ("unk_token", spelling("unknown")),
        ("pad_token", spelling("padding")),
    ])
}

pub(crate) fn generation_config(metadata: &Metadata) -> Value {
    let declared = ["eos", "eot", "eom"]
        .iter()
        .filter_map(|role| metadata.count(&format!("tokenizer.ggml.{role}_token_id")));
    let mut ends: Vec<_> = declared.collect();
    for (id, text, kind) in Vocabulary::read(metadata).iter().flat_map(Vocabulary::entries) {
        if (kind == Kind::Control && TURN_ENDS.contains(&text))
            || (kind != Kind::Piece && text == AWAITS_TOOL)
        {
            ends.push(id as u64);
        }
    }
    ends.sort_unstable();
    ends.dedup();
    let sampling = |key: &str| metadata.get(&format!("general.sampling.{key}"));
    present([
        ("eos_token_id", json!(ends)),
        ("do_sample", json!(sampling("temp").as_f64().map(|temperature| temperature > 0.0))),
        ("temperature", sampling("temp")),
        ("top_k", sampling("top_k")),
        ("top_p", sampling("top_p")),
        ("min_p", sampling("min_p")),
        ("repetition_penalty", sampling("penalty_repeat")),
        ("suppress_tokens", metadata.get("tokenizer.ggml.suppress_tokens")),
    ])
}

fn present<const N: usize>(entries: [(&str, Value); N]) -> Value {
    entries.into_iter().filter(|(_, value)| !value.is_null()).collect()
}
