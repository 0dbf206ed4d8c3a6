//! Nemotron-H: each layer is one of Mamba-2, attention without positions, an MLP, or experts.

use emelex_checkpoint::tagged_float;
use emelex_plan::{Activation, ExpertGroups, Op, Scan, Value};
use serde_json::json;

use super::Family;
use crate::config::Config;
use crate::layers::{Mixture, Mlp, Net, SelfAttention};
use crate::{Error, Result};

pub(super) const FAMILY: Family = Family { model_types: &["nemotron_h"], defaults, build };

type Mixer = fn(&mut Net<'_>, Value) -> Result<Value>;

fn defaults() -> serde_json::Value {
    json!({
        "head_dim": 128, "layer_norm_epsilon": 1e-5, "mlp_hidden_act": "relu2", "use_conv_bias": true, "conv_kernel": 4,
        "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 1.0,
    })
}

fn build(net: &mut Net<'_>) -> Result<Value> {
    net.config.allow_only("mamba_hidden_act", &[json!("silu")])?;
    net.config.allow_only("sliding_window", &[])?;
    let mixers = mixers(net.config)?;
    net.language_model(["embeddings", "norm_f"], |net, x| {
        net.layers(x, mixers, |net, x, mixer| net.residual(x, "norm", "mixer", mixer))
    })
}

/// The layers are a list of names, or in older configs a string with one letter for each.
fn mixers(config: &Config) -> Result<Vec<Mixer>> {
    let key = ["layers_block_type", "layer_types"]
        .into_iter()
        .find(|key| config.has(key))
        .unwrap_or("hybrid_override_pattern");
    let kinds: Vec<_> = match config.get(key).as_array() {
        Some(names) => names.clone(),
        None => config.text(key)?.chars().map(|letter| json!(letter)).collect(),
    };
    Config::default().with(&json!({key: kinds.len()})).repeats(key)?;
    let mixer = |kind: serde_json::Value| -> Result<Mixer> {
        match kind.as_str() {
            Some("M" | "mamba" | "linear_attention") => Ok(mamba),
            Some("*" | "attention" | "full_attention") => {
                Ok(|net, x| SelfAttention::new(net.config)?.apply(net, x))
            }
            Some("-" | "mlp") => {
                Ok(|net, x| ungated(net.config, "intermediate_size")?.apply(net, x))
            }
            Some("E" | "moe") => Ok(experts),
            _ => Err(Error::unsupported_setting(key, kind)),
        }
    };
    kinds.into_iter().map(mixer).collect()
}

fn ungated(config: &Config, width: &str) -> Result<Mlp> {
    Ok(Mlp { gated: false, ..Mlp::new(config, width)? })
}

fn mamba(net: &mut Net<'_>, x: Value) -> Result<Value> {
    let config = net.config;
    let (heads, head_dim) = (config.size("mamba_num_heads")?, config.size("mamba_head_dim")?);
    let (groups, state_dim) = (config.size("n_groups")?, config.size("ssm_state_size")?);
    let (inner, biased) = (heads * head_dim, config.flag("use_bias")?);
    let limits =
        config.optional("time_step_limit", |config, key| config.list(key, 2, tagged_float))?;
    let step_limits =
        limits.map_or((0.0, f32::INFINITY), |limits| (limits[0] as f32, limits[1] as f32));

    let [gate, mixed, step] =
        net.project_runs(x, "in_proj", [inner, inner + 2 * groups * state_dim, heads], biased)?;
    let input = net.convolve(mixed, config.size("conv_kernel")?, config.flag("use_conv_bias")?)?;
    let (rate, step_bias, skip) =
        (net.decay_rates(heads)?, net.vector("dt_bias", heads)?, net.vector("D", heads)?);
    let scanned = net.push(Op::Scan(Scan {
        input,
        step,
        rate,
        step_bias,
        skip,
        step_limits,
        head_dim,
        groups,
        state_dim,
    }))?;
    let gated = net.gate(Activation::Silu, gate, scanned)?;
    let normed = net.norm_with(gated, inner / groups, Some(net.vector("norm.weight", inner)?))?;
    net.project(normed, "out_proj", net.hidden, biased)
}

/// The routed experts may work in a narrower, latent space.
fn experts(net: &mut Net<'_>, x: Value) -> Result<Value> {
    let config = net.config;
    let expert = ungated(config, "moe_intermediate_size")?;
    let mut mixture = Mixture::new(config, Mlp { biased: false, ..expert })?;
    mixture.score_by_sigmoid(net, config.number("routed_scaling_factor")?)?;
    mixture.router.normalize = config.flag("norm_topk_prob")?;
    let groups = ExpertGroups { count: config.size("n_group")?, keep: config.size("topk_group")? };
    mixture.router.groups = (groups.count > 1).then_some(groups);

    let logits = net.project(x, "gate", mixture.count, false)?;
    let routed = match config.optional("moe_latent_size", Config::size)? {
        Some(latent) => {
            let narrow = net.project(x, "fc1_latent_proj", latent, expert.biased)?;
            let routed = mixture.apply(net, narrow, logits)?;
            net.project(routed, "fc2_latent_proj", net.hidden, expert.biased)?
        }
        None => mixture.apply(net, x, logits)?,
    };
    let shared = net.within("shared_experts", |net| {
        ungated(config, "moe_shared_expert_intermediate_size")?.apply(net, x)
    })?;
    net.add(routed, shared)
}
