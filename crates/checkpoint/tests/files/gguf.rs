use std::fs;

use emelex_checkpoint::Checkpoint;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::assert_refused;

const Q8_0: u32 = 8;

fn encoded(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(text) => (8, [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()),
        Value::Array(items) => {
            let head =
                [&encoded(&items[0]).0.to_le_bytes()[..], &(items.len() as u64).to_le_bytes()]
                    .concat();
            (9, head.into_iter().chain(items.iter().flat_map(|item| encoded(item).1)).collect())
        }
        number if number.is_f64() => (6, (number.as_f64().unwrap() as f32).to_le_bytes().into()),
        number => (5, (number.as_i64().unwrap() as i32).to_le_bytes().into()),
    }
}

/// A file with one tensor, `w`, of one block of type `kind`: as Q8_0, 32 weights of 1.5.
fn file(metadata: &Value, kind: u32) -> Vec<u8> {
    let entries = metadata.as_object().unwrap();
    let mut bytes = [
        &b"GGUF"[..],
        &3_u32.to_le_bytes(),
        &1_u64.to_le_bytes(),
        &(entries.len() as u64).to_le_bytes(),
    ]
    .concat();
    for (key, value) in entries {
        let (kind, value) = encoded(value);
        bytes.extend([encoded(&json!(key)).1, kind.to_le_bytes().into(), value].concat());
    }
    bytes.extend(
        [
            &encoded(&json!("w")).1[..],
            &1_u32.to_le_bytes(),
            &32_u64.to_le_bytes(),
            &kind.to_le_bytes(),
            &[0; 8],
        ]
        .concat(),
    );
    bytes.resize(bytes.len().next_multiple_of(32), 0);
    [&bytes[..], &[0x00, 0x38], &[3; 32]].concat()
}

fn served(metadata: &Value, name: &str) -> Result<Value, String> {
    let checkpoint =
        Checkpoint::preview_gguf(&[("a.gguf", file(metadata, Q8_0).into())]).unwrap().unwrap();
    checkpoint
        .read(name)
        .map(|bytes| serde_json::from_slice(&bytes.unwrap()).unwrap())
        .map_err(|error| error.to_string())
}

fn sentencepiece() -> Value {
    json!({
        "general.file_type": 7,
        "general.sampling.temp": 0.5,
        "tokenizer.chat_template": "plain",
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.add_space_prefix": false,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.ggml.tokens": ["<eos>", "<bos>", "<end_of_turn>", "</s>", "  ", "▁", "a", "▁a", "aa", "▁aa"],
        "tokenizer.ggml.token_type": [3, 3, 3, 4, 4, 1, 1, 1, 1, 1],
        "tokenizer.ggml.scores": [0.0, 0.0, 0.0, 0.0, 0.0, -9.0, -9.0, -2.0, -1.0, -3.0],
    })
}

#[test]
fn a_whole_file_opens_and_one_cut_anywhere_is_refused() {
    let folder = TempDir::new().unwrap();
    let (path, whole) = (folder.path().join("a.gguf"), file(&sentencepiece(), Q8_0));
    for len in 0..whole.len() {
        fs::write(&path, &whole[..len]).unwrap();
        assert_refused(&path, "a.gguf is damaged: it is cut short");
    }
    fs::write(&path, whole).unwrap();
    fs::write(folder.path().join("mmproj-F16.gguf"), "").unwrap();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    assert_eq!(checkpoint.tensors().values("w", &[32]).unwrap(), [1.5; 32]);
    assert_eq!((checkpoint.quantization().as_str(), checkpoint.files()), ("Q8_0", &[path][..]));
}

#[test]
fn unsupported_types_and_lone_parts_are_refused_by_name() {
    let folder = TempDir::new().unwrap();
    let part = json!({"split.no": 0, "split.count": 2});
    let files = [
        ("a.gguf", file(&json!({}), 16), "IQ2_XXS"),
        ("b.gguf", file(&part, Q8_0), "part 1 of 2"),
        ("c-00001-of-00002.gguf", file(&part, Q8_0), "c-00002-of-00002.gguf\" is missing"),
    ];
    for (name, bytes, cause) in files {
        fs::write(folder.path().join(name), bytes).unwrap();
        assert_refused(&folder.path().join(name), cause);
    }
}

#[test]
fn scores_become_merges_with_runs_of_blanks_first() {
    let tokenizer = served(&sentencepiece(), "tokenizer.json").unwrap();
    assert_eq!(
        tokenizer["model"]["merges"],
        json!([["▁", "▁"], ["a", "a"], ["▁", "a"], ["▁a", "a"], ["▁", "aa"]])
    );
    assert_eq!(tokenizer["model"]["vocab"]["▁▁"], 4);
    let added = tokenizer["added_tokens"].as_array().unwrap();
    assert_eq!(
        added.iter().map(|token| token["special"] == true).collect::<Vec<_>>(),
        [true, true, true, false]
    );
    assert_eq!(tokenizer["post_processor"]["special_tokens"]["<bos>"]["ids"], json!([1]));
}

#[test]
fn turn_ends_templates_and_defaults_are_served() {
    let mut metadata = sentencepiece();
    let generation = served(&metadata, "generation_config.json").unwrap();
    assert_eq!(generation, json!({"eos_token_id": [0, 2], "do_sample": true, "temperature": 0.5}));
    let config = served(&metadata, "tokenizer_config.json").unwrap();
    assert_eq!(
        config,
        json!({"chat_template": "plain", "bos_token": "<bos>", "eos_token": "<eos>"})
    );

    metadata["tokenizer.chat_templates"] = json!(["tool_use"]);
    metadata["tokenizer.chat_template.tool_use"] = json!("tools");
    let named = json!([{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]);
    assert_eq!(served(&metadata, "tokenizer_config.json").unwrap()["chat_template"], named);
}

#[test]
fn an_unknown_splitting_pattern_is_never_guessed() {
    let mut metadata = sentencepiece();
    metadata["tokenizer.ggml.model"] = json!("gpt2");
    metadata["tokenizer.ggml.pre"] = json!("novel");
    assert!(served(&metadata, "tokenizer.json").unwrap_err().contains("pre-tokenizer \"novel\""));
}

#[test]
fn splitting_patterns_are_spelled_as_their_makers_spell_them() {
    let published = [
        (
            "llama-bpe",
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ),
        (
            "qwen35",
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ),
        (
            "tekken",
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ),
        (
            "gpt-4o",
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ),
    ];
    let mut metadata = sentencepiece();
    metadata["tokenizer.ggml.model"] = json!("gpt2");
    metadata["tokenizer.ggml.merges"] = json!(["a a"]);
    for (name, pattern) in published {
        metadata["tokenizer.ggml.pre"] = json!(name);
        let tokenizer = served(&metadata, "tokenizer.json").unwrap();
        assert_eq!(tokenizer["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"], pattern);
    }
}
