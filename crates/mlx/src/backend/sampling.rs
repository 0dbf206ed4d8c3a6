//! Draws what [`Sampling::sample`] would, without leaving the device.

use std::ops::Range;

use emelex_plan::Sampling;
use mlx_rs::error::Result;
use mlx_rs::{Array, ops};

use super::arrays::{len, scalar, wide};
use super::functions::fused;
use super::raw::{shift_right, slice, xor};

fn word(value: u32) -> Array {
    Array::from_slice(&[value], &[])
}

/// One token for each row of `logits`, which will take the given positions.
pub fn draw(logits: &Array, sampling: Sampling, positions: Range<usize>) -> Result<Array> {
    let (highest, sharpness) = (logits.max_axis(1, true)?, sampling.temperature.recip());
    let mut scores = logits.clone();
    if sharpness.is_finite() && sharpness > 0.0 {
        let keys: Vec<_> = positions.map(|position| sampling.noise_key(position)).collect();
        let half = |shift: u32| {
            let halves: Vec<_> = keys.iter().map(|key| (key >> shift) as u32).collect();
            Array::from_slice(&halves, &[keys.len() as i32, 1])
        };
        let tokens = ops::arange::<_, u32>(None, len(logits, 1), None)?;
        let floor = floor(logits, &highest, sampling)?;
        let inputs = [scores, highest.clone(), floor, scalar(sharpness), tokens, half(0), half(32)];
        scores = fused("noisy scores".into(), &inputs, |x| {
            let noisy = x[0].subtract(&x[1])?.multiply(&x[3])?.add(gumbel(&x[4], &x[5], &x[6])?)?;
            ops::select(x[0].ge(&x[2])?, noisy, scalar(f32::NEG_INFINITY))
        })?;
    }
    // The maximum is NaN if any logit is.
    let is_valid = highest.is_finite()?.squeeze_axes(&[1])?;
    ops::select(is_valid, ops::indexing::argmax_axis(scores, 1, false)?, word(Sampling::NO_TOKEN))
}

/// The least logit that the filters keep.
fn floor(logits: &Array, highest: &Array, sampling: Sampling) -> Result<Array> {
    let Sampling { temperature, top_k, top_p, min_p, .. } = sampling;
    let (vocabulary, gap) = (len(logits, 1), temperature * min_p.clamp(0.0, 1.0).ln());
    let mut floor = highest.add(scalar(gap))?;
    let count = if top_k == 0 { vocabulary } else { top_k.min(vocabulary) };
    if count == vocabulary && top_p >= 1.0 {
        return Ok(floor);
    }
    let rising = ops::sort_axis(logits, 1)?;
    let least = slice(&rising, 1, vocabulary - count..vocabulary - count + 1)?;
    if top_p < 1.0 {
        let weights = rising.subtract(highest)?.divide(scalar(temperature))?.exp()?;
        let weights = weights.multiply(rising.ge(&least)?)?;
        let nucleus = weights.sum_axis(1, true)?.multiply(scalar(top_p))?;
        let is_inside = weights.cumsum(1, true, false)?.lt(nucleus)?;
        floor = ops::maximum(floor, ops::select(is_inside, &rising, highest)?.min_axis(1, true)?)?;
    }
    ops::maximum(floor, least)
}

fn gumbel(tokens: &Array, low: &Array, high: &Array) -> Result<Array> {
    let fold = |x: Array, shift| xor(&x, &shift_right(&x, &word(shift))?);
    let x = tokens.multiply(word(0x9e37_79b9))?.add(low)?;
    let x = xor(&fold(x, 16)?.multiply(word(0x21f0_aaad))?, high)?;
    let bits = fold(fold(x, 15)?.multiply(word(0x735a_2d97))?, 15)?;
    let uniform = wide(&bits)?.add(scalar(0.5))?.multiply(scalar(2f32.powi(-32)))?;
    let uniform = ops::minimum(uniform, scalar(1f32.next_down()))?;
    uniform.negative()?.log1p()?.negative()?.log()?.negative()
}
