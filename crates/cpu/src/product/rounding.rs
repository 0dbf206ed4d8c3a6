//! Rounds activations to bytes, and sets their outliers aside.
//!
//! Real models have a few activations tens or thousands of times larger than the rest. One of them
//! would leave the others in its span only a few levels, so it is multiplied as a float instead.

use bytemuck::{Pod, Zeroable};

use super::layout::UNIT;
use super::operand::MAX_HEIGHT;
use crate::simd::{Lanes, MAGIC, Simd};

/// An outlier is this many times its row's mean magnitude. Lower is more accurate and slower.
const OUTLIER_RATIO: f32 = 10.0;

/// What a kernel needs to turn a span's integer products into a float.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    /// Where the sum starts: [`MAGIC`], less what the codes' zero point will add.
    pub start: i32,
    pub scale: f32,
    /// Takes the scaled [`MAGIC`] out again.
    pub unmagic: f32,
    /// The sum of the rounded activations, which multiplies the weights' offset.
    pub total: f32,
}

/// A column in which some of a tile's tokens have an outlier. The others have zero here.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Outlier {
    pub column: u32,
    pub values: [f32; MAX_HEIGHT],
}

/// Bounds the cost of rows that are mostly zeros, where many values stand out.
pub fn most_outliers(cols: usize) -> usize {
    8 + cols / 128
}

/// Where one token's results go. Consecutive units and spans lie `stride` apart.
pub struct Rounder<'a> {
    /// How much too high the weights' codes are.
    pub zero: i32,
    pub stride: usize,
    pub units: &'a mut [[u8; UNIT]],
    pub spans: &'a mut [Span],
    /// Columns and values.
    pub outliers: &'a mut Vec<(u32, f32)>,
}

impl Rounder<'_> {
    /// Rounds `row` in spans of `UNITS` units.
    #[inline(always)]
    pub fn round<S: Simd, const UNITS: usize>(&mut self, s: S, row: &[f32]) {
        let runs = row.as_chunks::<UNIT>().0.as_chunks::<UNITS>().0;
        let mut totals = [s.splat(0.0); UNITS];
        for run in runs {
            for (total, unit) in totals.iter_mut().zip(run) {
                *total = s.add(*total, s.as_floats(magnitudes(s, unit)));
            }
        }
        let mut limit = 0.0;
        for total in totals {
            limit += s.sum(total) * OUTLIER_RATIO / row.len() as f32;
        }
        loop {
            for (index, run) in runs.iter().enumerate() {
                let peak = largest(s, run);
                if peak > limit {
                    let rest = set_aside(run, index * UNITS * UNIT, limit, self.outliers);
                    self.round_span(s, index, &rest, largest(s, &rest));
                } else {
                    self.round_span(s, index, run, peak);
                }
            }
            if self.outliers.len() <= most_outliers(row.len()) {
                return;
            }
            let mut sizes: Vec<f32> =
                self.outliers.drain(..).map(|(_, value)| value.abs()).collect();
            limit =
                *sizes.select_nth_unstable_by(most_outliers(row.len()), |a, b| b.total_cmp(a)).1;
        }
    }

    #[inline(always)]
    fn round_span<S: Simd, const UNITS: usize>(
        &mut self,
        s: S,
        index: usize,
        run: &[Lanes; UNITS],
        peak: f32,
    ) {
        let magic = f32::from_bits(MAGIC as u32);
        // Two spare bits make `magic × scale` exact.
        let scale = f32::from_bits((peak * (1.0 / 127.0)).to_bits() & !3);
        let (inverse, mut sums) = (s.splat(1.0 / scale), s.splat_int(0));
        for (offset, unit) in run.iter().enumerate() {
            let rounded = s.as_ints(s.mul_add(s.load(unit), inverse, s.splat(magic)));
            self.units[(index * UNITS + offset) * self.stride] = s.low_bytes(rounded);
            sums = s.add_int(sums, rounded);
        }
        let sum = s.sum_int(sums).wrapping_sub(MAGIC.wrapping_mul((UNITS * UNIT) as i32));
        let start = MAGIC.wrapping_sub(self.zero.wrapping_mul(sum));
        self.spans[index * self.stride] =
            Span { start, scale, unmagic: -magic * scale, total: scale * sum as f32 };
    }
}

/// Compared as integers, magnitudes keep their order and NaN comes out on top.
#[inline(always)]
fn magnitudes<S: Simd>(s: S, unit: &Lanes) -> S::Ints {
    s.and(s.as_ints(s.load(unit)), s.splat_int(i32::MAX))
}

/// Never so small that its inverse overflows.
#[inline(always)]
fn largest<S: Simd>(s: S, run: &[Lanes]) -> f32 {
    let mut largest = s.as_ints(s.splat(1e-25));
    for unit in run {
        largest = s.max_int(largest, magnitudes(s, unit));
    }
    f32::from_bits(s.highest_int(largest) as u32)
}

/// Moves the values past `limit` to `outliers`, and returns `run` with zeros in their places.
#[inline(always)]
fn set_aside<const UNITS: usize>(
    run: &[Lanes; UNITS],
    first_column: usize,
    limit: f32,
    outliers: &mut Vec<(u32, f32)>,
) -> [Lanes; UNITS] {
    let (mut rest, mut marks) = (*run, 0_u64);
    for (place, value) in rest.as_flattened_mut().iter_mut().enumerate() {
        let stands_out = value.abs() > limit;
        marks |= u64::from(stands_out) << place;
        *value = if stands_out { 0.0 } else { *value };
    }
    while marks != 0 {
        let place = marks.trailing_zeros() as usize;
        outliers.push(((first_column + place) as u32, run.as_flattened()[place]));
        marks &= marks - 1;
    }
    rest
}
