//! Picks the register tile for a tile's height.

use super::operand::{MAX_HEIGHT, Tile, greatest_height};
use crate::memory::{LINE, prefetch};
use crate::simd::{Lanes, Simd};

/// The most panels that one call multiplies.
pub const MAX_PANELS: usize = 4;

/// The results of one call, by panel and token.
#[derive(Default)]
#[repr(align(64))]
pub struct Sums(pub [[Lanes; MAX_HEIGHT]; MAX_PANELS]);

/// A product of panels of type `P` and a tile.
pub trait Kernel<P: Copy>: Sized {
    /// `R` panels times a tile of `T` tokens. It must be `#[inline(always)]`.
    fn tile<S: Simd, const R: usize, const T: usize>(
        &self,
        s: S,
        panels: [P; R],
        tile: Tile<'_>,
    ) -> [[S::Floats; R]; T];

    /// Multiplies two or four panels.
    fn multiply<S: Simd>(&self, s: S, panels: &[P], tile: Tile<'_>, sums: &mut Sums) {
        match tile.height {
            1 => self.with_height::<S, 1>(s, panels, tile, sums),
            2 => self.with_height::<S, 2>(s, panels, tile, sums),
            4 if const { greatest_height::<S>() >= 4 } => {
                self.with_height::<S, 4>(s, panels, tile, sums)
            }
            6 if const { greatest_height::<S>() >= 6 } => {
                self.with_height::<S, 6>(s, panels, tile, sums)
            }
            8 if const { greatest_height::<S>() >= 8 } => {
                self.with_height::<S, 8>(s, panels, tile, sums)
            }
            12 if const { greatest_height::<S>() >= 12 } => {
                self.with_height::<S, 12>(s, panels, tile, sums)
            }
            height => unreachable!("no tile is {height} tokens high"),
        }
    }

    fn with_height<S: Simd, const T: usize>(
        &self,
        s: S,
        panels: &[P],
        tile: Tile<'_>,
        sums: &mut Sums,
    ) {
        if const { 4 * T <= S::ACCUMULATORS } && panels.len() == 4 {
            self.with_shape::<S, 4, T>(s, panels, tile, sums);
        } else if const { 2 * T <= S::ACCUMULATORS } {
            self.with_shape::<S, 2, T>(s, panels, tile, sums);
        } else {
            self.with_shape::<S, 1, T>(s, panels, tile, sums);
        }
    }

    fn with_shape<S: Simd, const R: usize, const T: usize>(
        &self,
        s: S,
        panels: &[P],
        tile: Tile<'_>,
        sums: &mut Sums,
    ) {
        for (panels, sums) in panels.as_chunks::<R>().0.iter().zip(sums.0.as_chunks_mut::<R>().0) {
            s.run(
                #[inline(always)]
                || {
                    for (t, results) in self.tile::<S, R, T>(s, *panels, tile).iter().enumerate() {
                        for r in 0..R {
                            sums[r][t] = s.lanes(results[r]);
                        }
                    }
                },
            );
        }
    }
}

/// Asks for the bytes that a stream will reach a little after `unit`.
#[inline(always)]
pub fn prefetch_ahead(unit: &[u8]) {
    const AHEAD: usize = 1536;
    for line in 0..unit.len().div_ceil(LINE) {
        prefetch(unit.as_ptr().wrapping_add(AHEAD + line * LINE));
    }
}
