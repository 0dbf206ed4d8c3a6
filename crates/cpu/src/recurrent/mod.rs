//! Operations that carry a fixed amount of state from token to token.

mod convolution;
mod linear_attention;

use convolution::Filter;
use emelex_plan::{GatedDelta, Op, Scan};
use linear_attention::{Rule, advance};

use crate::pool::Pool;
use crate::simd::{LANES, Simd};

/// Sixteen floats of state on a cache line.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct StateLine([f32; LANES]);

pub enum Recurrence {
    Convolution(Filter),
    GatedDelta(GatedDelta),
    Scan(Scan),
}

/// One sequence's share of a recurrence.
pub struct Run<'a> {
    pub state: &'a mut [StateLine],
    /// Its rows of each of [`Op::inputs`].
    pub inputs: Vec<&'a [f32]>,
    pub output: &'a mut [f32],
}

impl Recurrence {
    pub fn of(op: &Op) -> Option<Self> {
        match op {
            Op::Convolution(op) => Some(Self::Convolution(Filter::new(op))),
            Op::GatedDelta(op) => Some(Self::GatedDelta(op.clone())),
            Op::Scan(op) => Some(Self::Scan(op.clone())),
            _ => None,
        }
    }

    pub fn state_lines(&self) -> usize {
        match self {
            Self::Convolution(filter) => filter.history_len().div_ceil(LANES),
            Self::GatedDelta(op) => op.shape().state_lines(),
            Self::Scan(op) => op.shape().state_lines(),
        }
    }

    pub fn run<S: Simd>(&self, s: S, pool: &mut Pool, runs: Vec<Run<'_>>) {
        match self {
            Self::Convolution(filter) => runs.into_iter().for_each(|run| filter.run(s, pool, run)),
            Self::GatedDelta(op) => advance(s, pool, op, runs),
            Self::Scan(op) => advance(s, pool, op, runs),
        }
    }
}
