//! The dimensions of well-known models, for benchmarks that need no download.

use serde_json::{Value, json};

use crate::{Error, Result};

/// The names that [`shape_config`] knows.
pub const SHAPES: [&str; 5] = ["qwen3-0.6b", "qwen3-4b", "qwen3-8b", "qwen3-30b-a3b", "qwen3.5-4b"];

/// The config of one of [`SHAPES`].
pub fn shape_config(name: &str) -> Result<Value> {
    let qwen3 = |layers: u32, hidden: u32, intermediate: u32, heads: u32, tied: bool| {
        json!({
            "model_type": "qwen3", "vocab_size": 151_936, "max_position_embeddings": 40_960, "rope_theta": 1e6,
            "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": intermediate,
            "num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": tied,
        })
    };
    Ok(match name {
        "qwen3-0.6b" => qwen3(28, 1024, 3072, 16, true),
        "qwen3-4b" => qwen3(36, 2560, 9728, 32, true),
        "qwen3-8b" => qwen3(36, 4096, 12_288, 32, false),
        "qwen3-30b-a3b" => json!({
            "model_type": "qwen3_moe", "vocab_size": 151_936, "max_position_embeddings": 40_960, "rope_theta": 1e6,
            "num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
            "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true,
        }),
        "qwen3.5-4b" => json!({
            "model_type": "qwen3_5", "vocab_size": 248_320, "max_position_embeddings": 262_144, "rope_theta": 1e7,
            "num_hidden_layers": 32, "hidden_size": 2560, "intermediate_size": 9216, "tie_word_embeddings": true,
            "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256,
            "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        }),
        _ => {
            return Err(Error::Unsupported(format!(
                "there is no shape {name:?}; choose one of {}",
                SHAPES.join(", ")
            )));
        }
    })
}
