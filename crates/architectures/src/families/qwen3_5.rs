//! Qwen3.5: gated delta layers, with gated attention in every fourth. Dense or with experts.

use emelex_plan::{Activation, GatedDelta, Op, Value};
use serde_json::json;

use super::{BuildHead, Family, llama};
use crate::Result;
use crate::layers::{Mixture, Mlp, Net, SelfAttention, select};

pub(super) const DENSE: Family = Family {
    model_types: &["qwen3_5", "qwen3_5_text"],
    defaults,
    build: |net| build(net, llama::dense),
};

pub(super) const MOE: Family = Family {
    model_types: &["qwen3_5_moe", "qwen3_5_moe_text"],
    defaults,
    build: |net| build(net, experts),
};

/// The head for multi-token prediction: a projection, and one layer with attention.
pub(super) const HEADS: [(&str, BuildHead); 2] = [
    (DENSE.model_types[0], |net| draft_head(net, llama::dense)),
    (MOE.model_types[0], |net| draft_head(net, experts)),
];

fn defaults() -> serde_json::Value {
    json!({"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4, "linear_conv_kernel_dim": 4})
}

fn build(
    net: &mut Net<'_>,
    feed_forward: fn(&mut Net<'_>, Value) -> Result<Value>,
) -> Result<Value> {
    let config = net.config;
    config.allow_only("hidden_act", &[json!("silu")])?;
    config.allow_only("attn_output_gate", &[json!(true)])?;
    config.allow_only("output_gate_type", &[json!("silu"), json!("swish")])?;
    config.allow_only("norm_topk_prob", &[json!(true)])?;
    let interval = config.size("full_attention_interval")?;
    let attends =
        config.layers_of_kind("layer_types", ["full_attention", "linear_attention"], |layer| {
            (layer + 1).is_multiple_of(interval)
        })?;
    net.centre_norms_on_one();
    net.decoder(|net, x| {
        net.layers(x, attends, |net, x, attends| {
            let x = if attends {
                net.residual(x, "input_layernorm", "self_attn", gated_attention)?
            } else {
                net.residual(x, "input_layernorm", "linear_attn", gated_delta)?
            };
            net.residual(x, "post_attention_layernorm", "mlp", feed_forward)
        })
    })
}

fn draft_head(
    net: &mut Net<'_>,
    feed_forward: fn(&mut Net<'_>, Value) -> Result<Value>,
) -> Result<Value> {
    net.centre_norms_on_one();
    net.within("mtp", |net| {
        let pair = net.push(Op::Input { width: 2 * net.hidden })?;
        let pair = net.norms(pair, &["pre_fc_norm_embedding", "pre_fc_norm_hidden"], net.hidden)?;
        let x = net.project(pair, "fc", net.hidden, false)?;
        let x = net.layers(x, [()], |net, x, ()| {
            let x = net.residual(x, "input_layernorm", "self_attn", gated_attention)?;
            net.residual(x, "post_attention_layernorm", "mlp", feed_forward)
        })?;
        net.norm(x, "norm")
    })
}

/// Each head of `q_proj` holds a query, then the gate of that head's output.
fn gated_attention(net: &mut Net<'_>, x: Value) -> Result<Value> {
    let attention =
        SelfAttention { head_norms: true, ..SelfAttention::rotary(net, net.config, None)? };
    let (width, dim) = (attention.query_width(), attention.head_dim);
    let [query_and_gate, key, value] = attention.projections(net, x, 2 * width)?;
    let half = |half: usize| {
        select(&query_and_gate, (0..width).map(move |row| (row / dim * 2 + half) * dim + row % dim))
    };
    let [query, key, value, gate] = net.project_each(x, [half(0)?, key, value, half(1)?])?;
    let (mixed, _) = attention.attend(net, [query, key, value])?;
    let gated = net.gate(Activation::Sigmoid, gate, mixed)?;
    attention.output(net, gated)
}

fn gated_delta(net: &mut Net<'_>, x: Value) -> Result<Value> {
    let config = net.config;
    let (key_heads, key_dim) =
        (config.size("linear_num_key_heads")?, config.size("linear_key_head_dim")?);
    let (heads, value_dim) =
        (config.size("linear_num_value_heads")?, config.size("linear_value_head_dim")?);
    let wide = [
        ("in_proj_qkv", 2 * key_heads * key_dim + heads * value_dim),
        ("in_proj_z", heads * value_dim),
    ];
    let [mixed, gate] = net.linears(x, "in_proj_qkv_z", wide, false)?;
    let [strength, step] =
        net.linears(x, "in_proj_b_a", [("in_proj_b", heads), ("in_proj_a", heads)], false)?;
    let [mixed, gate, strength, step] = net.project_each(x, [mixed, gate, strength, step])?;

    let input = net.convolve(mixed, config.size("linear_conv_kernel_dim")?, false)?;
    let (rate, step_bias, cycle_keys) = (
        net.decay_rates(heads)?,
        net.vector("dt_bias", heads)?,
        net.conventions().value_heads_cycle,
    );
    let recalled = net.push(Op::GatedDelta(GatedDelta {
        input,
        step,
        strength,
        rate,
        step_bias,
        key_heads,
        key_dim,
        value_dim,
        cycle_keys,
    }))?;
    // This is the one norm of the family whose weight is not centred on one.
    let normed = net.norm_with(recalled, value_dim, Some(net.vector("norm.weight", value_dim)?))?;
    let gated = net.gate(Activation::Silu, gate, normed)?;
    net.project(gated, "out_proj", net.hidden, false)
}

fn experts(net: &mut Net<'_>, x: Value) -> Result<Value> {
    let mixture = Mixture::new(net.config, Mlp::new(net.config, "moe_intermediate_size")?)?;
    let logits = net.project(x, "gate", mixture.count, false)?;
    let share = net.project(x, "shared_expert_gate", 1, false)?;
    let shared = net.within("shared_expert", |net| {
        Mlp::new(net.config, "shared_expert_intermediate_size")?.apply(net, x)
    })?;
    let shared = net.gate(Activation::Sigmoid, share, shared)?;
    let routed = mixture.apply(net, x, logits)?;
    net.add(shared, routed)
}
