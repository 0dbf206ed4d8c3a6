//! Qwen2 and Qwen2.5: Llama with biased queries, keys and values.

use emelex_plan::Value;
use serde_json::json;

use super::{Family, llama};
use crate::Result;
use crate::config::Config;
use crate::layers::{Net, SelfAttention};

pub(super) const FAMILY: Family =
    Family { model_types: &["qwen2"], defaults: || json!({"max_window_layers": 28}), build };

fn build(net: &mut Net<'_>) -> Result<Value> {
    llama::dense_decoder(net, windows(net.config)?, |attention| SelfAttention {
        input_bias: true,
        output_bias: false,
        ..attention
    })
}

/// If the window is on at all, it is on from layer `max_window_layers`.
pub(super) fn windows(config: &Config) -> Result<Vec<Option<usize>>> {
    let (enabled, first) = (
        config.flag("use_sliding_window")? && config.has("sliding_window"),
        config.count("max_window_layers")?,
    );
    config.windows(|layer| enabled && layer >= first)
}
