//! From a checkpoint, or a config alone, to a plan.

use emelex_checkpoint::{Checkpoint, Quantization};
use emelex_plan::{Float, Format, Plan};
use serde_json::Value;

use crate::layers::Net;
use crate::weights::{Names, Seeded, Stored, Weights};
use crate::{Result, families, gguf, shape_config};

/// A model, ready for a backend to compile.
#[derive(Clone, Debug)]
pub struct Model {
    /// Its operations. No large weight has been read yet.
    pub plan: Plan,
    /// The name of its family, such as `qwen3_5`.
    pub family: &'static str,
    /// The most tokens that it is declared to handle.
    pub context: usize,
}

impl Model {
    /// Plans a checkpoint, checking that its tensors are exactly those that its config calls for.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let tensors = checkpoint.tensors();
        let (config, names) = match checkpoint.gguf() {
            Some(metadata) => gguf::translate(metadata, tensors)?,
            None => (checkpoint.config().clone(), Names::of_safetensors(tensors)),
        };
        let weights = Stored::new(tensors, names);
        let model = Self::build(&config, &weights)?;
        weights.require_all_used()?;
        Ok(model)
    }

    /// Plans the model that a `config.json` describes, with seeded weights in the declared formats.
    ///
    /// This refuses what [`Model::load`] would refuse in the config, and gives the memory that the
    /// model needs, before any weight is downloaded.
    pub fn from_config(config: &Value) -> Result<Self> {
        Self::build(config, &Seeded::new(Quantization::from_config(config)?))
    }

    /// Plans a config with seeded weights in `format`. A matrix that `format` does not fit is bf16.
    pub fn seeded(config: &Value, format: Format) -> Result<Self> {
        format.check(0)?;
        Self::build(config, &Seeded::new(Quantization::uniform(format)))
    }

    /// One of [`SHAPES`](crate::SHAPES) with seeded weights: bf16 for 16 bits, or else MLX affine
    /// in groups of 64.
    pub fn shape(name: &str, bits: u8) -> Result<Self> {
        let format = if bits == 16 {
            Format::Dense(Float::Bf16)
        } else {
            Format::Affine { bits, group: 64, scales: Float::Bf16 }
        };
        Self::seeded(&shape_config(name)?, format)
    }

    fn build(config: &Value, weights: &dyn Weights) -> Result<Self> {
        let (family, config) = families::identify(config)?;
        let mut net = Net::new(&config, weights)?;
        (family.build)(&mut net)?;
        let (plan, context) = net.finish()?;
        Ok(Self { plan, family: family.model_types[0], context })
    }
}
