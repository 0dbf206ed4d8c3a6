//! Gemma 4. Its variants add per-layer embeddings, shared caches, keys as values, or experts.

use std::collections::HashMap;
use std::f32::consts::FRAC_1_SQRT_2;

use emelex_plan::{CacheId, Op, Value};
use serde_json::json;

use super::Family;
use super::gemma3::{ATTENTION_NORMS, FEED_FORWARD_NORMS};
use crate::config::Config;
use crate::layers::{Mixture, Mlp, Net, SelfAttention};
use crate::{Error, Result};

pub(super) const FAMILY: Family = Family {
    model_types: &["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"],
    defaults,
    build,
};

fn defaults() -> serde_json::Value {
    json!({
        "vocab_size": 262_144, "vocab_size_per_layer_input": 262_144, "max_position_embeddings": 131_072,
        "tie_word_embeddings": true, "head_dim": 256, "global_head_dim": 512, "hidden_act": "gelu_pytorch_tanh",
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    })
}

fn build(net: &mut Net<'_>) -> Result<Value> {
    let config = net.config;
    config.allow_only("use_bidirectional_attention", &[json!("vision"), json!(false)])?;
    let layers = config.layers()?;
    let windows = config.windows(|layer| !(layer + 1).is_multiple_of(6) && layer + 1 < layers)?;
    let first_sharing = layers.saturating_sub(config.count("num_kv_shared_layers")?);
    let extra_width = config.count("hidden_size_per_layer_input")?;
    let mut caches = HashMap::new();
    let logits = net.decoder(|net, x| {
        let x = net.scale(x, (net.hidden as f32).sqrt())?;
        let extras =
            (extra_width > 0).then(|| per_layer_inputs(net, x, extra_width)).transpose()?;
        net.layers(x, windows.into_iter().enumerate(), |net, x, (index, window)| {
            let own = layer_config(config, index, window.is_none())?;
            let shares = index >= first_sharing;
            let attention = SelfAttention {
                scale: 1.0,
                head_norms: true,
                ..SelfAttention::rotary(net, &own, window)?
            };
            let x = net.sandwich(x, ATTENTION_NORMS, |net, x| {
                net.within("self_attn", |net| attend(net, x, &attention, shares, &mut caches))
            })?;

            let mut mlp = Mlp::new(&own, "intermediate_size")?;
            mlp.width *= if shares && config.flag("use_double_wide_mlp")? { 2 } else { 1 };
            let mut x = net.sandwich(x, FEED_FORWARD_NORMS, |net, normed| {
                let dense = net.within("mlp", |net| mlp.apply(net, normed))?;
                if config.flag("enable_moe_block")? {
                    add_experts(net, x, dense)
                } else {
                    Ok(dense)
                }
            })?;

            if let Some(input) = extras {
                let gate = net.project(x, "per_layer_input_gate", extra_width, false)?;
                let extra =
                    net.push(Op::Slice { input, start: index * extra_width, width: extra_width })?;
                let gated = net.gate(mlp.activation, gate, extra)?;
                let change = net.project(gated, "per_layer_projection", net.hidden, false)?;
                let change = net.norm(change, "post_per_layer_input_norm")?;
                x = net.add(x, change)?;
            }
            net.scale(x, net.vector("layer_scalar", 1)?[0])
        })
    })?;
    net.softcap(logits, config.cap("final_logit_softcapping")?)
}

/// Full layers have their own head sizes, listed by layer or under `global` names.
fn layer_config(config: &Config, index: usize, full: bool) -> Result<Config> {
    let mut own = config.clone();
    if let Some(listed) = config.get("per_layer_config").as_object() {
        let entries = listed.iter().filter(|(layer, _)| layer.parse() == Ok(index));
        return Ok(entries.fold(own, |own, (_, settings)| own.with(settings)));
    }
    if full {
        own = own.with(&json!({"head_dim": config.get("global_head_dim")}));
        if config.flag("attention_k_eq_v")? && config.has("num_global_key_value_heads") {
            own =
                own.with(&json!({"num_key_value_heads": config.get("num_global_key_value_heads")}));
        }
    }
    Ok(own)
}

/// A small input for each layer, side by side: half looked up, half projected from the embedding.
fn per_layer_inputs(net: &mut Net<'_>, embedded: Value, width: usize) -> Result<Value> {
    let total = net.config.layers()? * width;
    let (looked_up, _) = net.look_up(
        "embed_tokens_per_layer",
        net.config.size("vocab_size_per_layer_input")?,
        total,
    )?;
    let looked_up = net.scale(looked_up, (width as f32).sqrt())?;
    let projected = net.project(embedded, "per_layer_model_projection", total, false)?;
    let projected = net.scale(projected, (net.hidden as f32).sqrt().recip())?;
    let projected = net.head_norm(projected, "per_layer_projection_norm", width)?;
    let sum = net.add(looked_up, projected)?;
    net.scale(sum, FRAC_1_SQRT_2)
}

/// A layer that `shares` reads the latest of `caches` with its own window.
fn attend(
    net: &mut Net<'_>,
    x: Value,
    attention: &SelfAttention,
    shares: bool,
    caches: &mut HashMap<Option<usize>, CacheId>,
) -> Result<Value> {
    let biased = attention.input_bias;
    if shares {
        let cache = caches.get(&attention.window).ok_or_else(|| {
            Error::config("num_kv_shared_layers", "leaves a layer with no cache to share")
        })?;
        ["k_proj", "v_proj", "k_norm"].iter().for_each(|module| net.discard(module));
        let query = net.project(x, "q_proj", attention.query_width(), biased)?;
        let mixed = attention.attend_shared(net, query, *cache)?;
        return attention.output(net, mixed);
    }
    let [query, key, value] =
        if attention.window.is_none() && net.config.flag("attention_k_eq_v")? {
            let query = net.project(x, "q_proj", attention.query_width(), biased)?;
            let key = net.project(x, "k_proj", attention.key_width(), biased)?;
            [query, key, key]
        } else {
            net.project_each(x, attention.projections(net, x, attention.query_width())?)?
        };
    let value = net.norm_with(value, attention.head_dim, None)?;
    let (mixed, cache) = attention.attend(net, [query, key, value])?;
    caches.insert(attention.window, cache);
    attention.output(net, mixed)
}

/// The experts read the residual stream beside the dense network, and each side has its own norms.
fn add_experts(net: &mut Net<'_>, x: Value, dense: Value) -> Result<Value> {
    let dense = net.norm(dense, "post_feedforward_layernorm_1")?;
    let mut mixture = Mixture::new(net.config, Mlp::new(net.config, "moe_intermediate_size")?)?;
    mixture.router.factors = Some(net.vector("router.per_expert_scale", mixture.count)?);
    let root = (net.hidden as f32).sqrt();
    let weight =
        net.values("router.scale", &[net.hidden])?.iter().map(|scale| scale / root).collect();
    let routed_by = net.norm_with(x, net.hidden, Some(weight))?;
    let logits = net.project(routed_by, "router.proj", mixture.count, false)?;
    let input = net.norm(x, "pre_feedforward_layernorm_2")?;
    let routed = mixture.apply(net, input, logits)?;
    let routed = net.norm(routed, "post_feedforward_layernorm_2")?;
    net.add(dense, routed)
}
