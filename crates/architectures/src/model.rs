//! From a checkpoint, or a config alone, to a plan.

use emelex_checkpoint::{Checkpoint, Quantization};
use emelex_plan::{DraftHead, Float, Format, Linear, Op, Plan};
use serde_json::Value;

use crate::families::BuildHead;
use crate::layers::Net;
use crate::weights::{Names, Seeded, Stored, Weights};
use crate::{Result, families, gguf, shape_config};

/// A draft head guesses only among the tokens with the lowest ids, which are the commonest. The
/// logits of all would cost more than the head itself.
const DRAFTED_TOKENS: usize = 98_304;

/// A model, ready for a backend to compile.
#[derive(Clone, Debug)]
pub struct Model {
    /// Its operations. No large weight has been read yet.
    pub plan: Plan,
    /// The name of its family, such as `qwen3_5`.
    pub family: &'static str,
    /// The most tokens that it is declared to handle.
    pub context: usize,
    /// Its head for multi-token prediction, if the checkpoint has all of one.
    pub head: Option<DraftHead>,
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
        let head = family.draft_head().filter(|_| weights.has("mtp.fc"));
        let head =
            head.and_then(|build| draft_head(&plan, Net::new(&config, weights).ok()?, build));
        Ok(Self { plan, family: family.model_types[0], context, head })
    }
}

/// Converters drop or mangle parts of a head, which is no reason to refuse its model.
fn draft_head(model: &Plan, mut net: Net<'_>, build: BuildHead) -> Option<DraftHead> {
    let (Op::Embed { table }, Op::Linear { linear, .. }) =
        (&model.nodes().first()?.op, &model.nodes().last()?.op)
    else {
        return None;
    };
    let weight = linear.weight.select(0..linear.weight.rows().min(DRAFTED_TOKENS)).ok()?;
    let input = build(&mut net).ok()?;
    net.push(Op::Linear { input, linear: Linear { weight, bias: None } }).ok()?;
    DraftHead::new(model, &net.finish().ok()?.0, table.clone()).ok()
}
