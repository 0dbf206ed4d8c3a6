//! A tiny llama checkpoint whose next token depends on the last one alone, so that tests know its replies.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};

/// What the greedy model says after the line end that closes every chat prompt.
pub const GREETING: &str = "Hi, y\u{f6}u!";
pub const CONTEXT: usize = 1024;
pub const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

pub const HIDDEN: usize = 64;
const VOCABULARY: usize = 258;
pub const END: usize = 257;

#[derive(Clone)]
pub struct Checkpoint {
    pub files: BTreeMap<String, Vec<u8>>,
}

/// A name without `.weight`, a shape with its outermost dimension first, and the values.
pub type Tensor = (String, Vec<usize>, Vec<f32>);

impl Checkpoint {
    pub fn greeting() -> Self {
        Self::saying(GREETING)
    }

    /// A model that answers `reply`, in which no byte may come twice.
    pub fn saying(reply: &str) -> Self {
        Self::following(reply.bytes().map(usize::from).chain([END]))
    }

    /// A model that says `abab…` until it is stopped.
    pub fn endless() -> Self {
        Self::following("aba".bytes().map(usize::from))
    }

    /// The greeting model as a Qwen3.5 of several layers, with a draft head that is always right.
    pub fn with_draft_head() -> Self {
        const LAYERS: usize = 8;
        let mut tensors = weights(GREETING.bytes().map(usize::from).chain([END]));
        let mut layer: Vec<_> =
            tensors.extract_if(.., |(name, ..)| name.contains("layers")).collect();
        layer.retain(|(name, ..)| !name.ends_with("q_proj"));
        let zeros = |name: &str, shape: &[usize]| {
            (name.to_owned(), shape.to_vec(), vec![0.0; shape.iter().product()])
        };
        layer.push(zeros("model.layers.0.self_attn.q_proj", &[2 * HIDDEN, HIDDEN]));
        layer.extend(
            ["q", "k"].map(|of| zeros(&format!("model.layers.0.self_attn.{of}_norm"), &[32])),
        );
        for place in
            (0..LAYERS).map(|index| format!("model.layers.{index}")).chain(["mtp.layers.0".into()])
        {
            let moved = |(name, shape, values): Tensor| {
                (name.replace("model.layers.0", &place), shape, values)
            };
            tensors.extend(layer.iter().cloned().map(moved));
        }
        let norms = ["mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"];
        tensors.extend(norms.map(|name| zeros(name, &[HIDDEN])));
        let mut embedding_only = zeros("mtp.fc", &[HIDDEN, 2 * HIDDEN]);
        embedding_only.2.iter_mut().step_by(2 * HIDDEN + 1).for_each(|weight| *weight = 1.0);
        tensors.push(embedding_only);
        Self::greeting()
            .with_config("model_type", json!("qwen3_5_text"))
            .with_config("num_hidden_layers", json!(LAYERS))
            .with_config("full_attention_interval", json!(1))
            .with_config("head_dim", json!(32))
            .with_file("model.safetensors", safetensors(tensors))
    }

    pub fn with_file(mut self, name: &str, contents: impl Into<Vec<u8>>) -> Self {
        self.files.insert(name.into(), contents.into());
        self
    }

    pub fn with_setting(self, file: &str, key: &str, value: Value) -> Self {
        let mut settings: Value = serde_json::from_slice(&self.files[file]).unwrap();
        settings[key] = value;
        self.with_file(file, settings.to_string())
    }

    pub fn with_config(self, key: &str, value: Value) -> Self {
        self.with_setting("config.json", key, value)
    }

    pub fn write(&self, folder: &Path) {
        fs::create_dir_all(folder).unwrap();
        for (name, contents) in &self.files {
            fs::write(folder.join(name), contents).unwrap();
        }
    }

    fn following(chain: impl Iterator<Item = usize>) -> Self {
        let config = json!({
            "model_type": "llama", "hidden_size": HIDDEN, "intermediate_size": HIDDEN, "num_hidden_layers": 1,
            "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": VOCABULARY, "rms_norm_eps": 1e-5,
            "rope_theta": 10000.0, "max_position_embeddings": CONTEXT, "tie_word_embeddings": false, "eos_token_id": END,
        });
        Self { files: BTreeMap::new() }
            .with_file("config.json", config.to_string())
            .with_file("generation_config.json", json!({"temperature": 0.0}).to_string())
            .with_file(
                "tokenizer_config.json",
                json!({"eos_token": "<|im_end|>", "chat_template": TEMPLATE}).to_string(),
            )
            .with_file("tokenizer.json", tokenizer().to_string())
            .with_file("model.safetensors", safetensors(weights(chain)))
    }
}

/// Embeddings are random signs, the layer adds nothing, and each token's head row is the embedding of the token before it.
pub fn weights(chain: impl Iterator<Item = usize>) -> Vec<Tensor> {
    let mut random = fastrand::Rng::with_seed(1);
    let embeddings: Vec<f32> =
        (0..VOCABULARY * HIDDEN).map(|_| if random.bool() { 1.0 } else { -1.0 }).collect();
    let mut head = vec![0.0; VOCABULARY * HIDDEN];
    let mut previous = usize::from(b'\n');
    for token in chain {
        for column in 0..HIDDEN {
            head[token * HIDDEN + column] += embeddings[previous * HIDDEN + column] / 8.0;
        }
        previous = token;
    }
    let mut tensors = vec![
        ("model.embed_tokens".to_owned(), vec![VOCABULARY, HIDDEN], embeddings),
        ("lm_head".to_owned(), vec![VOCABULARY, HIDDEN], head),
    ];
    for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
        tensors.push((format!("model.{norm}"), vec![HIDDEN], vec![1.0; HIDDEN]));
    }
    for matrix in [
        "self_attn.q",
        "self_attn.k",
        "self_attn.v",
        "self_attn.o",
        "mlp.gate",
        "mlp.up",
        "mlp.down",
    ] {
        tensors.push((
            format!("model.layers.0.{matrix}_proj"),
            vec![HIDDEN, HIDDEN],
            vec![0.0; HIDDEN * HIDDEN],
        ));
    }
    tensors
}

fn safetensors(tensors: Vec<Tensor>) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    for (name, shape, values) in tensors {
        let start = data.len();
        data.extend(values.into_iter().flat_map(f32::to_le_bytes));
        header.insert(
            format!("{name}.weight"),
            json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]}),
        );
    }
    let header = Value::Object(header).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

/// The spelling of each byte in a byte-level vocabulary, in which a token's id is its byte.
pub fn byte_tokens() -> impl Iterator<Item = String> {
    let mut substitutes = '\u{100}'..;
    (0..=255_u8).map(move |byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte).into(),
        _ => substitutes.next().unwrap().into(),
    })
}

fn tokenizer() -> Value {
    let vocabulary: Map<_, _> =
        byte_tokens().zip(0..).map(|(token, id)| (token, json!(id))).collect();
    let special = |id, content| json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true});
    json!({
        "version": "1.0",
        "added_tokens": [special(END - 1, "<|im_start|>"), special(END, "<|im_end|>")],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    })
}
