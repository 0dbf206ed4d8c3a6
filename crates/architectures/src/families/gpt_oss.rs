//! gpt-oss: alternating windows with attention sinks, and biased experts with a clamped gate.

use emelex_plan::{Gating, Value};
use serde_json::json;

use super::{Family, llama};
use crate::layers::{Mixture, Mlp, Net, SelfAttention};
use crate::{Error, Result};

pub(super) const FAMILY: Family = Family { model_types: &["gpt_oss"], defaults, build };

fn defaults() -> serde_json::Value {
    json!({
        "head_dim": 64, "attention_bias": true, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150_000,
        "swiglu_alpha": 1.702, "swiglu_limit": 7.0,
    })
}

fn build(net: &mut Net<'_>) -> Result<Value> {
    let config = net.config;
    if !config.has("rope_scaling") && !config.has("rope_parameters") {
        return Err(Error::config("rope_scaling", "is missing"));
    }
    net.decoder(|net, x| {
        net.layers(x, config.windows(|layer| layer.is_multiple_of(2))?, |net, x, window| {
            let attention =
                SelfAttention { sinks: true, ..SelfAttention::rotary(net, config, window)? };
            llama::layer(net, x, |net, x| attention.apply(net, x), experts)
        })
    })
}

fn experts(net: &mut Net<'_>, x: Value) -> Result<Value> {
    let config = net.config;
    let mut mixture =
        Mixture::new(config, Mlp { biased: true, ..Mlp::new(config, "intermediate_size")? })?;
    mixture.function = Gating::Clamped {
        alpha: config.positive("swiglu_alpha")?,
        limit: config.positive("swiglu_limit")?,
    };
    let logits = net.project(x, "router", mixture.count, true)?;
    mixture.apply(net, x, logits)
}
