//! Mistral: Llama with an optional window. Ministral 3 also scales queries by their position.

use emelex_plan::Value;
use serde_json::json;

use super::{Family, llama};
use crate::Result;
use crate::layers::{Net, SelfAttention};

pub(super) const FAMILY: Family = Family {
    model_types: &["mistral", "ministral"],
    defaults: || json!({"sliding_window": 4096, "num_key_value_heads": 8}),
    build,
};

pub(super) const THIRD: Family = Family {
    model_types: &["mistral3", "ministral3"],
    defaults: || json!({"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": null}),
    build,
};

fn build(net: &mut Net<'_>) -> Result<Value> {
    let windows = net.config.windows(|_| net.config.has("sliding_window"))?;
    let rope = net.rope_settings("full_attention")?;
    let position_scale = match rope.cap("llama_4_scaling_beta")? {
        Some(beta) => Some((beta, rope.length("original_max_position_embeddings")?)),
        None => None,
    };
    llama::dense_decoder(net, windows, |attention| SelfAttention { position_scale, ..attention })
}
