//! Laguna: gated attention whose head count varies by layer, and experts beside a shared one.

use emelex_plan::{Activation, Value};
use serde_json::json;

use super::{Family, llama};
use crate::Result;
use crate::layers::{Mixture, Mlp, Net, SelfAttention};

pub(super) const FAMILY: Family = Family { model_types: &["laguna"], defaults, build };

const HEADS: &str = "num_attention_heads_per_layer";

fn defaults() -> serde_json::Value {
    json!({
        "head_dim": 128, "gating": true, "sliding_window": 512, "moe_routed_scaling_factor": 1.0,
        "rope_parameters": {
            "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
            "sliding_attention": {"rope_theta": 1e4, "partial_rotary_factor": 1.0},
        },
    })
}

fn build(net: &mut Net<'_>) -> Result<Value> {
    let config = net.config;
    config.allow_only("gating", &[json!(true), json!("per-head"), json!("per-element")])?;
    config.allow_only("moe_apply_router_weight_on_input", &[json!(false)])?;
    config.allow_only("moe_router_score_func", &[json!("sigmoid")])?;
    config.allow_only("norm_topk_prob", &[json!(true)])?;
    config.allow_only("swa_attention_sink_enabled", &[json!(false)])?;
    if !config.get("rope_parameters")["sliding_attention"].is_object() {
        config.allow_only("swa_rope_parameters", &[])?;
    }
    let heads = config.has(HEADS).then(|| config.sizes(HEADS, config.layers()?)).transpose()?;
    let listed_dense = |layer: usize| {
        config.get("mlp_only_layers").as_array().map(|layers| layers.contains(&layer.into()))
    };
    let routed = config.layers_of_kind("mlp_layer_types", ["sparse", "dense"], |layer| {
        !listed_dense(layer).unwrap_or(layer == 0)
    })?;
    net.decoder(|net, x| {
        net.layers(
            x,
            config.windows(|_| false)?.into_iter().enumerate(),
            |net, x, (index, window)| {
                let mut attention = SelfAttention {
                    head_norms: true,
                    ..SelfAttention::rotary(net, config, window)?
                };
                attention.heads = heads.as_ref().map_or(attention.heads, |heads| heads[index]);
                llama::layer(
                    net,
                    x,
                    |net, x| gated_attention(net, x, &attention),
                    if routed[index] { experts } else { llama::dense },
                )
            },
        )
    })
}

fn gated_attention(net: &mut Net<'_>, x: Value, attention: &SelfAttention) -> Result<Value> {
    let gates = if net.config.get("gating") == "per-element" {
        attention.query_width()
    } else {
        attention.heads
    };
    let inputs = net.project_each(x, attention.projections(net, x, attention.query_width())?)?;
    let gate = net.project(x, "g_proj", gates, false)?;
    let (mixed, _) = attention.attend(net, inputs)?;
    let gated = net.gate(Activation::Softplus, gate, mixed)?;
    attention.output(net, gated)
}

fn experts(net: &mut Net<'_>, x: Value) -> Result<Value> {
    let config = net.config;
    let mut mixture = Mixture::new(config, Mlp::new(config, "moe_intermediate_size")?)?;
    mixture.score_by_sigmoid(net, config.number("moe_routed_scaling_factor")?)?;
    let logits = net.project(x, "gate", mixture.count, false)?;
    let logits = net.softcap(logits, config.cap("moe_router_logit_softcapping")?)?;
    let routed = mixture.apply(net, x, logits)?;
    let shared = net.within("shared_expert", |net| {
        Mlp::new(config, "shared_expert_intermediate_size")?.apply(net, x)
    })?;
    net.add(routed, shared)
}
