//! Integer products of quantized panels and a tile of bytes.
#![expect(unsafe_code, reason = "bounds are checked once for the inner loop")]

use std::sync::atomic::{Ordering, compiler_fence};

use emelex_plan::Float;
use emelex_plan::format::{BLOCK, Factors, Levels, Scheme};

use super::kernel::{Kernel, Sums, prefetch_ahead};
use super::layout::{Layout, unit_bytes};
use super::operand::{Tile, is_narrow, span, zero_point};
use super::rounding::Span;
use crate::memory::Carver;
use crate::simd::{LANES, Lanes, MAGIC, Simd, each, unrolled};
use crate::tile::{Strided, accumulate};

/// A panel whose factors have been widened to one vector for each span.
#[derive(Clone, Copy, Default)]
pub struct Opened<'a> {
    pub units: &'a [u8],
    pub scales: &'a [Lanes],
    pub offsets: &'a [Lanes],
}

/// Calls a generic function for the way in which a scheme's codes are stored.
macro_rules! for_coding {
    ($scheme:expr, |$coding:ident| $call:expr) => {
        match ($scheme.bits, $scheme.levels) {
            (_, Levels::Table(_)) => for_coding!(@ $coding = Coded<4, true, false>, $call),
            (2, _) => for_coding!(@ $coding = Coded<2, false, true>, $call),
            (3, _) => for_coding!(@ $coding = Coded<3, false, true>, $call),
            (4, _) => for_coding!(@ $coding = Coded<4, false, true>, $call),
            (5, _) => for_coding!(@ $coding = Coded<5, false, false>, $call),
            (6, _) => for_coding!(@ $coding = Coded<6, false, false>, $call),
            _ => for_coding!(@ $coding = Coded<8, false, false>, $call),
        }
    };
    (@ $coding:ident = $type:ty, $call:expr) => {{
        type $coding = $type;
        $call
    }};
}

/// The kernel for codes of `BITS` bits, which may go through a table and may be under 16.
struct Coded<const BITS: usize, const TABLE: bool, const NARROW: bool> {
    table: [u8; 16],
    span: usize,
    zero: i32,
}

/// The working memory that [`open`] takes.
pub fn opened_bytes<S: Simd>(scheme: Scheme, layout: &Layout, widen: bool) -> usize {
    let codes = if widen { layout.units() * unit_bytes(8) } else { 0 };
    codes
        + layout.cols / span::<S>(scheme)
            * size_of::<Lanes>()
            * (1 + usize::from(scheme.has_offsets))
}

/// Readies a panel. With `widen` its codes become whole bytes, which pays over many tiles.
pub fn open<'a, S: Simd>(
    s: S,
    scheme: Scheme,
    layout: &Layout,
    panel: &'a [u8],
    widen: bool,
    memory: &mut Carver<'a>,
) -> Opened<'a> {
    let spans = layout.cols / span::<S>(scheme);
    let (scales, offsets) =
        (memory.take(spans), memory.take(if scheme.has_offsets { spans } else { 0 }));
    widen_factors(s, scheme, &panel[..layout.factor_bytes], scales);
    if scheme.has_offsets {
        widen_factors(s, scheme, &panel[layout.factor_bytes..][..layout.factor_bytes], offsets);
    }
    let mut units = &panel[layout.units_start..];
    if widen {
        let bytes = memory.take(layout.units() * unit_bytes(8));
        for_coding!(scheme, |Coding| Coding::new::<S>(scheme).widen(s, units, bytes));
        units = bytes;
    }
    Opened { units, scales, offsets }
}

/// Multiplies panels that [`open`] gave for the same `widen`.
pub fn multiply<S: Simd>(
    s: S,
    scheme: Scheme,
    widened: bool,
    panels: &[Opened<'_>],
    tile: Tile<'_>,
    sums: &mut Sums,
) {
    if widened && scheme.group == LANES && tile.height == 6 && const { S::WIDE_SHIFT == 0 } {
        return ShortSpans(Coded::new::<S>(scheme)).with_shape::<S, 2, 6>(s, panels, tile, sums);
    }
    // Where narrow chains are no different, one kernel serves both.
    if widened && is_narrow(scheme) && const { S::WIDE_SHIFT != 0 } {
        Coded::<8, false, true>::new::<S>(scheme).multiply(s, panels, tile, sums);
    } else if widened {
        Coded::<8, false, false>::new::<S>(scheme).multiply(s, panels, tile, sums);
    } else {
        for_coding!(scheme, |Coding| Coding::new::<S>(scheme).multiply(s, panels, tile, sums));
    }
}

fn widen_factors<S: Simd>(s: S, scheme: Scheme, stored: &[u8], target: &mut [Lanes]) {
    let spans_a_group = (scheme.group / span::<S>(scheme)).ilog2();
    let groups_a_block = (BLOCK / scheme.group).ilog2();
    let blocks = target.len() >> spans_a_group >> groups_a_block;
    s.run(
        #[inline(always)]
        move || {
            macro_rules! fill {
                (|$group:ident| $factors:expr) => {
                    for (span, target) in target.iter_mut().enumerate() {
                        let $group = span >> spans_a_group;
                        *target = s.lanes($factors);
                    }
                };
            }
            match scheme.factors {
                Factors::Flat(Float::F32) => fill!(|group| s.load(vector(stored, group))),
                Factors::Flat(Float::F16) => fill!(|group| s.load_f16(vector(stored, group))),
                Factors::Flat(Float::Bf16) => {
                    fill!(|group| s.as_floats(s.shift_left(s.load_u16(vector(stored, group)), 16)))
                }
                Factors::Nested => fill!(|group| {
                    let outer = s.load_f16(vector(stored, group >> groups_a_block));
                    s.mul(outer, s.load_i8(vector(stored, 2 * blocks + group)))
                }),
            }
        },
    );
}

/// One of the vectors in `bytes`. The bytes after it are asked for, as they stream from memory.
#[inline(always)]
fn vector<T: bytemuck::Pod>(bytes: &[u8], index: usize) -> &[T; LANES] {
    let size = size_of::<[T; LANES]>();
    let bytes = &bytes[index * size..][..size];
    prefetch_ahead(bytes);
    bytemuck::from_bytes(bytes)
}

impl<const BITS: usize, const TABLE: bool, const NARROW: bool> Coded<BITS, TABLE, NARROW> {
    fn new<S: Simd>(scheme: Scheme) -> Self {
        let table = match scheme.levels {
            Levels::Table(levels) => levels.map(|level| level as u8 ^ 0x80),
            Levels::Linear(_) => [0; 16],
        };
        Self { table, span: span::<S>(scheme), zero: zero_point(scheme) }
    }

    /// One of a unit's four quads, a code in each byte.
    #[inline(always)]
    fn quad<S: Simd>(&self, s: S, unit: &[u8], quad: usize) -> S::Ints {
        if BITS == 8 {
            return s.load_bytes(&unit.as_chunks().0[quad]);
        }
        let mut codes = s.splat_int(0);
        unrolled!(for plane in [4, 2, 1] {
            if BITS & plane != 0 {
                // Wider planes come first, and hold the lower bits.
                let filled = BITS & !(2 * plane - 1);
                let stored = match plane {
                    1 => s.load_nibbles(&unit[unit_bytes(filled)..].as_chunks().0[0]),
                    _ => s.load_bytes(&unit[unit_bytes(filled)..].as_chunks().0[quad * plane / 8]),
                };
                let moved = match (quad * plane % 8) as i32 - filled as i32 {
                    excess @ 0.. => s.shift_right(stored, excess as u32),
                    lack => s.shift_left(stored, -lack as u32),
                };
                let mask = s.splat_int(0x0101_0101 * (((1 << plane) - 1) << filled));
                codes = s.add_int(codes, s.and(moved, mask));
            }
        });
        if TABLE { s.lookup(&self.table, codes) } else { codes }
    }

    #[inline(always)]
    fn add_outliers<S: Simd, const R: usize, const T: usize>(
        &self,
        s: S,
        panels: [Opened<'_>; R],
        tile: Tile<'_>,
        sums: &mut [[S::Floats; R]; T],
    ) {
        for outlier in tile.outliers {
            let column = outlier.column as usize;
            let (unit, index) = (column / LANES * unit_bytes(BITS), column >> self.span.ilog2());
            let mut weights = [s.splat(0.0); R];
            for r in 0..R {
                let quad =
                    self.quad(s, &panels[r].units[unit..][..unit_bytes(BITS)], column % LANES / 4);
                let codes = s.and(s.shift_right(quad, column as u32 % 4 * 8), s.splat_int(0xff));
                let raised = s.as_floats(s.add_int(codes, s.splat_int(MAGIC - self.zero)));
                let levels = s.sub(raised, s.as_floats(s.splat_int(MAGIC)));
                let offset = s.load(panels[r].offsets.get(index).unwrap_or(&[0.0; LANES]));
                weights[r] = s.mul_add(levels, s.load(&panels[r].scales[index]), offset);
            }
            for (sums, value) in sums.iter_mut().zip(&outlier.values) {
                for r in 0..R {
                    sums[r] = s.mul_add(weights[r], s.splat(*value), sums[r]);
                }
            }
        }
    }

    fn widen<S: Simd>(&self, s: S, units: &[u8], target: &mut [u8]) {
        s.run(
            #[inline(always)]
            || {
                let targets = target.as_chunks_mut::<64>().0.as_chunks_mut::<4>().0;
                for (unit, target) in units.chunks_exact(unit_bytes(BITS)).zip(targets) {
                    prefetch_ahead(unit);
                    unrolled!(for quad in [0, 1, 2, 3] {
                        target[quad] = bytemuck::cast(self.quad(s, unit, quad));
                    });
                }
            },
        );
    }
}

impl<'a, const BITS: usize, const TABLE: bool, const NARROW: bool> Kernel<Opened<'a>>
    for Coded<BITS, TABLE, NARROW>
{
    #[inline(always)]
    fn tile<S: Simd, const R: usize, const T: usize>(
        &self,
        s: S,
        panels: [Opened<'a>; R],
        tile: Tile<'_>,
    ) -> [[S::Floats; R]; T] {
        let spans = tile.spans.as_chunks::<T>().0;
        let units_a_span = (self.span / LANES).max(1);
        let inputs = &bytemuck::cast_slice::<u8, [i32; 4]>(tile.values).as_chunks::<T>().0
            [..spans.len() * units_a_span];
        let units = each(panels, |panel| &panel.units[..inputs.len() * unit_bytes(BITS)]);
        let scales = each(panels, |panel| &panel.scales[..spans.len()]);

        let mut sums = offset_sums(s, panels, tile);
        let mut unit = 0;
        for (index, spans) in spans.iter().enumerate() {
            let mut dots = [[s.splat_int(0); R]; T];
            for t in 0..T {
                dots[t] = [s.dot_start::<NARROW>(spans[t].start); R];
            }

            if const { in_pairs::<S>(T) } {
                change_pairs(
                    &mut dots,
                    #[inline(always)]
                    |_, _, pair| s.weave(pair),
                );
            }
            let end = unit + units_a_span;
            loop {
                let bytes = unit * unit_bytes(BITS)..(unit + 1) * unit_bytes(BITS);
                // SAFETY: there are `units_a_span` units for each span, as the slicing above checked.
                let (inputs, units) = unsafe {
                    (
                        inputs.get_unchecked(unit),
                        each(units, |units| units.get_unchecked(bytes.clone())),
                    )
                };
                // Over many tiles the weights are in the cache, and it is the inputs that stream.
                if T == 6 && BITS == 8 {
                    prefetch_ahead(bytemuck::cast_slice(inputs));
                } else {
                    for units in units {
                        prefetch_ahead(units);
                    }
                }
                if const { in_pairs::<S>(T) } {
                    unrolled!(for quad in [0, 2] {
                        change_pairs(
                            &mut dots,
                            #[inline(always)]
                            |t, r, pair| {
                                let codes = [
                                    self.quad(s, units[r], quad),
                                    self.quad(s, units[r], quad + 1),
                                ];
                                s.dot_pair(
                                    pair,
                                    codes,
                                    each([t, t + 1], |t| [inputs[t][quad], inputs[t][quad + 1]]),
                                )
                            },
                        );
                    });
                } else {
                    unrolled!(for quad in [0, 1, 2, 3] {
                        let mut codes = [s.splat_int(0); R];
                        for r in 0..R {
                            codes[r] = self.quad(s, units[r], quad);
                        }
                        for t in 0..T {
                            let input = s.splat_int(inputs[t][quad]);
                            for r in 0..R {
                                dots[t][r] = s.dot::<NARROW>(dots[t][r], codes[r], input);
                            }
                        }
                    });
                }
                unit += 1;
                if unit == end {
                    break;
                }
            }
            if const { in_pairs::<S>(T) } {
                change_pairs(
                    &mut dots,
                    #[inline(always)]
                    |_, _, pair| s.unweave(pair),
                );
            }
            for t in 0..T {
                let Span { start, scale, unmagic, .. } = spans[t];
                for r in 0..R {
                    let scaled =
                        s.scale_dot(s.dot_finish::<NARROW>(dots[t][r], start), scale, unmagic);
                    sums[t][r] = s.mul_add(scaled, s.load(&scales[r][index]), sums[t][r]);
                }
            }
        }

        self.add_outliers(s, panels, tile, &mut sums);
        sums
    }
}

const fn in_pairs<S: Simd>(tokens: usize) -> bool {
    S::PAIRS_TOKENS && tokens.is_multiple_of(2)
}

/// Replaces the sums of each two tokens for each panel. `change` gets the first token and the panel.
#[inline(always)]
fn change_pairs<V: Copy, const R: usize, const T: usize>(
    dots: &mut [[V; R]; T],
    change: impl Fn(usize, usize, [V; 2]) -> [V; 2],
) {
    for (pair, [first, second]) in dots.as_chunks_mut().0.iter_mut().enumerate() {
        for r in 0..R {
            [first[r], second[r]] = change(2 * pair, r, [first[r], second[r]]);
        }
    }
}

/// What the weights' offsets add to the product.
#[inline(always)]
fn offset_sums<S: Simd, const R: usize, const T: usize>(
    s: S,
    panels: [Opened<'_>; R],
    tile: Tile<'_>,
) -> [[S::Floats; R]; T] {
    let mut sums = [[s.splat(0.0); R]; T];
    let totals = Strided {
        data: &bytemuck::cast_slice::<Span, f32>(tile.spans)[3..],
        row: 4,
        column: 4 * T,
    };
    accumulate(
        s,
        &mut sums,
        totals,
        each(panels, |panel| panel.offsets),
        1,
        panels[0].offsets.len(),
    );

    sums
}

/// The kernel for widened codes with a scale for every unit. It rescales a token at a time, so that
/// the float sums can stay in registers.
struct ShortSpans(Coded<8, false, false>);

impl<'a> Kernel<Opened<'a>> for ShortSpans {
    #[inline(always)]
    fn tile<S: Simd, const R: usize, const T: usize>(
        &self,
        s: S,
        panels: [Opened<'a>; R],
        tile: Tile<'_>,
    ) -> [[S::Floats; R]; T] {
        let spans = tile.spans.as_chunks::<T>().0;
        let inputs =
            &bytemuck::cast_slice::<u8, [i32; 4]>(tile.values).as_chunks::<T>().0[..spans.len()];
        let units = each(panels, |panel| {
            &panel.units.as_chunks::<64>().0.as_chunks::<4>().0[..spans.len()]
        });
        let scales = each(panels, |panel| &panel.scales[..spans.len()]);
        let mut sums = offset_sums(s, panels, tile);
        for (index, (spans, inputs)) in spans.iter().zip(inputs).enumerate() {
            let (units, scales) =
                (each(units, |units| &units[index]), each(scales, |scales| &scales[index]));
            prefetch_ahead(bytemuck::cast_slice(inputs));
            prefetch_ahead(bytemuck::cast_slice(spans));
            let mut dots = [[s.splat_int(0); R]; T];
            for t in 0..T {
                dots[t] = [s.dot_start::<false>(spans[t].start); R];
            }
            unrolled!(for quad in [0, 1, 2, 3] {
                for t in 0..T {
                    for r in 0..R {
                        dots[t][r] = s.dot::<false>(
                            dots[t][r],
                            s.load_bytes(&units[r][quad]),
                            s.splat_int(inputs[t][quad]),
                        );
                    }
                }
                // Left alone, the compiler finishes one chain before it starts the next.
                compiler_fence(Ordering::SeqCst);
            });
            for t in 0..T {
                for r in 0..R {
                    let scaled = s.scale_dot(dots[t][r], spans[t].scale, spans[t].unmagic);
                    sums[t][r] = s.mul_add(scaled, s.load(scales[r]), sums[t][r]);
                }
            }
        }
        self.0.add_outliers(s, panels, tile, &mut sums);
        sums
    }
}
