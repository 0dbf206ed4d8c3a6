//! Llama, and the layer that most later families start from.

use emelex_plan::Value;
use serde_json::json;

use super::Family;
use crate::Result;
use crate::layers::{Mlp, Net, SelfAttention};

pub(super) const FAMILY: Family = Family { model_types: &["llama"], defaults: || json!({}), build };

fn build(net: &mut Net<'_>) -> Result<Value> {
    let windows = net.config.windows(|_| false)?;
    dense_decoder(net, windows, |attention| attention)
}

/// A Llama with these windows, whose attention `adjust` may change.
pub(super) fn dense_decoder(
    net: &mut Net<'_>,
    windows: Vec<Option<usize>>,
    adjust: impl Fn(SelfAttention) -> SelfAttention,
) -> Result<Value> {
    let config = net.config;
    net.decoder(|net, x| {
        net.layers(x, windows, |net, x, window| {
            let attention = adjust(SelfAttention::rotary(net, config, window)?);
            layer(net, x, |net, x| attention.apply(net, x), dense)
        })
    })
}

pub(super) fn dense(net: &mut Net<'_>, x: Value) -> Result<Value> {
    Mlp::new(net.config, "intermediate_size")?.apply(net, x)
}

/// Attention, then a feed-forward network, each behind a norm and around a residual.
pub(super) fn layer<'a>(
    net: &mut Net<'a>,
    x: Value,
    attention: impl FnOnce(&mut Net<'a>, Value) -> Result<Value>,
    feed_forward: impl FnOnce(&mut Net<'a>, Value) -> Result<Value>,
) -> Result<Value> {
    let x = net.residual(x, "input_layernorm", "self_attn", attention)?;
    net.residual(x, "post_attention_layernorm", "mlp", feed_forward)
}
