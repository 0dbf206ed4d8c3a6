//! A byte-level tokenizer for tests: token `b` is byte `b`, then come the words, then the controls.

use emelex_prompt::{Codec, Files};
use serde_json::{Map, Value, json};

pub const END: &str = "<|im_end|>";

/// A small template in the manner of the Qwen family, with reasoning and JSON calls.
pub const TEMPLATE: &str = "\
{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}\
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content and m.tool_calls %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}\
{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}\
{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}";

/// As in real vocabularies, controls that start with `<|` are special and the others are not.
pub fn tokenizer_json(words: &[Vec<u8>], controls: &[&str]) -> Value {
    let is_printable = |byte: &u8| matches!(byte, 33..=126 | 161..=172 | 174..=255);
    let moved: Vec<u8> = (0..=255).filter(|byte| !is_printable(byte)).collect();
    let symbol = |byte: &u8| {
        moved
            .binary_search(byte)
            .map_or(char::from(*byte), |index| char::from_u32(256 + index as u32).unwrap())
    };
    let pieces = (0..=255).map(|byte| vec![byte]).chain(words.iter().cloned());
    let vocab: Map<_, _> = pieces
        .zip(0..)
        .map(|(bytes, id)| (bytes.iter().map(symbol).collect(), json!(id)))
        .collect();
    let added = controls.iter().zip(vocab.len()..).map(|(content, id)| {
        json!({"id": id, "content": content, "special": content.starts_with("<|"),
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": true})
    });
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true});
    json!({
        "version": "1.0", "added_tokens": added.collect::<Value>(), "normalizer": null, "post_processor": null,
        "pre_tokenizer": byte_level, "decoder": byte_level, "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}

pub fn codec_with(template: &str, words: &[Vec<u8>], controls: &[&str]) -> Codec {
    let tokenizer = tokenizer_json(words, controls).to_string();
    let config = json!({"bos_token": "<bos>", "eos_token": "<eos>", "chat_template": template});
    Codec::load(&Files::memory([
        ("tokenizer.json", tokenizer),
        ("tokenizer_config.json", config.to_string()),
        ("generation_config.json", json!({"do_sample": false}).to_string()),
    ]))
    .unwrap()
}

pub fn codec() -> Codec {
    codec_with(
        TEMPLATE,
        &[],
        &["<|im_start|>", END, "<think>", "</think>", "<tool_call>", "</tool_call>"],
    )
}
