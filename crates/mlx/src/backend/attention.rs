//! Attention over contiguous keys and values, which MLX's fused kernel needs.

use std::ops::Range;

use emelex_plan::{Attention, Cache, Limits, Plan};
use mlx_rs::error::Result;
use mlx_rs::fast::{self, ScaledDotProductAttentionMask as Mask};
use mlx_rs::{Array, Dtype, ops};

use super::arrays::{indices, join, len, shaped, vector, zeros};
use super::model::{Step, single};
use super::raw::{overwrite, slice};
use crate::HAS_METAL;

/// The spare tokens that a cache gets whenever it grows.
const ROOM: usize = 256;

/// The type of keys, values and queries.
pub const HALF: Dtype = Dtype::Float16;

/// One cache of one sequence. A clone shares its arrays until either is written.
#[derive(Clone, Default)]
pub struct History {
    /// Keys and values, each `[1, heads, room, head_dim]`.
    pub arrays: Vec<Array>,
    /// The position of their first token.
    pub first: usize,
}

/// The first position that the token at `position` sees.
pub fn first_seen(cache: Cache, position: usize) -> usize {
    (position + 1).saturating_sub(cache.window.unwrap_or(usize::MAX))
}

impl History {
    pub fn get(&self, positions: Range<usize>) -> Result<Vec<Array>> {
        let places = positions.start - self.first..positions.end - self.first;
        self.arrays.iter().map(|array| slice(array, 2, places.clone())).collect()
    }

    /// Gives up a long unused end, which the first write after a fork would otherwise copy.
    pub fn trim(&mut self, length: usize) -> Result<()> {
        if self.end() > length + 2 * ROOM {
            self.arrays = self.get(self.first..length)?;
        }
        Ok(())
    }

    /// The position that there is no more room for.
    fn end(&self) -> usize {
        self.first + self.arrays.first().map_or(0, |keys| len(keys, 2))
    }

    fn append(&mut self, cache: Cache, positions: Range<usize>, new: &[Array]) -> Result<()> {
        if positions.end > self.end() {
            // What has left the window goes now. A draft that is taken back never needs it.
            let first = first_seen(cache, positions.start);
            let room = zeros([1, cache.heads, positions.len() + ROOM, cache.head_dim], HALF)?;
            let kept = self.get(first..positions.start)?;
            let grown = (0..2).map(|index| {
                join(&kept.get(index).into_iter().chain([&room]).cloned().collect::<Vec<_>>(), 2)
            });
            *self = Self { arrays: grown.collect::<Result<_>>()?, first };
        }
        for (array, new) in self.arrays.iter_mut().zip(new) {
            *array = overwrite(array, 2, positions.start - self.first, new)?;
        }
        Ok(())
    }
}

/// Metal fuses prompts only for some sizes of head. Otherwise all scores are in memory at once.
pub fn scratch_bytes(plan: &Plan, op: &Attention, limits: &Limits) -> usize {
    let Cache { head_dim, window, .. } = plan.caches()[op.cache.0];
    if HAS_METAL && [64, 80, 128].contains(&head_dim) {
        return 0;
    }
    let keys = limits.context.min(window.map_or(usize::MAX, |window| window + limits.step_tokens));
    plan.width(op.query) / head_dim * limits.step_tokens * keys * size_of::<u16>()
}

/// Rows as `[1, heads, tokens, head_dim]`.
fn by_head(rows: &Array, head_dim: usize) -> Result<Array> {
    let shape = [1, len(rows, 0), len(rows, 1) / head_dim, head_dim];
    shaped(&rows.as_dtype(HALF)?, shape)?.swap_axes(1, 2)
}

fn window_mask(window: usize, queries: Range<usize>, keys: Range<usize>) -> Result<Array> {
    let gaps = indices(queries).expand_dims(1)?.subtract(indices(keys))?;
    ops::logical_and(gaps.ge(Array::from_int(0))?, gaps.lt(Array::from_int(window as i32))?)
}

pub fn attend(plan: &Plan, op: &Attention) -> Step {
    let (id, scale, cache) = (op.cache.0, op.scale, plan.caches()[op.cache.0]);
    let sinks = op.sinks.as_deref().map(vector);
    single(move |inputs, batch| {
        let sinks = sinks.as_ref().map(|sinks| sinks.as_dtype(HALF)).transpose()?;
        batch.each_part(inputs, |part, inputs| {
            let heads = inputs.iter().map(|rows| by_head(rows, cache.head_dim));
            let (heads, positions) = (heads.collect::<Result<Vec<_>>>()?, part.positions.clone());
            let history = &mut part.state.histories[id];
            if heads.len() > 1 {
                history.append(cache, positions.clone(), &heads[1..])?;
            }
            let seen = first_seen(cache, positions.start)..positions.end;
            let window = cache.window.filter(|&window| seen.len() > window);
            let mask = window.map(|window| window_mask(window, positions.clone(), seen.clone()));
            let mask = mask.transpose()?;
            let causal = (positions.len() > 1).then_some(Mask::Causal);
            let stored = history.get(seen)?;
            let attended = fast::scaled_dot_product_attention(
                &heads[0],
                &stored[0],
                &stored[1],
                scale,
                mask.as_ref().map(Mask::Array).or(causal),
                sinks.as_ref(),
            )?;
            attended.swap_axes(1, 2)?.reshape(inputs[0].shape())
        })
    })
}
