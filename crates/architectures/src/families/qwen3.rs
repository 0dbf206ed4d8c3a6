//! Qwen3: Llama with normalized query and key heads.

use emelex_plan::Value;
use serde_json::json;

use super::{Family, llama, qwen2};
use crate::Result;
use crate::layers::{Net, SelfAttention};

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen3"],
    defaults: || json!({"head_dim": 128, "max_window_layers": 28}),
    build,
};

fn build(net: &mut Net<'_>) -> Result<Value> {
    llama::dense_decoder(net, qwen2::windows(net.config)?, |attention| SelfAttention {
        head_norms: true,
        ..attention
    })
}
