//! Where a family's tensors come from.
//!
//! Names are those of `transformers`, less the prefix of the text model: `embed_tokens`,
//! `layers.0.mlp.up_proj`, `lm_head`.

mod names;
mod rearranged;
mod seeded;
mod stored;

use emelex_plan::{Linear, Matrix};

pub(crate) use names::Names;
pub(crate) use seeded::Seeded;
pub(crate) use stored::Stored;

use crate::Result;

/// What a converter did to the tensors, beyond renaming them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Conventions {
    /// Norms that multiply by `1 + weight` have had the one added.
    pub norms_hold_offset: bool,
    /// `A_log` has been replaced by `-exp(A_log)`.
    pub rates_are_exponentiated: bool,
    /// The value heads of a gated delta are ordered to cycle through the key heads.
    pub value_heads_cycle: bool,
    /// Query and key rows are ordered so that neighbours rotate together.
    pub rotary_pairs_adjacent: bool,
}

/// One projection of all the experts of a layer.
#[derive(Clone, Copy)]
pub(crate) struct Stack<'a> {
    /// The module that holds the experts.
    pub experts: &'a str,
    /// `gate_proj`, `up_proj` or `down_proj`.
    pub projection: &'a str,
    pub count: usize,
    pub rows: usize,
    pub cols: usize,
    pub biased: bool,
}

pub(crate) trait Weights {
    fn conventions(&self) -> Conventions;

    /// Whether a module that a checkpoint may or may not have is there.
    fn has(&self, module: &str) -> bool;

    fn matrix(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix>;

    /// A small tensor, flattened.
    fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>>;

    fn experts(&self, stack: Stack<'_>) -> Result<Vec<Linear>>;

    /// Marks a module that some checkpoints store and nothing needs.
    fn discard(&self, module: &str);
}
