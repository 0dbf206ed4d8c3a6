//! The tiny checkpoint as GGUF files.

use super::checkpoint::{CONTEXT, END, HIDDEN, TEMPLATE, Tensor, byte_tokens, weights};

const ALIGNMENT: usize = 32;
const NAMES: [(&str, &str); 10] = [
    ("model.embed_tokens", "token_embd"),
    ("lm_head", "output"),
    ("model.norm", "output_norm"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.", "attn_"),
    ("mlp.", "ffn_"),
    ("_proj", ""),
];

/// A key, its type's number, and its encoded value.
type Entry = (&'static str, u32, Vec<u8>);

/// The `parts` files of a model that answers `reply`. Its header is padded out by `filler` bytes.
pub fn saying(reply: &str, architecture: &str, parts: usize, filler: usize) -> Vec<Vec<u8>> {
    let tensors = weights(reply.bytes().map(usize::from).chain([END]));
    let part = |(index, share)| {
        let mut metadata = if index == 0 { metadata(architecture, filler) } else { vec![] };
        metadata.extend([
            count("split.no", index),
            count("split.count", parts),
            count("split.tensors.count", tensors.len()),
        ]);
        file(&metadata, share)
    };
    tensors.chunks(tensors.len().div_ceil(parts)).enumerate().map(part).collect()
}

fn metadata(architecture: &str, filler: usize) -> Vec<Entry> {
    let tokens: Vec<_> = byte_tokens()
        .chain(["<|im_start|>", "<|im_end|>"].map(String::from))
        .map(|token| string(&token))
        .collect();
    let kinds =
        (0..=END).map(|token| if token < 256 { 1_i32 } else { 3 }.to_le_bytes().into()).collect();
    let text = |key, value: &str| (key, 8, string(value));
    let array = |key, kind: u32, items: Vec<Vec<u8>>| {
        (key, 9, [&kind.to_le_bytes()[..], &length(items.len()), &items.concat()].concat())
    };
    vec![
        text("general.architecture", architecture),
        text("general.description", &"x".repeat(filler)),
        count("llama.block_count", 1),
        count("llama.context_length", CONTEXT),
        count("llama.embedding_length", HIDDEN),
        count("llama.feed_forward_length", HIDDEN),
        count("llama.attention.head_count", 2),
        count("llama.attention.head_count_kv", 2),
        ("llama.attention.layer_norm_rms_epsilon", 6, 1e-5_f32.to_le_bytes().into()),
        ("llama.rope.freq_base", 6, 1e4_f32.to_le_bytes().into()),
        text("tokenizer.ggml.model", "gpt2"),
        text("tokenizer.ggml.pre", "smollm"),
        array("tokenizer.ggml.tokens", 8, tokens),
        array("tokenizer.ggml.token_type", 5, kinds),
        array("tokenizer.ggml.merges", 8, vec![]),
        count("tokenizer.ggml.eos_token_id", END),
        text("tokenizer.chat_template", TEMPLATE),
    ]
}

fn file(metadata: &[Entry], tensors: &[Tensor]) -> Vec<u8> {
    let mut bytes =
        [&b"GGUF"[..], &3_u32.to_le_bytes(), &length(tensors.len()), &length(metadata.len())]
            .concat();
    for (key, kind, value) in metadata {
        bytes.extend([&string(key)[..], &kind.to_le_bytes(), value].concat());
    }
    let mut data = Vec::new();
    for (name, shape, values) in tensors {
        bytes.extend(string(
            &(NAMES.iter().fold(name.clone(), |name, (from, to)| name.replace(from, to))
                + ".weight"),
        ));
        bytes.extend((shape.len() as u32).to_le_bytes());
        bytes.extend(shape.iter().rev().flat_map(|&size| length(size)));
        let f32_type = 0_u32.to_le_bytes();
        bytes.extend([&f32_type[..], &length(data.len())].concat());
        data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    }
    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
    [bytes, data].concat()
}

fn count(key: &'static str, value: usize) -> Entry {
    (key, 4, (value as u32).to_le_bytes().into())
}

fn string(text: &str) -> Vec<u8> {
    [&length(text.len()), text.as_bytes()].concat()
}

fn length(value: usize) -> [u8; 8] {
    (value as u64).to_le_bytes()
}
