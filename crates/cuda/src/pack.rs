//! How weights lie in device memory.
//!
//! A matrix is *tiles* of 16 rows, and a tile is *blocks* of 64 columns. Lane `4g + t` of a warp owns
//! columns `2t` and `2t + 1` of every eight, in rows `g` and `g + 8` of a block, as 16 *pairs* in the
//! order that tensor cores take them. A word holds pairs' first codes in its low half and their
//! second in its high half, in planes of 8, 4, 2 and 1 bits. After the codes come each group's
//! scales and offsets in `bf16`, restated for codes that count from the middle of their range.

use emelex_plan::format::{BLOCK, Codes, Levels, Scheme};
use emelex_plan::{Float, Format, Matrix, Rows};
use half::bf16;

use crate::kernel::{Kernel, Source};

pub const TILE_ROWS: usize = 16;
pub const BLOCK_COLUMNS: usize = 64;

/// What the kernels need to know of a format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    pub bits: usize,
    pub group: usize,
    offsets: bool,
    is_f16: bool,
    table: Option<&'static [i8; 16]>,
}

impl Encoding {
    pub fn of(format: Format) -> Self {
        let is_f16 = format == Format::Dense(Float::F16);
        let Some(scheme) = format.scheme() else {
            return Self {
                bits: 8 * format.row_bytes(1)[0],
                group: BLOCK_COLUMNS,
                offsets: false,
                is_f16,
                table: None,
            };
        };
        Self {
            bits: scheme.bits.into(),
            group: scheme.group.min(BLOCK_COLUMNS),
            offsets: scheme.has_offsets || middle_level(scheme) != 0.0,
            is_f16,
            table: if let Levels::Table(table) = scheme.levels { Some(table) } else { None },
        }
    }

    pub fn kernel(&self, source: Source) -> Kernel {
        let kernel = source
            .with("BITS", self.bits)
            .with("GROUP", self.group)
            .with("OFFSETS", self.offsets)
            .with("IS_F16", self.is_f16);
        let Some(table) = self.table else { return kernel };
        let words: [u32; 4] = bytemuck::cast(table.map(|level| level as u8 ^ 0x80));
        kernel.with("TABLE", words.map(|word| format!("{word:#x}u")).join(", "))
    }

    pub fn block_bytes(&self) -> usize {
        let factors = if self.bits > 8 {
            0
        } else {
            BLOCK_COLUMNS / self.group * TILE_ROWS * 2 * (1 + usize::from(self.offsets))
        };
        self.bits * TILE_ROWS * BLOCK_COLUMNS / 8 + factors
    }
}

pub fn tile_bytes(matrix: &Matrix) -> usize {
    matrix.cols().div_ceil(BLOCK_COLUMNS) * Encoding::of(matrix.format()).block_bytes()
}

pub fn packed_bytes(matrix: &Matrix) -> usize {
    matrix.rows().div_ceil(TILE_ROWS) * tile_bytes(matrix)
}

/// The level of the code that the kernels count from.
fn middle_level(scheme: Scheme) -> f32 {
    match scheme.levels {
        Levels::Linear(_) => scheme.levels.level(1 << (scheme.bits - 1)) as f32,
        Levels::Table(_) => 0.0,
    }
}

/// Fills `target`, which is zeroed, with tiles from the one numbered `first`.
pub fn pack(rows: &Rows, first: usize, target: &mut [u32]) {
    let matrix = rows.matrix();
    let encoding = Encoding::of(matrix.format());
    let mut quantized =
        matrix.format().scheme().map(|scheme| (scheme, Codes::new(scheme, matrix.cols())));
    for (tile, target) in (first..).zip(target.chunks_exact_mut(tile_bytes(matrix) / 4)) {
        for (place, row) in (tile * TILE_ROWS..matrix.rows()).take(TILE_ROWS).enumerate() {
            let blocks = target.chunks_exact_mut(encoding.block_bytes() / 4);
            match &mut quantized {
                None => pack_floats(encoding.bits, rows.bytes(row).data, place, blocks),
                Some((scheme, codes)) => {
                    rows.unpack(row, codes);
                    for (index, block) in blocks.enumerate() {
                        pack_block(encoding, *scheme, codes, index * BLOCK_COLUMNS, place, block);
                    }
                }
            }
        }
    }
}

/// Where a lane's word is in a block, so that a warp loads up to four words a lane in one go.
fn word_index(bits: usize, lane: usize, word: usize) -> usize {
    let run = if word < bits & !3 {
        4
    } else if word < bits & !1 {
        2
    } else {
        1
    };
    (word & !(run - 1)) * 32 + lane * run + (word & (run - 1))
}

/// The lane and the pair that hold the `index`-th two columns of a block's row `place`.
fn locate(place: usize, index: usize) -> (usize, usize) {
    (place % 8 * 4 + index % 4, index / 4 * 2 + place / 8)
}

fn pack_floats<'a>(
    bits: usize,
    row: &[u8],
    place: usize,
    blocks: impl Iterator<Item = &'a mut [u32]>,
) {
    let words_a_pair = bits / 16;
    for (columns, block) in row.chunks(BLOCK_COLUMNS * bits / 8).zip(blocks) {
        let mut words = [0_u32; BLOCK_COLUMNS];
        bytemuck::cast_slice_mut(&mut words)[..columns.len()].copy_from_slice(columns);
        for (index, words) in words.chunks(words_a_pair).take(BLOCK_COLUMNS / 2).enumerate() {
            let (lane, pair) = locate(place, index);
            block[word_index(bits, lane, pair * words_a_pair)..][..words_a_pair]
                .copy_from_slice(words);
        }
    }
}

fn pack_block(
    encoding: Encoding,
    scheme: Scheme,
    codes: &Codes,
    first: usize,
    place: usize,
    block: &mut [u32],
) {
    let columns = &codes.codes[first..codes.codes.len().min(first + BLOCK_COLUMNS)];
    let pack_codes = match encoding.bits {
        2 => pack_codes::<2>,
        3 => pack_codes::<3>,
        4 => pack_codes::<4>,
        5 => pack_codes::<5>,
        6 => pack_codes::<6>,
        _ => pack_codes::<8>,
    };
    pack_codes(columns, place, block);
    let factors: &mut [bf16] = bytemuck::cast_slice_mut(&mut block[encoding.bits * 32..]);
    for (set, column) in (first..first + columns.len()).step_by(encoding.group).enumerate() {
        let factor = |inner: &[f32], outer: &[f32]| {
            inner.get(column / scheme.group).unwrap_or(&0.0)
                * outer.get(column / BLOCK).unwrap_or(&1.0)
        };
        let scale = factor(&codes.scales, &codes.block_scales);
        let at = (set * 8 + place % 8) * if encoding.offsets { 4 } else { 2 } + place / 8;
        factors[at] = bf16::from_f32(scale);
        if encoding.offsets {
            factors[at + 2] = bf16::from_f32(
                factor(&codes.offsets, &codes.block_offsets) + scale * middle_level(scheme),
            );
        }
    }
}

fn pack_codes<const BITS: usize>(columns: &[u8], place: usize, block: &mut [u32]) {
    let mut codes = [0; BLOCK_COLUMNS];
    codes[..columns.len()].copy_from_slice(columns);
    for first in 0..4 {
        let (lane, half) = locate(place, first);
        let mut words = [0_u32; BITS];
        for (index, eight) in codes.as_chunks::<8>().0.iter().enumerate() {
            let two = &eight[2 * first..];
            let both = u32::from(two[0]) | u32::from(two[1]) << 16;
            let mut add_plane = |plane: usize| {
                if BITS & plane != 0 {
                    let (filled, bit) = (BITS & !(2 * plane - 1), 2 * index * plane);
                    words[filled + bit / 16] |= (both >> filled & (0x1_0001 * ((1 << plane) - 1)))
                        << (bit % 16 + half * plane);
                }
            };
            add_plane(8);
            add_plane(4);
            add_plane(2);
            add_plane(1);
        }
        for (index, word) in words.into_iter().enumerate() {
            block[word_index(BITS, lane, index)] |= word;
        }
    }
}
