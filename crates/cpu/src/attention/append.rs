//! Stores new keys and values.

use std::ops::Range;

use emelex_plan::lowering::PAGE;
use half::f16;

use super::pages::{Geometry, PageTable};
use crate::pool::Pool;
use crate::simd::{LANES, Simd};
use crate::tile::Halves;

/// Stores each sequence's positions. Their rows follow each other in `keys` and `values`.
pub fn append<'a, S: Simd>(
    s: S,
    pool: &mut Pool,
    geometry: Geometry,
    sequences: impl Iterator<Item = (&'a mut PageTable, Range<usize>)>,
    [keys, values]: [&[f32]; 2],
) {
    let Geometry { heads, head_dim } = geometry;
    let mut tasks = Vec::new();
    let mut row = 0;
    for (table, positions) in sequences {
        for (number, page) in table.reserved(positions.clone()) {
            let places = positions.start.saturating_sub(number * PAGE)
                ..PAGE.min(positions.end - number * PAGE);
            let parts = page.get_mut().chunks_mut(geometry.head_vectors()).enumerate();
            tasks.extend(
                parts.map(|(head, part)| (part, places.clone(), (row * heads + head) * head_dim)),
            );
            row += places.len();
        }
    }
    // Keys are stored a number at a time, which costs many times what other passes do.
    pool.for_each(tasks, 16 * keys.len(), |(part, places, start), _| {
        let (stored_keys, stored_values) = part.split_at_mut(geometry.key_vectors());
        s.run(
            #[inline(always)]
            || {
                for (token, place) in places.enumerate() {
                    let columns =
                        start + token * heads * head_dim..start + (token * heads + 1) * head_dim;
                    let key_columns =
                        stored_keys[place / LANES * head_dim..][..head_dim].chunks_mut(LANES);
                    for (run, targets) in keys[columns.clone()].chunks(LANES).zip(key_columns) {
                        for (target, half) in targets.iter_mut().zip(narrow(s, run)) {
                            target[place % LANES] = half;
                        }
                    }
                    for (run, target) in values[columns]
                        .chunks(LANES)
                        .zip(&mut stored_values[place * geometry.row_vectors()..])
                    {
                        *target = narrow(s, run);
                    }
                }
            },
        );
    });
}

/// Rounds to 16 bits, saturating instead of overflowing.
#[inline(always)]
fn narrow<S: Simd>(s: S, run: &[f32]) -> Halves {
    let largest = f16::MAX.to_f32_const();
    s.to_f16(s.min(s.splat(largest), s.max(s.splat(-largest), s.load_some(run))))
}
