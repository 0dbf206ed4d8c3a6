//! Gemma 3: mostly sliding attention, with norms on both sides of each block.

use emelex_plan::Value;
use serde_json::json;

use super::Family;
use crate::Result;
use crate::layers::{Mlp, Net, SelfAttention};

pub(super) const ATTENTION_NORMS: [&str; 2] = ["input_layernorm", "post_attention_layernorm"];
pub(super) const FEED_FORWARD_NORMS: [&str; 2] =
    ["pre_feedforward_layernorm", "post_feedforward_layernorm"];

pub(super) const FAMILY: Family =
    Family { model_types: &["gemma3", "gemma3_text"], defaults, build };

fn defaults() -> serde_json::Value {
    json!({
        "vocab_size": 262_208, "max_position_embeddings": 131_072, "tie_word_embeddings": true,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
        "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
        "hidden_act": "gelu_pytorch_tanh",
    })
}

fn build(net: &mut Net<'_>) -> Result<Value> {
    let config = net.config;
    config.allow_only("attn_logit_softcapping", &[])?;
    config.allow_only("use_bidirectional_attention", &[json!(false)])?;
    let period = config.size("sliding_window_pattern")?;
    let scale = config.positive("query_pre_attn_scalar")?.sqrt().recip();
    let mlp = Mlp::new(config, "intermediate_size")?;
    net.centre_norms_on_one();
    let logits = net.decoder(|net, x| {
        let x = net.scale(x, (net.hidden as f32).sqrt())?;
        net.layers(
            x,
            config.windows(|layer| !(layer + 1).is_multiple_of(period))?,
            |net, x, window| {
                let attention = SelfAttention {
                    scale,
                    head_norms: true,
                    ..SelfAttention::rotary(net, config, window)?
                };
                let x = net.sandwich(x, ATTENTION_NORMS, |net, x| {
                    net.within("self_attn", |net| attention.apply(net, x))
                })?;
                net.sandwich(x, FEED_FORWARD_NORMS, |net, x| {
                    net.within("mlp", |net| mlp.apply(net, x))
                })
            },
        )
    })?;
    net.softcap(logits, config.cap("final_logit_softcapping")?)
}
