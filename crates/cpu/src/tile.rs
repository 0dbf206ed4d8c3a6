//! The float product of a register tile, and small matrix products built from it.
#![expect(unsafe_code, reason = "bounds are checked once for the inner loop")]

use std::sync::atomic::{Ordering, compiler_fence};

use half::f16;

use crate::simd::{LANES, Lanes, Simd};

/// A vector as it is stored on the right of a product.
pub trait Stored: bytemuck::Pod {
    /// The steps of depth that one item holds.
    const DEPTH: usize = 1;

    fn load<S: Simd>(&self, s: S, step: usize) -> S::Floats;
}

pub type Halves = [f16; LANES];

/// Two `bf16` in each lane, for two steps of depth.
pub type Bf16Pairs = [u8; 64];

impl Stored for Lanes {
    #[inline(always)]
    fn load<S: Simd>(&self, s: S, _: usize) -> S::Floats {
        s.load(self)
    }
}

impl Stored for Halves {
    #[inline(always)]
    fn load<S: Simd>(&self, s: S, _: usize) -> S::Floats {
        s.load_f16(self)
    }
}

impl Stored for Bf16Pairs {
    const DEPTH: usize = 2;

    #[inline(always)]
    fn load<S: Simd>(&self, s: S, step: usize) -> S::Floats {
        s.bf16_half(s.load_bytes(self), step)
    }
}

/// A matrix whose item at row `r` and column `c` is `data[r × row + c × column]`.
#[derive(Clone, Copy)]
pub struct Strided<'a, T> {
    pub data: &'a [T],
    pub row: usize,
    pub column: usize,
}

impl<'a, T> Strided<'a, T> {
    /// Rows that start every `row` items.
    #[inline(always)]
    pub fn rows(data: &'a [T], row: usize) -> Self {
        Self { data, row, column: 1 }
    }
}

/// `sums[t][r] += Σ left[t][k] × right[r][k × stride]`, over `items` stored items.
#[inline(always)]
pub fn accumulate<S: Simd, E: Stored, const R: usize, const T: usize>(
    s: S,
    sums: &mut [[S::Floats; R]; T],
    left: Strided<'_, f32>,
    right: [&[E]; R],
    stride: usize,
    items: usize,
) {
    if items == 0 {
        return;
    }
    assert!((T - 1) * left.row + (items * E::DEPTH - 1) * left.column < left.data.len());
    for column in right {
        assert!((items - 1) * stride < column.len());
    }
    for item in 0..items {
        for step in 0..E::DEPTH {
            let mut vectors = [s.splat(0.0); R];
            for r in 0..R {
                // SAFETY: the last item was checked above.
                vectors[r] = unsafe { right[r].get_unchecked(item * stride) }.load(s, step);
            }
            for (t, sums) in sums.iter_mut().enumerate() {
                // Loading every factor early would push the sums out of their registers.
                if R > 1 {
                    compiler_fence(Ordering::SeqCst);
                }
                // SAFETY: the last row's last column was checked above.
                let factor = s.splat(*unsafe {
                    left.data.get_unchecked(t * left.row + (item * E::DEPTH + step) * left.column)
                });
                for r in 0..R {
                    sums[r] = s.mul_add(factor, vectors[r], sums[r]);
                }
            }
        }
    }
}

/// `output = keep × output + left · right` for matrices that fit the cache.
#[derive(Clone, Copy)]
pub struct SmallProduct<'a, E> {
    pub left: Strided<'a, f32>,
    /// One row for each step of depth, one column for each vector of the output.
    pub right: Strided<'a, E>,
    pub rows: usize,
    pub depth: usize,
    pub vectors: usize,
    /// Zero ignores what the output held.
    pub keep: f32,
}

/// The rows that [`SmallProduct`] takes at a time.
pub const TILE_ROWS: usize = 6;

impl<E: Stored> SmallProduct<'_, E> {
    /// `output` has a row every `stride` vectors.
    pub fn write<S: Simd>(&self, s: S, output: &mut [Lanes], stride: usize) {
        let mut row = 0;
        while row < self.rows {
            let output = &mut output[row * stride..];
            row += match self.rows - row {
                TILE_ROWS.. if const { S::ACCUMULATORS >= 4 } => {
                    self.band::<S, TILE_ROWS>(s, row, output, stride)
                }
                4.. if const { S::ACCUMULATORS >= 4 } => self.band::<S, 4>(s, row, output, stride),
                3 if const { S::ACCUMULATORS >= 4 } => self.band::<S, 3>(s, row, output, stride),
                2.. => self.band::<S, 2>(s, row, output, stride),
                _ => self.band::<S, 1>(s, row, output, stride),
            };
        }
    }

    /// Computes `T` rows, and returns `T`.
    #[inline(always)]
    fn band<S: Simd, const T: usize>(
        &self,
        s: S,
        row: usize,
        output: &mut [Lanes],
        stride: usize,
    ) -> usize {
        let mut vector = 0;
        while vector < self.vectors {
            if const { 4 * T <= S::ACCUMULATORS } && vector + 4 <= self.vectors {
                s.run(
                    #[inline(always)]
                    || self.tile::<S, 4, T>(s, row, vector, output, stride),
                );
                vector += 4;
            } else {
                s.run(
                    #[inline(always)]
                    || self.tile::<S, 1, T>(s, row, vector, output, stride),
                );
                vector += 1;
            }
        }
        T
    }

    #[inline(always)]
    fn tile<S: Simd, const R: usize, const T: usize>(
        &self,
        s: S,
        row: usize,
        vector: usize,
        output: &mut [Lanes],
        stride: usize,
    ) {
        let mut sums = [[s.splat(0.0); R]; T];
        if self.keep != 0.0 {
            for (t, sums) in sums.iter_mut().enumerate() {
                let held = &output[t * stride + vector..][..R];
                for r in 0..R {
                    sums[r] = s.mul(s.load(&held[r]), s.splat(self.keep));
                }
            }
        }
        let left = Strided { data: &self.left.data[row * self.left.row..], ..self.left };
        let right = std::array::from_fn(|r| {
            self.right.data.get((vector + r) * self.right.column..).unwrap_or_default()
        });
        accumulate(s, &mut sums, left, right, self.right.row, self.depth);
        for (t, sums) in sums.iter().enumerate() {
            let target = &mut output[t * stride + vector..][..R];
            for r in 0..R {
                target[r] = s.lanes(sums[r]);
            }
        }
    }
}
