//! Rotary positions of every type.

use std::f32::consts::TAU;
use std::sync::Arc;

use emelex_plan::Rope;
use serde_json::{Value, json};

use super::Net;
use crate::config::Config;
use crate::{Error, Result};

const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";

impl Net<'_> {
    /// The rotary settings of a type of layer, from either layout that `transformers` has used.
    pub fn rope_settings(&self, layer_type: &str) -> Result<Config> {
        let config = self.config;
        let original =
            if config.has(ORIGINAL_LENGTH) { ORIGINAL_LENGTH } else { "max_position_embeddings" };
        let mut settings = Config::default().with(&json!({
            "rope_theta": config.get("rope_theta"),
            "partial_rotary_factor": config.get("partial_rotary_factor"),
            ORIGINAL_LENGTH: config.get(original),
        }));
        // Gemma 3's older layout gives sliding layers their own base, and no scaling.
        let is_local = layer_type == "sliding_attention" && config.has("rope_local_base_freq");
        if is_local {
            settings = settings.with(&json!({"rope_theta": config.get("rope_local_base_freq")}));
        }
        for key in ["rope_parameters", "rope_scaling"].into_iter().filter(|key| config.has(key)) {
            let entries = config
                .get(key)
                .as_object()
                .ok_or_else(|| Error::config(key, "must be an object"))?;
            if entries.values().any(Value::is_object) {
                let own = entries.get(layer_type).filter(|own| own.is_object());
                settings = overlay(
                    settings,
                    own.ok_or_else(|| Error::config(key, format!("has nothing for {layer_type}")))?,
                );
            } else if !is_local {
                settings = overlay(settings, config.get(key));
            }
        }
        Ok(settings)
    }

    /// The rotation of a type of layer. Layers with equal rotations share one.
    pub(super) fn rope(&mut self, layer_type: &str, head_dim: usize) -> Result<Arc<Rope>> {
        let settings = self.rope_settings(layer_type)?;
        let rope = rotation(
            &settings,
            head_dim,
            self.config.length("max_position_embeddings")?,
            &mut self.context,
        )?;
        if let Some(known) = self.ropes.iter().find(|known| ***known == rope) {
            return Ok(known.clone());
        }
        let rope = Arc::new(rope);
        self.ropes.push(rope.clone());
        Ok(rope)
    }
}

/// `type` is an older name of `rope_type`, and must replace one from a lower layer of settings.
fn overlay(settings: Config, top: &Value) -> Config {
    match top.get("type") {
        Some(kind) => settings.with(&json!({"rope_type": kind})).with(top),
        None => settings.with(top),
    }
}

/// Also corrects `context`, which starts as `declared`, to the length that the rotation is good for.
fn rotation(
    settings: &Config,
    head_dim: usize,
    declared: usize,
    context: &mut usize,
) -> Result<Rope> {
    let kind = settings.optional("rope_type", Config::text)?.unwrap_or("default");
    let theta = settings.positive("rope_theta")?;
    let share = settings.optional("partial_rotary_factor", Config::positive)?.unwrap_or(1.0);
    let rotated = (head_dim as f32 * share) as usize;
    if !(2..=head_dim).contains(&rotated) || !rotated.is_multiple_of(2) {
        return Err(Error::config(
            "head_dim",
            format!("and `partial_rotary_factor` rotate {rotated} of {head_dim} columns"),
        ));
    }
    let spanned = if kind == "proportional" { head_dim } else { rotated };
    let mut frequencies: Vec<_> = (0..spanned / 2)
        .map(|pair| theta.powf((2 * pair) as f32 / spanned as f32).recip())
        .collect();
    let pairs = frequencies.len();
    let mut magnitude = 1.0;
    let stretch = |original: f32| {
        settings
            .optional("factor", Config::positive)
            .map(|factor| factor.unwrap_or(declared as f32 / original))
    };
    let divisors = match kind {
        // Dynamic scaling starts past the declared context, and text has one position on all axes.
        "default" | "dynamic" | "mrope" => vec![1.0; pairs],
        "linear" => vec![settings.positive("factor")?; pairs],
        "proportional" => {
            frequencies[rotated / 2..].fill(0.0);
            vec![settings.optional("factor", Config::positive)?.unwrap_or(1.0); pairs]
        }
        "llama3" => llama3_divisors(settings, &frequencies)?,
        "yarn" => {
            let original = settings.length(ORIGINAL_LENGTH)? as f32;
            let factor = stretch(original)?;
            // Users turn YaRN on by adding its settings, and leave the declared length as it was.
            *context = (*context).max((original * factor).min(u32::MAX as f32) as usize);
            magnitude = yarn_magnitude(settings, factor)?;
            yarn_divisors(settings, theta, pairs, factor, original)?
        }
        // Past the original length every earlier key would have to be rotated anew.
        "longrope" => {
            let original = settings.length(ORIGINAL_LENGTH)?;
            let factor = stretch(original as f32)?;
            let usual = (1.0 + factor.max(1.0).ln() / (original.max(2) as f32).ln()).sqrt();
            magnitude = settings.optional("attention_factor", Config::positive)?.unwrap_or(usual);
            *context = (*context).min(original);
            listed_divisors(settings, "short_factor", pairs)?
        }
        "listed" => listed_divisors(settings, "divisors", pairs)?,
        other => {
            return Err(Error::Unsupported(format!(
                "the RoPE type {other:?} is not supported; choose another model"
            )));
        }
    };
    frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
    Ok(Rope { head_dim, frequencies, magnitude })
}

fn listed_divisors(settings: &Config, key: &str, pairs: usize) -> Result<Vec<f32>> {
    settings.list(key, pairs, |value| Some(value.as_f64()? as f32).filter(|divisor| *divisor > 0.0))
}

/// The divisor that keeps the share `kept` of a frequency and slows the rest by `factor`.
fn blend(kept: f32, factor: f32) -> f32 {
    let kept = kept.clamp(0.0, 1.0);
    (kept + (1.0 - kept) / factor).recip()
}

fn llama3_divisors(settings: &Config, frequencies: &[f32]) -> Result<Vec<f32>> {
    let (low, high) =
        (settings.positive("low_freq_factor")?, settings.positive("high_freq_factor")?);
    let (factor, original) =
        (settings.positive("factor")?, settings.length(ORIGINAL_LENGTH)? as f32);
    let turns = frequencies.iter().map(|frequency| original * frequency / TAU);
    Ok(turns.map(|turns| blend((turns - low) / (high - low).max(f32::EPSILON), factor)).collect())
}

fn yarn_divisors(
    settings: &Config,
    theta: f32,
    pairs: usize,
    factor: f32,
    original: f32,
) -> Result<Vec<f32>> {
    let pair_that_turns = |turns: f32| pairs as f32 * (original / (turns * TAU)).ln() / theta.ln();
    let mut low = pair_that_turns(settings.cap("beta_fast")?.unwrap_or(32.0));
    let mut high = pair_that_turns(settings.cap("beta_slow")?.unwrap_or(1.0));
    if settings.optional("truncate", Config::flag)?.unwrap_or(true) {
        (low, high) = (low.floor(), high.ceil());
    }
    let (low, high) = (low.max(0.0), high.min((2 * pairs - 1) as f32));
    let span = if high == low { 0.001 } else { high - low };
    Ok((0..pairs).map(|pair| blend(1.0 - (pair as f32 - low) / span, factor)).collect())
}

fn yarn_magnitude(settings: &Config, factor: f32) -> Result<f32> {
    let growth = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let usual = match (settings.cap("mscale")?, settings.cap("mscale_all_dim")?) {
        (Some(rotated), Some(all)) => growth(rotated) / growth(all),
        _ => growth(1.0),
    };
    Ok(settings.optional("attention_factor", Config::positive)?.unwrap_or(usual))
}
