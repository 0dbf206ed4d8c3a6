//! One file for each family, and the table that picks among them.

mod gemma3;
mod gemma4;
mod gpt_oss;
mod laguna;
mod llama;
mod mistral;
mod nemotron_h;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;

use serde_json::{Value, json};

use crate::config::Config;
use crate::layers::Net;
use crate::{Error, Result};

pub(crate) struct Family {
    /// The values of `model_type`, in a config or its `text_config`. The first names the family.
    pub model_types: &'static [&'static str],
    /// What `transformers` assumes for the settings that published configs leave out.
    pub defaults: fn() -> Value,
    /// Pushes the operations, and returns the logits.
    pub build: fn(&mut Net<'_>) -> Result<emelex_plan::Value>,
}

/// Pushes the operations of a draft head, up to the norm before its logits.
pub(crate) type BuildHead = fn(&mut Net<'_>) -> Result<emelex_plan::Value>;

impl Family {
    pub fn draft_head(&self) -> Option<BuildHead> {
        qwen3_5::HEADS
            .iter()
            .find(|(name, _)| *name == self.model_types[0])
            .map(|&(_, build)| build)
    }
}

const FAMILIES: [Family; 13] = [
    llama::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_moe::FAMILY,
    qwen3_5::DENSE,
    qwen3_5::MOE,
    gemma3::FAMILY,
    gemma4::FAMILY,
    gpt_oss::FAMILY,
    mistral::FAMILY,
    mistral::THIRD,
    nemotron_h::FAMILY,
    laguna::FAMILY,
];

/// The family of a whole `config.json`, and the settings of its text model.
pub(crate) fn identify(whole: &Value) -> Result<(&'static Family, Config)> {
    let mut family = find(&whole["model_type"])?;
    let text = if whole["text_config"].is_object() { &whole["text_config"] } else { whole };
    if !text["model_type"].is_null() {
        family = find(&text["model_type"])?;
    }
    let generates = |class: &Value| {
        class.as_str().is_some_and(|class| {
            class.ends_with("CausalLM") || class.ends_with("ConditionalGeneration")
        })
    };
    if let Some(classes) = whole["architectures"]
        .as_array()
        .filter(|classes| !classes.is_empty() && !classes.iter().any(generates))
    {
        return Err(Error::Unsupported(format!(
            "a {} does not generate text; choose a chat or base model",
            classes[0]
        )));
    }

    let mut config = Config::default()
        .with(&json!({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4}));
    config = config.with(&(family.defaults)()).with(text);
    // A wrapper and its text model may disagree; a head that was trained apart is found either way.
    if whole["tie_word_embeddings"] == true {
        config = config.with(&json!({"tie_word_embeddings": true}));
    }
    config.allow_only("is_causal", &[json!(true)])?;
    config.allow_only("rope_traditional", &[json!(false)])?;
    config.allow_only("rope_interleaved", &[json!(false)])?;
    Ok((family, config))
}

fn find(model_type: &Value) -> Result<&'static Family> {
    let name = model_type.as_str().ok_or_else(|| Error::config("model_type", "is missing"))?;
    let families: &'static [Family] = &FAMILIES;
    families.iter().find(|family| family.model_types.contains(&name)).ok_or_else(|| {
        let known: Vec<_> = families.iter().map(|family| family.model_types[0]).collect();
        Error::Unsupported(format!(
            "the architecture {name:?} is not supported; choose a model of one of these: {}",
            known.join(", ")
        ))
    })
}
