//! Float products of unquantized panels and a tile.

use std::marker::PhantomData;

use emelex_plan::Float;

use super::kernel::{Kernel, Sums, prefetch_ahead};
use super::layout::UNIT;
use super::operand::Tile;
use super::quantized::Opened;
use crate::simd::{Lanes, Simd, each};
use crate::tile::{Bf16Pairs, Halves, Stored, Strided, accumulate};

pub fn multiply<S: Simd>(
    s: S,
    float: Float,
    panels: &[Opened<'_>],
    tile: Tile<'_>,
    sums: &mut Sums,
) {
    match float {
        Float::Bf16 if s.has_bf16() => Paired.multiply(s, panels, tile, sums),
        Float::Bf16 => Widened::<Bf16Pairs>(PhantomData).multiply(s, panels, tile, sums),
        Float::F16 => Widened::<Halves>(PhantomData).multiply(s, panels, tile, sums),
        Float::F32 => Widened::<Lanes>(PhantomData).multiply(s, panels, tile, sums),
    }
}

/// Widens each weight to `f32` in a register.
struct Widened<E>(PhantomData<E>);

impl<'a, E: Stored> Kernel<Opened<'a>> for Widened<E> {
    #[inline(always)]
    fn tile<S: Simd, const R: usize, const T: usize>(
        &self,
        s: S,
        panels: [Opened<'a>; R],
        tile: Tile<'_>,
    ) -> [[S::Floats; R]; T] {
        let panels = each(panels, |panel| bytemuck::cast_slice::<u8, E>(panel.units));
        let items = UNIT / E::DEPTH;
        let mut sums = [[s.splat(0.0); R]; T];
        for (unit, inputs) in
            bytemuck::cast_slice::<u8, f32>(tile.values).chunks_exact(T * UNIT).enumerate()
        {
            let units = each(panels, |panel| &panel[unit * items..][..items]);
            for unit in units {
                prefetch_ahead(bytemuck::cast_slice(unit));
            }
            accumulate(s, &mut sums, Strided::rows(inputs, UNIT), units, 1, items);
        }
        sums
    }
}

/// Multiplies `bf16` by `bf16`, two columns at a time.
struct Paired;

impl<'a> Kernel<Opened<'a>> for Paired {
    #[inline(always)]
    fn tile<S: Simd, const R: usize, const T: usize>(
        &self,
        s: S,
        panels: [Opened<'a>; R],
        tile: Tile<'_>,
    ) -> [[S::Floats; R]; T] {
        const PAIRS: usize = UNIT / 2;
        assert!(s.has_bf16());
        let panels = each(panels, |panel| panel.units.as_chunks::<64>().0.as_chunks::<PAIRS>().0);
        let inputs = bytemuck::cast_slice::<u8, [i32; PAIRS]>(tile.values).as_chunks::<T>().0;
        let mut sums = [[s.splat(0.0); R]; T];
        for (unit, inputs) in inputs[..panels[0].len()].iter().enumerate() {
            let units = each(panels, |panel| &panel[unit]);
            for unit in units {
                prefetch_ahead(unit.as_flattened());
            }
            for pair in 0..PAIRS {
                for (sums, inputs) in sums.iter_mut().zip(inputs) {
                    for (sum, unit) in sums.iter_mut().zip(units) {
                        *sum =
                            s.dot_bf16(*sum, s.load_bytes(&unit[pair]), s.splat_int(inputs[pair]));
                    }
                }
            }
        }
        sums
    }
}
