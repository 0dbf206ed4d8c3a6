//! Unpacks MLX's formats, which keep codes and scales in separate planes.

use super::minifloat::{e4m3, half_e8m0};
use super::{Codes, Float, RowBytes};

const MXFP8_GROUP: usize = 32;

pub(super) fn unpack_affine(bits: u8, factors: Float, row: RowBytes<'_>, out: &mut Codes) {
    match bits {
        2 => split_crumbs(row.data, &mut out.codes),
        3 => split_bits::<3>(row.data, &mut out.codes),
        4 => split_nibbles(row.data, &mut out.codes),
        5 => split_bits::<5>(row.data, &mut out.codes),
        6 => split_bits::<6>(row.data, &mut out.codes),
        _ => out.codes.copy_from_slice(row.data),
    }
    factors.decode(row.scales, &mut out.scales);
    factors.decode(row.offsets, &mut out.offsets);
}

pub(super) fn unpack_fp4(half_scale: impl Fn(u8) -> f32, row: RowBytes<'_>, out: &mut Codes) {
    split_nibbles(row.data, &mut out.codes);
    for (scale, &byte) in out.scales.iter_mut().zip(row.scales) {
        *scale = half_scale(byte);
    }
}

pub(super) fn decode_mxfp8(row: RowBytes<'_>, values: &mut [f32]) {
    let groups = values.as_chunks_mut::<MXFP8_GROUP>().0.iter_mut().zip(row.data.as_chunks().0);
    for ((values, bytes), &scale) in groups.zip(row.scales) {
        *values = mxfp8_group(bytes, scale);
    }
}

pub(super) fn round_mxfp8(row: RowBytes<'_>, out: &mut Codes) {
    // Adding this leaves a small number, rounded and plus 128, in the low byte of the sum.
    const ROUNDER: f32 = (1 << 23) as f32 + 128.0;
    let groups = out.codes.as_chunks_mut::<MXFP8_GROUP>().0.iter_mut().zip(&mut out.scales);
    for ((codes, scale), (bytes, &power)) in
        groups.zip(row.data.as_chunks::<MXFP8_GROUP>().0.iter().zip(row.scales))
    {
        let largest = bytes.iter().fold(0, |largest, byte| largest.max(byte & 0x7f));
        // Rounding the step to bf16 moves the largest code by under a half, so it still fits.
        let step = Float::Bf16.round(e4m3(largest.max(1)) / 127.0);
        let inverse = step.recip();
        for (code, byte) in codes.iter_mut().zip(*bytes) {
            *code = (e4m3(byte) * inverse + ROUNDER).to_bits() as u8;
        }
        *scale = Float::Bf16.round(2.0 * step * half_e8m0(power));
    }
}

fn mxfp8_group(bytes: &[u8; MXFP8_GROUP], power: u8) -> [f32; MXFP8_GROUP] {
    let half_scale = half_e8m0(power);
    bytes.map(|byte| 2.0 * e4m3(byte) * half_scale)
}

fn split_nibbles(bytes: &[u8], codes: &mut [u8]) {
    for (pair, &byte) in codes.as_chunks_mut().0.iter_mut().zip(bytes) {
        let wide = u16::from(byte);
        *pair = ((wide | wide << 4) & 0x0f0f).to_le_bytes();
    }
}

fn split_crumbs(bytes: &[u8], codes: &mut [u8]) {
    for (four, &byte) in codes.as_chunks_mut().0.iter_mut().zip(bytes) {
        let wide = u32::from(byte);
        let pairs = wide | wide << 12;
        *four = ((pairs | pairs << 6) & 0x0303_0303).to_le_bytes();
    }
}

/// Spreads every `BITS` bytes over eight, by moving the upper half of each field three times.
fn split_bits<const BITS: usize>(bytes: &[u8], codes: &mut [u8]) {
    for (eight, packed) in codes.as_chunks_mut().0.iter_mut().zip(bytes.as_chunks::<BITS>().0) {
        let mut word = [0; 8];
        word[..BITS].copy_from_slice(packed);
        let mut word = u64::from_le_bytes(word);
        for (count, lanes) in [(4, 1), (2, 0x0000_0001_0000_0001), (1, 0x0001_0001_0001_0001_u64)] {
            let mask = ((1 << (count * BITS)) - 1) * lanes;
            word = word & mask | (word >> (count * BITS) & mask) << (count * 8);
        }
        *eight = word.to_le_bytes();
    }
}
