//! GGUF's names for tensors.

use super::ROPE_DIVISORS;
use crate::weights::Conventions;

/// A module or tensor, within its layer if it has one, and what GGUF calls it.
const NAMES: [(&str, &str); 56] = [
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("embed_tokens_per_layer", "per_layer_token_embd"),
    ("per_layer_model_projection", "per_layer_model_proj"),
    ("per_layer_projection_norm", "per_layer_proj_norm"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.sinks", "attn_sinks.weight"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_qkv_z", "attn_qkv_gate"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b_a", "ssm_beta_alpha"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("gate_proj", "ffn_gate"),
    ("up_proj", "ffn_up"),
    ("down_proj", "ffn_down"),
    ("gate", "ffn_gate_inp"),
    ("router", "ffn_gate_inp"),
    ("router.proj", "ffn_gate_inp"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("router.per_expert_scale", "ffn_down_exps.scale"),
    ("experts.gate_proj", "ffn_gate_exps"),
    ("experts.up_proj", "ffn_up_exps"),
    ("experts.gate_up_proj", "ffn_gate_up_exps"),
    ("experts.down_proj", "ffn_down_exps"),
    ("shared_expert.gate_proj", "ffn_gate_shexp"),
    ("shared_expert.up_proj", "ffn_up_shexp"),
    ("shared_expert.down_proj", "ffn_down_shexp"),
    ("shared_expert_gate", "ffn_gate_inp_shexp"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("layer_scalar", "layer_output_scale.weight"),
    ("mtp.fc", "nextn.eh_proj"),
    ("mtp.pre_fc_norm_embedding", "nextn.enorm"),
    ("mtp.pre_fc_norm_hidden", "nextn.hnorm"),
    ("mtp.norm", "nextn.shared_head_norm"),
];

pub(crate) struct GgufNames {
    pub conventions: Conventions,
    pub(super) layers: usize,
    /// The layers, and the blocks for multi-token prediction that follow them.
    pub(super) blocks: usize,
    /// Whether `post_attention_layernorm` keeps its name. Older families call it `ffn_norm`.
    pub(super) norms_follow_attention: bool,
}

impl GgufNames {
    /// The stored form of a name. One that GGUF has no word for is kept, and will not be found.
    pub fn stored(&self, name: &str) -> String {
        if let Some(rest) = name.strip_prefix("mtp.layers.0.") {
            return self.stored(&format!("layers.{}.{rest}", self.layers));
        }
        let (block, rest) = match name.strip_prefix("layers.").and_then(|rest| rest.split_once('.'))
        {
            Some((layer, rest)) => {
                (format!("blk.{layer}."), rest.strip_prefix("mlp.").unwrap_or(rest))
            }
            None if name.starts_with("mtp.") => (format!("blk.{}.", self.layers), name),
            None => (String::new(), name),
        };
        let module = rest.strip_suffix(".weight").or(rest.strip_suffix(".bias")).unwrap_or(rest);
        let stored = match module {
            "post_attention_layernorm" if !self.norms_follow_attention => "ffn_norm",
            _ => NAMES
                .iter()
                .find(|(usual, _)| *usual == module)
                .map_or(module, |(_, stored)| stored),
        };
        format!("{block}{stored}{}", &rest[module.len()..])
    }

    /// Whether a tensor is part of the config, or of a block for multi-token prediction.
    pub fn is_foreign(&self, stored: &str) -> bool {
        let block =
            stored.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse().ok());
        stored == ROPE_DIVISORS
            || block.is_some_and(|block| (self.layers..self.blocks).contains(&block))
    }
}
