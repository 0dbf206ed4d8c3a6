//! The sampling settings that a checkpoint recommends.

use serde::Deserialize;
use serde_json::Value;

use crate::{Error, Result};

/// The settings of `generation_config.json`. A checkpoint that gives none is decoded greedily, unless
/// it reasons.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SamplingDefaults {
    /// Zero takes the likeliest token.
    pub temperature: f32,
    /// Zero keeps all tokens.
    pub top_k: usize,
    /// One keeps all tokens.
    pub top_p: f32,
    /// Zero keeps all tokens.
    pub min_p: f32,
    /// One changes nothing.
    pub repetition_penalty: f32,
}

#[derive(Default, Deserialize)]
struct GenerationConfig {
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
}

impl SamplingDefaults {
    pub(crate) fn read(generation_config: &Value, reasons: bool) -> Result<Self> {
        let config = Option::<GenerationConfig>::deserialize(generation_config);
        let mut config = config
            .map_err(|error| Error::file("generation_config.json", error))?
            .unwrap_or_default();
        // Greedy reasoning is apt to repeat itself for ever. These are Qwen's settings against that.
        if reasons && config.do_sample.is_none() && config.temperature.is_none() {
            config.temperature = Some(0.6);
            config.top_k.get_or_insert(20);
            config.top_p.get_or_insert(0.95);
        }
        Ok(config.resolve())
    }
}

impl Default for SamplingDefaults {
    fn default() -> Self {
        GenerationConfig::default().resolve()
    }
}

impl GenerationConfig {
    fn resolve(self) -> SamplingDefaults {
        SamplingDefaults {
            temperature: match self.do_sample {
                Some(false) => 0.0,
                Some(true) => self.temperature.unwrap_or(1.0),
                None => self.temperature.unwrap_or(0.0),
            },
            // Some checkpoints write -1 for no limit.
            top_k: self.top_k.and_then(|k| k.try_into().ok()).unwrap_or(0),
            top_p: self.top_p.unwrap_or(1.0),
            min_p: self.min_p.unwrap_or(0.0),
            repetition_penalty: self.repetition_penalty.unwrap_or(1.0),
        }
    }
}
