//! Unpacks GGUF's quantized blocks.

use std::fmt;

use half::f16;

use super::minifloat::{DOUBLED_E2M1, half_e8m0};
use super::{BLOCK, Codes, Factors, Float, Levels, Scheme};

const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// A quantized GGUF tensor type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, non_camel_case_types, reason = "these are GGUF's own names")]
pub enum Block {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
}

use Block::*;

impl Block {
    /// Every type.
    pub const ALL: [Self; 13] =
        [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4];

    /// The weights in one block.
    pub fn columns(self) -> usize {
        let scheme = self.scheme();
        if scheme.factors == Factors::Nested { BLOCK } else { scheme.group }
    }

    /// The size of one block.
    pub fn bytes(self) -> usize {
        match self {
            MXFP4 => 17,
            Q4_0 | IQ4_NL => 18,
            Q4_1 => 20,
            Q5_0 => 22,
            Q5_1 => 24,
            Q8_0 => 34,
            Q2_K => 84,
            Q3_K => 110,
            IQ4_XS => 136,
            Q4_K => 144,
            Q5_K => 176,
            Q6_K => 210,
        }
    }

    pub(super) fn scheme(self) -> Scheme {
        use Factors::Nested;
        use Levels::{Linear, Table};
        let flat = Factors::Flat(Float::F16);
        let (bits, group, levels, factors, has_offsets) = match self {
            Q4_0 => (4, 32, Linear(8), flat, false),
            Q4_1 => (4, 32, Linear(0), flat, true),
            Q5_0 => (5, 32, Linear(16), flat, false),
            Q5_1 => (5, 32, Linear(0), flat, true),
            Q8_0 => (8, 32, Linear(128), flat, false),
            Q2_K => (2, 16, Linear(0), Nested, true),
            Q3_K => (3, 16, Linear(4), Nested, false),
            Q4_K => (4, 32, Linear(0), Nested, true),
            Q5_K => (5, 32, Linear(0), Nested, true),
            Q6_K => (6, 16, Linear(32), Nested, false),
            IQ4_NL => (4, 32, Table(&IQ4_LEVELS), flat, false),
            IQ4_XS => (4, 32, Table(&IQ4_LEVELS), Nested, false),
            MXFP4 => (4, 32, Table(&DOUBLED_E2M1), Factors::Flat(Float::Bf16), false),
        };
        Scheme { bits, group, levels, factors, has_offsets }
    }

    /// Where a block keeps its `f16` scale, which an `f16` offset follows if there is one.
    pub(super) fn scale_position(self) -> usize {
        match self {
            Q2_K => 80,
            Q3_K => 108,
            Q6_K => 208,
            _ => 0,
        }
    }

    pub(super) fn unpack(self, row: &[u8], out: &mut Codes) {
        self.unpack_factors(row, out);
        let Codes { codes, scales, offsets, .. } = out;
        let blocks = row.chunks_exact(self.bytes());
        let codes = blocks.clone().zip(codes.chunks_exact_mut(self.columns()));
        match self {
            Q4_0 | Q4_1 | IQ4_NL | MXFP4 => {
                codes.for_each(|(block, codes)| planar::<16, 4>(&block[block.len() - 16..], codes))
            }
            Q5_0 | Q5_1 => {
                codes.for_each(|(block, codes)| five_bit_codes(&block[block.len() - 20..], codes))
            }
            Q8_0 => codes.for_each(|(block, codes)| {
                codes.iter_mut().zip(&block[2..]).for_each(|(code, byte)| *code = byte ^ 0x80)
            }),
            Q2_K => codes.for_each(|(block, codes)| planar::<32, 2>(&block[16..80], codes)),
            Q3_K => codes.for_each(|(block, codes)| {
                planar::<32, 2>(&block[32..96], codes);
                add_high_bits::<1>(&block[..32], 2, codes);
            }),
            Q4_K => codes.for_each(|(block, codes)| planar::<32, 4>(&block[16..], codes)),
            Q5_K => codes.for_each(|(block, codes)| {
                planar::<32, 4>(&block[48..], codes);
                add_high_bits::<1>(&block[16..48], 4, codes);
            }),
            Q6_K => codes.for_each(|(block, codes)| {
                planar::<64, 4>(&block[..128], codes);
                add_high_bits::<2>(&block[128..192], 4, codes);
            }),
            IQ4_XS => codes.for_each(|(block, codes)| planar::<16, 4>(&block[8..], codes)),
        }
        match self {
            Q2_K => {
                fill_groups::<16>(blocks.clone(), scales, |block, group| (block[group] & 15) as i8)
            }
            Q3_K => fill_groups::<16>(blocks.clone(), scales, |block, group| {
                let low = block[96 + group % 8] >> (group / 8 * 4) & 15;
                let high = block[104 + group % 4] >> (group / 4 * 2) & 3;
                (low | high << 4) as i8 - 32
            }),
            Q4_K | Q5_K => fill_groups::<8>(blocks.clone(), scales, |block, group| {
                six_bit_factor(block, group, 0)
            }),
            Q6_K => {
                fill_groups::<16>(blocks.clone(), scales, |block, group| block[192 + group] as i8)
            }
            IQ4_XS => fill_groups::<8>(blocks.clone(), scales, |block, group| {
                let low = block[4 + group / 2] >> (group % 2 * 4) & 15;
                let high = block[2 + group / 4] >> (group % 4 * 2) & 3;
                (low | high << 4) as i8 - 32
            }),
            _ => {}
        }
        match self {
            Q2_K => fill_groups::<16>(blocks, offsets, |block, group| -((block[group] >> 4) as i8)),
            Q4_K | Q5_K => {
                fill_groups::<8>(blocks, offsets, |block, group| -six_bit_factor(block, group, 4))
            }
            _ => {}
        }
    }

    /// Reads the floating-point factors that each block has one of.
    fn unpack_factors(self, row: &[u8], out: &mut Codes) {
        let blocks = row.chunks_exact(self.bytes());
        if self == MXFP4 {
            return out
                .scales
                .iter_mut()
                .zip(blocks)
                .for_each(|(scale, block)| *scale = half_e8m0(block[0]));
        }
        let planes = match self.scheme().factors {
            Factors::Nested => [&mut out.block_scales, &mut out.block_offsets],
            Factors::Flat(_) => [&mut out.scales, &mut out.offsets],
        };
        for (plane, at) in
            planes.into_iter().zip([self.scale_position(), self.scale_position() + 2])
        {
            for (factor, block) in plane.iter_mut().zip(blocks.clone()) {
                *factor = f16::from_le_bytes([block[at], block[at + 1]]).to_f32_const();
            }
        }
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Visits codes stored in runs of `RUN` bytes: a run's lowest `BITS` bits come first, then its next.
#[inline(always)]
fn for_planes<const RUN: usize, const BITS: usize>(
    bytes: &[u8],
    codes: &mut [u8],
    visit: impl Fn(&mut u8, u8),
) {
    let runs = codes.as_chunks_mut::<RUN>().0.chunks_exact_mut(8 / BITS);
    for (planes, run) in runs.zip(bytes.as_chunks::<RUN>().0) {
        let run = *run;
        for (index, plane) in planes.iter_mut().enumerate() {
            for (code, byte) in plane.iter_mut().zip(run) {
                visit(code, byte >> (index * BITS) & ((1 << BITS) - 1));
            }
        }
    }
}

#[inline(always)]
fn planar<const RUN: usize, const BITS: usize>(bytes: &[u8], codes: &mut [u8]) {
    for_planes::<RUN, BITS>(bytes, codes, |code, bits| *code = bits);
}

#[inline(always)]
fn add_high_bits<const BITS: usize>(bytes: &[u8], shift: u8, codes: &mut [u8]) {
    for_planes::<32, BITS>(bytes, codes, |code, bits| *code |= bits << shift);
}

/// Four bytes of fifth bits, in column order, then sixteen bytes of nibbles.
#[inline(always)]
fn five_bit_codes(bytes: &[u8], codes: &mut [u8]) {
    planar::<16, 4>(&bytes[4..], codes);
    for (eight, &high) in codes.as_chunks_mut().0.iter_mut().zip(bytes) {
        let one_bit_each = (u64::from(high) * 0x0101_0101_0101_0101) & 0x8040_2010_0804_0201;
        let fifth_bits = (one_bit_each + 0x7f7f_7f7f_7f7f_7f7f) >> 3 & 0x1010_1010_1010_1010;
        *eight = (u64::from_le_bytes(*eight) | fifth_bits).to_le_bytes();
    }
}

#[inline(always)]
fn fill_groups<'a, const GROUPS: usize>(
    blocks: impl Iterator<Item = &'a [u8]>,
    plane: &mut [f32],
    factor: impl Fn(&[u8], usize) -> i8,
) {
    for (factors, block) in plane.as_chunks_mut::<GROUPS>().0.iter_mut().zip(blocks) {
        *factors = std::array::from_fn(|group| f32::from(factor(block, group)));
    }
}

/// A scale (`half` 0) or a minimum (`half` 4) of a `Q4_K` or `Q5_K` block.
#[inline(always)]
fn six_bit_factor(block: &[u8], group: usize, half: usize) -> i8 {
    let whole = block[4 + half + group % 4];
    (if group < 4 { whole & 63 } else { block[8 + group] >> half & 15 | whole >> 6 << 4 }) as i8
}
