//! Qwen3 with routed experts.

use emelex_plan::Value;
use serde_json::json;

use super::{Family, llama};
use crate::Result;
use crate::layers::{Mixture, Mlp, Net, SelfAttention};

pub(super) const FAMILY: Family =
    Family { model_types: &["qwen3_moe"], defaults: || json!({"decoder_sparse_step": 1}), build };

fn build(net: &mut Net<'_>) -> Result<Value> {
    let config = net.config;
    let slides = config.flag("use_sliding_window")? && config.has("sliding_window");
    let step = config.size("decoder_sparse_step")?;
    let always_dense = |layer: usize| {
        config
            .get("mlp_only_layers")
            .as_array()
            .is_some_and(|layers| layers.contains(&layer.into()))
    };
    net.decoder(|net, x| {
        net.layers(
            x,
            config.windows(|_| slides)?.into_iter().enumerate(),
            |net, x, (index, window)| {
                let attention = SelfAttention {
                    head_norms: true,
                    ..SelfAttention::rotary(net, config, window)?
                };
                let routed = (index + 1).is_multiple_of(step) && !always_dense(index);
                llama::layer(
                    net,
                    x,
                    |net, x| attention.apply(net, x),
                    if routed { experts } else { llama::dense },
                )
            },
        )
    })
}

fn experts(net: &mut Net<'_>, x: Value) -> Result<Value> {
    let mut mixture = Mixture::new(net.config, Mlp::new(net.config, "moe_intermediate_size")?)?;
    mixture.router.normalize = net.config.flag("norm_topk_prob")?;
    let logits = net.project(x, "gate", mixture.count, false)?;
    mixture.apply(net, x, logits)
}
