//! Reads a GGUF file's metadata as the config that its family expects.

mod names;

use emelex_checkpoint::Tensors;
use emelex_checkpoint::gguf::Metadata;
use serde_json::{Map, Value, json};

pub(crate) use names::GgufNames;

use crate::config::Config;
use crate::weights::{Conventions, Names};
use crate::{Error, Result};

/// Each `general.architecture`, and its `model_type`.
const ARCHITECTURES: [(&str, &str); 10] = [
    ("llama", "llama"),
    ("mistral3", "ministral3"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3moe", "qwen3_moe"),
    ("qwen35", "qwen3_5"),
    ("qwen35moe", "qwen3_5_moe"),
    ("gemma3", "gemma3"),
    ("gemma4", "gemma4"),
    ("gpt-oss", "gpt_oss"),
];

/// Settings that differ only in name.
const SETTINGS: [(&str, &str); 20] = [
    ("max_position_embeddings", "context_length"),
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("sliding_window", "attention.sliding_window"),
    ("rope_theta", "rope.freq_base"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("num_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
    ("full_attention_interval", "full_attention_interval"),
    ("linear_conv_kernel_dim", "ssm.conv_kernel"),
    ("linear_key_head_dim", "ssm.state_size"),
    ("linear_num_key_heads", "ssm.group_count"),
    ("linear_num_value_heads", "ssm.time_step_rank"),
    ("num_kv_shared_layers", "attention.shared_kv_layers"),
];

const ROPE_SETTINGS: [(&str, &str); 9] = [
    ("factor", "rope.scaling.factor"),
    ("original_max_position_embeddings", "rope.scaling.original_context_length"),
    ("truncate", "rope.scaling.yarn_truncate"),
    ("attention_factor", "rope.scaling.yarn_attn_factor"),
    ("beta_fast", "rope.scaling.yarn_beta_fast"),
    ("beta_slow", "rope.scaling.yarn_beta_slow"),
    ("mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
    ("llama_4_scaling_beta", "attention.temperature_scale"),
    ("rope_type", "rope.scaling.type"),
];

/// Keys that would change the result, and that no supported model has.
const UNSUPPORTED: [&str; 5] = [
    "attention.scale",
    "attention.rope_pattern",
    "attn_logit_softcapping",
    "rope.scaling.attn_factor",
    "rope.scale_linear",
];

pub(super) const ROPE_DIVISORS: &str = "rope_freqs.weight";

struct File<'a> {
    architecture: &'a str,
    metadata: &'a Metadata,
    tensors: &'a Tensors,
}

/// The config that a GGUF file stands for, and the names of its tensors.
pub(crate) fn translate(metadata: &Metadata, tensors: &Tensors) -> Result<(Value, Names)> {
    let named = metadata.get("general.architecture");
    let &(architecture, model_type) =
        ARCHITECTURES.iter().find(|(name, _)| named == *name).ok_or_else(|| {
            let known = ARCHITECTURES.map(|(name, _)| name).join(", ");
            Error::Unsupported(format!(
                "the GGUF architecture {named} is not supported; \
             use a safetensors or MLX version, or one of these: {known}"
            ))
        })?;
    let file = File { architecture, metadata, tensors };
    file.refuse_unsupported()?;

    let blocks = file.read("block_count", Config::repeats)?;
    let layers = blocks.saturating_sub(file.read("nextn_predict_layers", Config::count)?);
    let mut config = file.renamed(&SETTINGS);
    config["model_type"] = json!(model_type);
    config["num_hidden_layers"] = json!(layers);
    let embedding = tensors.shape("token_embd.weight").ok_or_else(|| {
        Error::Unsupported(
            "the GGUF file has no token embedding; name the model's main file".into(),
        )
    })?;
    config["vocab_size"] = json!(embedding[0]);
    config["tie_word_embeddings"] = json!(!file.has("output.weight"));
    config["attention_bias"] = json!(file.has("blk.0.attn_output.bias"));
    config["mlp_bias"] = json!(file.has("blk.0.ffn_up.bias"));
    config["norm_topk_prob"] = json!(true);
    if config["head_dim"].is_null() {
        config["head_dim"] = json!(
            file.read("embedding_length", Config::size)?
                / file.read("attention.head_count", Config::size)?
        );
    }
    config["rope_parameters"] = file.rope(&config["head_dim"])?;
    match architecture {
        "qwen35" | "qwen35moe" => file.qwen3_5(&mut config, layers)?,
        "gemma3" => file.gemma3(&mut config, layers)?,
        "gemma4" => file.gemma4(&mut config, layers),
        _ => {}
    }

    let conventions = Conventions {
        norms_hold_offset: true,
        rates_are_exponentiated: true,
        value_heads_cycle: true,
        rotary_pairs_adjacent: matches!(architecture, "llama" | "mistral3"),
    };
    let norms_follow_attention =
        !matches!(architecture, "llama" | "mistral3" | "qwen2" | "qwen3" | "qwen3moe");
    Ok((config, Names::Gguf(GgufNames { conventions, layers, blocks, norms_follow_attention })))
}

impl File<'_> {
    fn get(&self, key: &str) -> Value {
        self.metadata.get(&format!("{}.{key}", self.architecture))
    }

    fn read<T>(&self, key: &str, read: fn(&Config, &str) -> Result<T>) -> Result<T> {
        read(&Config::default().with(&json!({key: self.get(key)})), key)
    }

    fn has(&self, tensor: &str) -> bool {
        self.tensors.shape(tensor).is_some()
    }

    fn renamed(&self, settings: &[(&str, &str)]) -> Value {
        settings
            .iter()
            .map(|&(name, key)| (name, self.get(key)))
            .filter(|(_, value)| !value.is_null())
            .collect()
    }

    fn refuse_unsupported(&self) -> Result<()> {
        let refuse = |key: &str| Err(Error::unsupported_setting(key, self.get(key)));
        if let Some(key) = UNSUPPORTED.iter().find(|key| !self.get(key).is_null()) {
            return refuse(key);
        }
        if self.get("attention.causal") == false {
            return refuse("attention.causal");
        }
        if self.architecture == "llama" && self.read("expert_count", Config::count)? > 0 {
            return refuse("expert_count");
        }
        match self.metadata.get("prism.hadamard.version") {
            Value::Null => Ok(()),
            version => Err(Error::unsupported_setting("prism.hadamard.version", version)),
        }
    }

    /// The rotation of full-attention layers.
    fn rope(&self, head_dim: &Value) -> Result<Value> {
        let mut rope = self.renamed(&ROPE_SETTINGS);
        if let (Some(rotated), Some(all)) =
            (self.get("rope.dimension_count").as_f64(), head_dim.as_f64())
        {
            rope["partial_rotary_factor"] = json!(rotated / all);
        }
        if rope["rope_type"].is_null() && !rope["factor"].is_null() {
            rope["rope_type"] = json!("linear");
        } else if rope["rope_type"].is_null() || rope["rope_type"] == "none" {
            rope["rope_type"] = json!("default");
        }
        rope["mscale"] = json!(1.0);
        if self.architecture == "gpt-oss" && rope["truncate"].is_null() {
            rope["truncate"] = json!(false);
        }
        // The converter bakes Llama 3's and Gemma 4's scaling into a tensor.
        if let Some(shape) = self.tensors.shape(ROPE_DIVISORS) {
            if rope["rope_type"] != "default" {
                return Err(Error::unsupported_setting(
                    "rope.scaling.type",
                    rope["rope_type"].take(),
                ));
            }
            rope["rope_type"] = json!("listed");
            rope["divisors"] = json!(self.tensors.values(ROPE_DIVISORS, shape)?);
        }
        Ok(rope)
    }

    fn qwen3_5(&self, config: &mut Value, layers: usize) -> Result<()> {
        config["linear_value_head_dim"] = json!(
            self.read("ssm.inner_size", Config::size)?
                / self.read("ssm.time_step_rank", Config::size)?
        );
        config["layer_types"] =
            self.layer_types("attention.recurrent_layers", "linear_attention", layers);
        Ok(())
    }

    fn gemma3(&self, config: &mut Value, layers: usize) -> Result<()> {
        // GGUF lacks this setting. Only the 27B model, known by its depth, departs from `head_dim`.
        config["query_pre_attn_scalar"] = match layers {
            62 => json!(
                self.read("embedding_length", Config::size)?
                    / self.read("attention.head_count", Config::size)?
            ),
            _ => config["head_dim"].clone(),
        };
        config["layer_types"] =
            self.layer_types("attention.sliding_window_pattern", "sliding_attention", layers);
        if config["sliding_window"].is_null() {
            config["sliding_window_pattern"] = json!(1);
        } else if let period @ Value::Number(_) = self.get("attention.sliding_window_pattern") {
            config["sliding_window_pattern"] = period;
        }
        config["rope_local_base_freq"] = self.sliding_theta();
        Ok(())
    }

    fn gemma4(&self, config: &mut Value, layers: usize) {
        config["layer_types"] =
            self.layer_types("attention.sliding_window_pattern", "sliding_attention", layers);
        let slides = |layer: usize| config["layer_types"][layer] == "sliding_attention";
        let own = |key: &str, layer: usize| config[key].get(layer).unwrap_or(&config[key]).clone();
        let settings = |layer: usize| {
            json!({
                "head_dim": self.get(if slides(layer) { "attention.key_length_swa" } else { "attention.key_length" }),
                "num_key_value_heads": own("num_key_value_heads", layer),
                "intermediate_size": own("intermediate_size", layer),
            })
        };
        let per_layer: Map<_, _> =
            (0..layers).map(|layer| (layer.to_string(), settings(layer))).collect();
        let has = |layer: usize, tensor: &str| self.has(&format!("blk.{layer}.{tensor}.weight"));
        let keys_are_values = (0..layers)
            .find(|&layer| !slides(layer))
            .is_some_and(|layer| has(layer, "attn_k") && !has(layer, "attn_v"));

        config["per_layer_config"] = per_layer.into();
        config["attention_k_eq_v"] = json!(keys_are_values);
        config["enable_moe_block"] = json!(has(0, "ffn_gate_inp"));
        config["hidden_size_per_layer_input"] = self.get("embedding_length_per_layer_input");
        config["vocab_size_per_layer_input"] = config["vocab_size"].clone();
        config["rope_parameters"] = json!({
            "full_attention": config["rope_parameters"],
            "sliding_attention": {"rope_theta": self.sliding_theta()},
        });
    }

    fn sliding_theta(&self) -> Value {
        json!(self.get("rope.freq_base_swa").as_f64().unwrap_or(1e4))
    }

    /// `layer_types` from a list that marks the layers of the type `marked`, or null without one.
    fn layer_types(&self, key: &str, marked: &str, layers: usize) -> Value {
        let Value::Array(marks) = self.get(key) else { return Value::Null };
        marks
            .iter()
            .take(layers)
            .map(|mark| if *mark == true || *mark == 1 { marked } else { "full_attention" })
            .collect()
    }
}
