//! Rewrites sixteen stored rows as a panel.

use emelex_plan::format::{Codes, Factors, Scheme};
use emelex_plan::{Float, Rows};

use super::layout::{Encoding, Layout, UNIT, unit_bytes};
use crate::simd::{LANES, unrolled};

/// Fills `panels`, which are zeroed and start at the panel numbered `first`.
pub fn pack(rows: &Rows, layout: &Layout, first: usize, panels: &mut [u8]) {
    let panels = panels.chunks_exact_mut(layout.panel_bytes).zip(first..);
    let rows_of = |panel: usize| panel * LANES..layout.rows.min((panel + 1) * LANES);
    match layout.encoding {
        Encoding::Dense(float) => {
            for (panel, index) in panels {
                let stored: Vec<&[u8]> = rows_of(index).map(|row| rows.bytes(row).data).collect();
                match float {
                    Float::F16 => interleave::<2>(&stored, panel),
                    Float::F32 | Float::Bf16 => interleave::<4>(&stored, panel),
                }
            }
        }
        Encoding::Quantized(scheme) => {
            // Lanes past the last row keep an earlier row's weights, and their results are dropped.
            let mut lanes: [Codes; LANES] =
                std::array::from_fn(|_| Codes::new(scheme, layout.cols));
            for (panel, index) in panels {
                rows_of(index).zip(&mut lanes).for_each(|(row, codes)| rows.unpack(row, codes));
                pack_quantized(scheme, layout, &lanes, panel);
            }
        }
    }
}

/// Puts each row's items of `N` bytes into its lane.
fn interleave<const N: usize>(rows: &[&[u8]], panel: &mut [u8]) {
    /// Vectors filled in one go, few enough to stay in the nearest cache.
    const RUN: usize = 64;
    let vectors = panel.as_chunks_mut::<N>().0.as_chunks_mut::<LANES>().0;
    for (run, vectors) in vectors.chunks_mut(RUN).enumerate() {
        for (lane, row) in rows.iter().enumerate().take(LANES) {
            let (items, tail) = row.get(run * RUN * N..).unwrap_or_default().as_chunks::<N>();
            vectors.iter_mut().zip(items).for_each(|(vector, item)| vector[lane] = *item);
            if let Some(vector) = vectors.get_mut(items.len()) {
                vector[lane][..tail.len()].copy_from_slice(tail);
            }
        }
    }
}

fn pack_quantized(scheme: Scheme, layout: &Layout, lanes: &[Codes; LANES], panel: &mut [u8]) {
    let (factors, units) = panel.split_at_mut(layout.units_start);
    let (scales, offsets) = factors.split_at_mut(layout.factor_bytes);
    pack_factors(scheme, lanes.each_ref().map(|row| [&row.scales[..], &row.block_scales]), scales);
    if scheme.has_offsets {
        let offsets = &mut offsets[..layout.factor_bytes];
        pack_factors(
            scheme,
            lanes.each_ref().map(|row| [&row.offsets[..], &row.block_offsets]),
            offsets,
        );
    }
    let pack_units = match scheme.bits {
        2 => pack_units::<2>,
        3 => pack_units::<3>,
        4 => pack_units::<4>,
        5 => pack_units::<5>,
        6 => pack_units::<6>,
        _ => pack_units::<8>,
    };
    pack_units(lanes, units);
}

/// Each lane has its groups' factors, then its blocks'. The blocks' come first in the panel.
fn pack_factors(scheme: Scheme, lanes: [[&[f32]; 2]; LANES], target: &mut [u8]) {
    let [groups, blocks] = [0, 1].map(|level| {
        let mut transposed = vec![[0.0; LANES]; lanes[0][level].len()];
        for (lane, factors) in lanes.iter().enumerate() {
            transposed
                .iter_mut()
                .zip(factors[level])
                .for_each(|(vector, &factor)| vector[lane] = factor);
        }
        transposed.into_flattened()
    });
    match scheme.factors {
        Factors::Flat(float) => float.encode(&groups, target),
        Factors::Nested => {
            let (outer, inner) = target.split_at_mut(2 * blocks.len());
            Float::F16.encode(&blocks, outer);
            inner.iter_mut().zip(groups).for_each(|(byte, factor)| *byte = factor as i8 as u8);
        }
    }
}

/// The planes hold the low bits first. See `quad` for the way back.
fn pack_units<const BITS: usize>(lanes: &[Codes; LANES], units: &mut [u8]) {
    const ONES: u32 = 0x0101_0101;
    let rows = lanes.each_ref().map(|row| row.codes.as_chunks::<UNIT>().0);
    for (index, unit) in units.chunks_exact_mut(unit_bytes(BITS)).take(rows[0].len()).enumerate() {
        let words: &mut [u32] = bytemuck::cast_slice_mut(unit);
        for (lane, row) in rows.iter().enumerate() {
            let mut quads: [u32; 4] = bytemuck::cast(row[index]);
            let mut at = 0;
            unrolled!(for plane in [8, 4, 2, 1] {
                if BITS & plane != 0 {
                    let parts = quads.map(|quad| quad & (ONES * ((1 << plane) - 1)));
                    let per_word = (8 / plane).min(4);
                    for (vector, parts) in parts.chunks_exact(per_word).enumerate() {
                        let word = parts
                            .iter()
                            .enumerate()
                            .fold(0, |word, (place, part)| word | part << (place * plane));
                        if plane == 1 {
                            words[at + lane % 8] |= word << (lane / 8 * 4);
                        } else {
                            words[at + vector * LANES + lane] = word;
                        }
                    }
                    quads = quads.map(|quad| quad >> plane);
                    at += unit_bytes(plane) / 4;
                }
            });
            let _ = (at, quads);
        }
    }
}
