//! Seeded weights, made directly in their stored form.

use std::io;
use std::sync::Arc;

use fastrand::Rng;
use half::f16;

use super::minifloat::e4m3;
use super::{Block, Format, RowBytes};
use crate::{Matrix, Planes, Result, Source};

/// A matrix of seeded weights with a mean near zero and a deviation near `std`.
///
/// The weights are made each time that the matrix, or a view of it, is opened.
pub fn random_matrix(
    rows: usize,
    cols: usize,
    format: Format,
    seed: u64,
    std: f32,
) -> Result<Matrix> {
    Matrix::new(rows, cols, format, Arc::new(Random { rows, cols, format, seed, std }))
}

struct Random {
    rows: usize,
    cols: usize,
    format: Format,
    seed: u64,
    std: f32,
}

impl Source for Random {
    fn open(&self) -> io::Result<Planes> {
        let scale = self.std / unit_deviation(self.format);
        Ok(generate(self.format, self.rows * self.cols, scale, &mut Rng::with_seed(self.seed)))
    }
}

/// The deviation that [`generate`] gives for a scale of one.
fn unit_deviation(format: Format) -> f32 {
    let mut values = [0.0; 4096];
    let planes = generate(format, values.len(), 1.0, &mut Rng::with_seed(0));
    format.decode(
        RowBytes { data: &planes.data, scales: &planes.scales, offsets: &planes.offsets },
        &mut values,
    );
    (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt()
}

/// Random codes under scales that vary around `scale`.
fn generate(format: Format, count: usize, scale: f32, rng: &mut Rng) -> Planes {
    let [mut data, mut scales, mut offsets] = format.row_bytes(count).map(|len| vec![0; len]);
    rng.fill(&mut data);
    rng.fill(&mut scales);
    let middle = format.scheme().map_or(0.0, |scheme| ((1 << scheme.bits) - 1) as f32 / 2.0);
    // Signed scales cancel the slight lean of levels such as -8 to 7.
    let varied = |byte: u8| {
        scale * (0.5 + f32::from(byte >> 1) / 128.0) * if byte & 1 == 0 { 1.0 } else { -1.0 }
    };
    let exponent =
        |byte: u8| (scale.log2().round() + 126.0 + f32::from(byte % 3)).clamp(1.0, 254.0) as u8;
    match format {
        Format::Dense(float) => {
            let mut values = [0.0; 256];
            for bytes in data.chunks_mut(values.len() * float.size()) {
                let values = &mut values[..bytes.len() / float.size()];
                for (value, noise) in values.iter_mut().zip(bytes.chunks_exact(float.size())) {
                    *value = scale * f32::from(i16::from_le_bytes([noise[0], noise[1]])) / 32749.0;
                }
                float.encode(values, bytes);
            }
        }
        Format::Affine { scales: float, .. } => {
            let size = float.size();
            let choices = table(|byte| {
                let mut pair = [0; 8];
                float.encode(&[varied(byte), -middle * varied(byte)], &mut pair[..2 * size]);
                pair
            });
            for (scale, offset) in scales.chunks_exact_mut(size).zip(offsets.chunks_exact_mut(size))
            {
                let pair = &choices[usize::from(scale[0])];
                for (byte, chosen) in scale.iter_mut().chain(offset).zip(pair) {
                    *byte = *chosen;
                }
            }
        }
        Format::Mxfp4 => substitute(scales.iter_mut(), exponent),
        Format::Mxfp8 => {
            data.iter_mut().for_each(|byte| *byte &= 0xbf);
            substitute(scales.iter_mut(), exponent);
        }
        Format::Nvfp4 => substitute(scales.iter_mut(), |byte| {
            (1..126).find(|&code| e4m3(code) >= varied(byte).abs()).unwrap_or(126)
        }),
        Format::Gguf(Block::MXFP4) => {
            substitute(data.iter_mut().step_by(Block::MXFP4.bytes()), exponent)
        }
        Format::Gguf(kind) => {
            // The K types subtract their offsets.
            let lean = if kind.columns() > kind.scheme().group { middle } else { -middle };
            let choices = table(|byte| {
                [1.0, lean].map(|factor| f16::from_f32(factor * varied(byte)).to_le_bytes())
            });
            let (at, has_offsets) = (kind.scale_position(), kind.scheme().has_offsets);
            for block in data.chunks_exact_mut(kind.bytes()) {
                let [scale, offset] = choices[usize::from(block[at])];
                block[at..at + 2].copy_from_slice(&scale);
                if has_offsets {
                    block[at + 2..at + 4].copy_from_slice(&offset);
                    copy_scales_to_minimums(kind, block);
                }
            }
        }
    }
    Planes { data: data.into(), scales: scales.into(), offsets: offsets.into() }
}

/// Centres every group of a K block on zero.
fn copy_scales_to_minimums(kind: Block, block: &mut [u8]) {
    let nibble_pairs = match kind {
        Block::Q2_K => 0..16,
        Block::Q4_K | Block::Q5_K => {
            block.copy_within(4..8, 8);
            12..16
        }
        _ => return,
    };
    block[nibble_pairs].iter_mut().for_each(|byte| *byte = (*byte & 15) * 17);
}

fn table<T>(entry: impl Fn(u8) -> T) -> [T; 256] {
    std::array::from_fn(|byte| entry(byte as u8))
}

fn substitute<'a>(bytes: impl Iterator<Item = &'a mut u8>, replacement: impl Fn(u8) -> u8) {
    let choices = table(replacement);
    bytes.for_each(|byte| *byte = choices[usize::from(*byte)]);
}
