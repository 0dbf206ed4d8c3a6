//! The recurrence that gated delta and state-space layers share, in its plain form.

use mlx_rs::Array;
use mlx_rs::error::Result;

use super::arrays::{join, len, shaped};
use super::raw::slice;

/// The inputs are queries and keys `[tokens, heads, key_dim]`, values `[tokens, heads, value_dim]`,
/// and decays and strengths `[tokens, heads]`. The state is `[heads, value_dim, key_dim]`.
#[derive(Clone, Copy)]
pub struct Recurrence {
    pub heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Whether what the state already holds for a key is taken from the value.
    pub is_delta: bool,
}

impl Recurrence {
    /// The outputs and the next state.
    pub fn token_by_token(&self, before: &Array, inputs: &[Array]) -> Result<[Array; 2]> {
        let Self { heads, key_dim, value_dim, is_delta } = *self;
        let (mut state, mut outputs) = (before.clone(), Vec::new());
        for token in 0..len(&inputs[0], 0) {
            let own = |index: usize, rows, cols| {
                shaped(&slice(&inputs[index], 0, token..token + 1)?, [heads, rows, cols])
            };
            let (key, mut value) = (own(1, 1, key_dim)?, own(2, value_dim, 1)?);
            state = state.multiply(own(3, 1, 1)?)?;
            if is_delta {
                value = value.subtract(state.multiply(&key)?.sum_axis(2, true)?)?;
            }
            state = state.add(value.multiply(own(4, 1, 1)?)?.multiply(key)?)?;
            outputs.push(state.multiply(own(0, 1, key_dim)?)?.sum_axis(2, false)?.expand_dims(0)?);
        }
        Ok([join(&outputs, 0)?, state])
    }
}
