//! Activations in the form that a kernel reads.
//!
//! Tokens go in *tiles* of the height that a kernel keeps in registers. A tile holds, for each unit
//! of columns, each token's sixteen values; a quantized one then holds, for each span of columns,
//! each token's [`Span`], and then a count and the [`Outlier`]s.

use emelex_plan::Float;
use emelex_plan::format::{Levels, Scheme};
use half::bf16;

use super::layout::{Encoding, Layout, UNIT};
use super::rounding::{Outlier, Rounder, Span, most_outliers};
use crate::memory::{Carver, LINE};
use crate::simd::{Lanes, Simd};

/// The most tokens of a tile on any instruction set.
pub const MAX_HEIGHT: usize = 12;

/// The tile heights that have kernels, in rising order.
pub const fn heights<S: Simd>() -> &'static [usize] {
    match S::ACCUMULATORS {
        24.. => &[1, 2, 4, 6, 8, MAX_HEIGHT],
        4.. => &[1, 2, 4],
        _ => &[1, 2],
    }
}

pub const fn greatest_height<S: Simd>() -> usize {
    heights::<S>()[heights::<S>().len() - 1]
}

/// The number type of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    F32,
    Bf16,
    /// Bytes with a scale for each `span` columns, for codes that are `zero` too high.
    I8 {
        span: usize,
        zero: i32,
    },
}

/// Whether a scheme's codes stay under 16.
pub fn is_narrow(scheme: Scheme) -> bool {
    scheme.bits <= 4 && matches!(scheme.levels, Levels::Linear(_))
}

/// The code that stands for zero, once any table has been applied.
pub fn zero_point(scheme: Scheme) -> i32 {
    match scheme.levels {
        Levels::Linear(zero) => i32::from(zero),
        Levels::Table(_) => 128,
    }
}

/// The columns that share a scale of the activations.  More than 64 would cost accuracy.
pub fn span<S: Simd>(scheme: Scheme) -> usize {
    scheme.group.min(if is_narrow(scheme) { S::NARROW_SPAN } else { 64 })
}

/// The shape of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub kind: Kind,
    pub tokens: usize,
    pub cols: usize,
    /// The tokens of every tile but the last.
    pub full_height: usize,
}

/// One tile of an operand.
#[derive(Clone, Copy)]
pub struct Tile<'a> {
    pub height: usize,
    pub values: &'a [u8],
    pub spans: &'a [Span],
    pub outliers: &'a [Outlier],
}

impl Shape {
    pub fn new<S: Simd>(s: S, layout: &Layout, tokens: usize) -> Self {
        let kind = match layout.encoding {
            Encoding::Dense(Float::Bf16) if s.has_bf16() => Kind::Bf16,
            Encoding::Dense(_) => Kind::F32,
            Encoding::Quantized(scheme) => {
                let zero = zero_point(scheme);
                Kind::I8 {
                    span: span::<S>(scheme),
                    zero: zero - if is_narrow(scheme) { 0 } else { S::WIDE_SHIFT },
                }
            }
        };
        // Six tokens by four panels load the least for each product, but a single tile reads the
        // weights only once, and four panels of floats or of very long rows outgrow the cache.
        let four_panels_pay =
            tokens > MAX_HEIGHT && matches!(kind, Kind::I8 { .. }) && layout.cols <= 10240;
        let full_height = greatest_height::<S>().min(if four_panels_pay { 6 } else { MAX_HEIGHT });
        Self { kind, tokens, cols: layout.cols, full_height }
    }

    pub fn tiles(&self) -> usize {
        self.tokens.div_ceil(self.full_height)
    }

    /// The room that each tile has.
    pub fn tile_bytes<S: Simd>(&self) -> usize {
        let (values, spans, outliers) = self.sizes(self.height::<S>(0));
        values
            + (spans * size_of::<Span>()).next_multiple_of(LINE)
            + LINE
            + (outliers * size_of::<Outlier>()).next_multiple_of(LINE)
    }

    pub fn bytes<S: Simd>(&self) -> usize {
        self.tiles() * self.tile_bytes::<S>()
    }

    /// The tokens that a tile holds.
    pub fn tokens_of(&self, tile: usize) -> std::ops::Range<usize> {
        tile * self.full_height..self.tokens.min((tile + 1) * self.full_height)
    }

    pub fn tile<'a, S: Simd>(&self, operand: &'a [u8], tile: usize) -> Tile<'a> {
        let height = self.height::<S>(tile);
        let (values, spans, _) = self.sizes(height);
        let (values, rest) = operand[tile * self.tile_bytes::<S>()..].split_at(values);
        let (all_spans, rest) = rest.split_at((spans * size_of::<Span>()).next_multiple_of(LINE));
        let count: usize = bytemuck::pod_read_unaligned(&rest[..size_of::<usize>()]);
        let outliers = bytemuck::cast_slice(&rest[LINE..][..count * size_of::<Outlier>()]);
        Tile { height, values, spans: &bytemuck::cast_slice(all_spans)[..spans], outliers }
    }

    fn height<S: Simd>(&self, tile: usize) -> usize {
        let tokens = self.tokens_of(tile).len();
        heights::<S>().iter().copied().find(|&height| height >= tokens).unwrap_or(self.full_height)
    }

    /// The bytes of values, the number of spans and the most outliers in a tile.
    fn sizes(&self, height: usize) -> (usize, usize, usize) {
        let (value_bytes, spans, outliers) = match self.kind {
            Kind::F32 => (4, 0, 0),
            Kind::Bf16 => (2, 0, 0),
            Kind::I8 { span, .. } => (1, self.cols / span, most_outliers(self.cols)),
        };
        let values = height * self.cols.next_multiple_of(UNIT) * value_bytes;
        (values.next_multiple_of(LINE), height * spans, height * outliers)
    }

    /// Fills one tile from the rows that `row_of` gives for its tokens.
    pub fn prepare<'a, S: Simd>(
        &self,
        s: S,
        tile: usize,
        row_of: &dyn Fn(usize) -> &'a [f32],
        target: &mut [u8],
    ) {
        let (height, tokens) = (self.height::<S>(tile), self.tokens_of(tile));
        let (values, spans, outliers) = self.sizes(height);
        let mut target = Carver(target);
        let (values, spans) = (target.take::<u8>(values), target.take::<Span>(spans));
        let (count, outliers) = (&mut target.take::<usize>(1)[0], target.take::<Outlier>(outliers));
        *count = 0;
        let mut found = Vec::new();
        // A tile that is not full repeats its last token, whose extra results are dropped.
        for place in 0..height {
            let row = row_of((tokens.start + place).min(tokens.end - 1));
            s.run(
                #[inline(always)]
                || match self.kind {
                    Kind::F32 => {
                        let units: &mut [Lanes] = bytemuck::cast_slice_mut(values);
                        for (unit, run) in row.chunks(UNIT).enumerate() {
                            units[unit * height + place] = s.lanes(s.load_some(run));
                        }
                    }
                    Kind::Bf16 => {
                        let units: &mut [[bf16; UNIT]] = bytemuck::cast_slice_mut(values);
                        for (unit, run) in row.chunks(UNIT).enumerate() {
                            for (rounded, value) in units[unit * height + place]
                                .iter_mut()
                                .zip(s.lanes(s.load_some(run)))
                            {
                                *rounded = bf16::from_f32(value);
                            }
                        }
                    }
                    Kind::I8 { span, zero } => {
                        let (units, spans) =
                            (&mut values.as_chunks_mut().0[place..], &mut spans[place..]);
                        let mut rounder =
                            Rounder { zero, stride: height, units, spans, outliers: &mut found };
                        match span {
                            16 => rounder.round::<S, 1>(s, row),
                            32 => rounder.round::<S, 2>(s, row),
                            _ => rounder.round::<S, 4>(s, row),
                        }
                    }
                },
            );
            for (column, value) in found.drain(..) {
                let known = outliers[..*count].iter().position(|outlier| outlier.column == column);
                let index = known.unwrap_or_else(|| {
                    outliers[*count] = Outlier { column, values: [0.0; MAX_HEIGHT] };
                    *count += 1;
                    *count - 1
                });
                outliers[index].values[place] = value;
            }
        }
    }
}
