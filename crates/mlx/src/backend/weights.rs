//! Matrices in the forms that MLX multiplies.
//!
//! MLX's own formats are copied as they are. A GGUF format keeps its codes where MLX has their like,
//! and is otherwise rounded to 8 bits, which moves a weight by at most 0.4% of its group's largest.

use std::collections::HashSet;

use emelex_plan::format::{BLOCK, Block, Codes, Levels, Scheme};
use emelex_plan::{Float, Format, Linear, Matrix, Plan, Rows};
use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, ops, transforms};

use super::arrays::{shaped, vector, wide};
use super::failed;
use super::raw::{self, Coding, Quantized};
use crate::HAS_METAL;

const BYTES: Format = Format::Affine { bits: 8, group: 32, scales: Float::Bf16 };

/// The format that MLX holds for a stored one.
fn held(format: Format) -> Format {
    match (format, format.scheme()) {
        (Format::Gguf(Block::MXFP4), _) => Format::Mxfp4,
        (Format::Gguf(_), Some(Scheme { bits, group: 32, levels: Levels::Linear(_), .. })) => {
            Format::Affine { bits, group: 32, scales: Float::Bf16 }
        }
        (Format::Gguf(_), _) => BYTES,
        _ => format,
    }
}

pub fn resident_bytes(plan: &Plan) -> u64 {
    let mut seen = HashSet::new();
    let matrices = plan.nodes().iter().flat_map(|node| node.op.matrices());
    let bytes = matrices.filter(|matrix| seen.insert(matrix.identity())).map(|matrix| {
        let format = held(matrix.format());
        (matrix.rows() * format.row_bytes(matrix.cols()).iter().sum::<usize>()) as u64
    });
    bytes.sum()
}

#[derive(Clone)]
enum Kind {
    Dense(Array),
    Quantized(Quantized),
}

/// A matrix, or a stack of them.
#[derive(Clone)]
pub struct Weights {
    kind: Kind,
    dtype: Dtype,
}

fn dtype_of(float: Float) -> Dtype {
    match float {
        Float::F32 => Dtype::Float32,
        Float::F16 => Dtype::Float16,
        Float::Bf16 => Dtype::Bfloat16,
    }
}

impl Weights {
    /// The rows of `matrices`, which have one format, in turn. `stack` cuts them into equal matrices.
    pub fn load(matrices: &[&Matrix], stack: Option<usize>) -> emelex_plan::Result<Self> {
        let (format, cols) = (held(matrices[0].format()), matrices[0].cols());
        let rows: usize = matrices.iter().map(|matrix| matrix.rows()).sum();
        let mut planes = format.row_bytes(cols).map(|bytes| Vec::with_capacity(rows * bytes));
        for matrix in matrices {
            append(&matrix.open()?, &mut planes);
        }
        let shape = |cols: usize| -> Vec<i32> {
            let lens = stack.into_iter().chain([rows / stack.unwrap_or(1), cols]);
            lens.map(|len| len as i32).collect()
        };
        Self::new(format, cols, &planes, shape).map_err(failed)
    }

    fn new(
        format: Format,
        cols: usize,
        [data, scales, offsets]: &[Vec<u8>; 3],
        shape: impl Fn(usize) -> Vec<i32>,
    ) -> Result<Self> {
        let dtype = dtype_of(match format {
            Format::Dense(float) | Format::Affine { scales: float, .. } => float,
            _ => Float::Bf16,
        });
        let floats = |bytes: &[u8], cols| raw::from_bytes(bytes, &shape(cols), dtype);
        let Some(Scheme { bits, group, has_offsets, .. }) = format.scheme() else {
            return Ok(Self { kind: Kind::Dense(floats(data, cols)?), dtype });
        };
        let mode = match format {
            Format::Mxfp4 => c"mxfp4",
            Format::Mxfp8 => c"mxfp8",
            Format::Nvfp4 => c"nvfp4",
            _ => c"affine",
        };
        let (bits, groups) = (usize::from(bits), cols / group);
        let quantized = Quantized {
            codes: raw::from_bytes(data, &shape(cols * bits / 32), Dtype::Uint32)?,
            scales: match has_offsets {
                true => floats(scales, groups)?,
                false => raw::from_bytes(scales, &shape(groups), Dtype::Uint8)?,
            },
            offsets: has_offsets.then(|| floats(offsets, groups)).transpose()?,
            coding: Coding { mode, bits, group },
        };
        Ok(Self { kind: Kind::Quantized(quantized), dtype })
    }

    /// The rows that `tokens` names, in `f32`.
    pub fn look_up(&self, tokens: &Array) -> Result<Array> {
        let take = |array: &Array| array.take_axis(tokens, 0);
        match &self.kind {
            Kind::Dense(table) => take(table)?.as_dtype(Dtype::Float32),
            Kind::Quantized(table) => Quantized {
                codes: take(&table.codes)?,
                scales: take(&table.scales)?,
                offsets: table.offsets.as_ref().map(take).transpose()?,
                coding: table.coding,
            }
            .widen(Dtype::Float32),
        }
    }
}

/// Projections of one input, side by side, as one product.
pub struct Product {
    weights: Weights,
    bias: Option<Array>,
}

impl Product {
    pub fn new(weights: Weights, linears: &[&Linear], stack: Option<usize>) -> Result<Self> {
        let bias = linears.iter().any(|linear| linear.bias.is_some()).then(|| {
            let biases = linears.iter().flat_map(|linear| {
                linear.bias.as_deref().map_or_else(|| vec![0.0; linear.weight.rows()], Vec::from)
            });
            let (biases, count) = (vector(&biases.collect::<Vec<_>>()), stack.unwrap_or(1));
            let bias = shaped(&biases, [count, biases.size() / count])?.as_dtype(weights.dtype)?;
            transforms::eval([&bias]).map(|()| bias)
        });
        Ok(Self { bias: bias.transpose()?, weights })
    }

    pub fn apply(&self, input: &Array) -> Result<Array> {
        let product = match &self.weights.kind {
            Kind::Dense(matrix) => {
                input.as_dtype(self.weights.dtype)?.matmul(matrix.swap_axes(0, 1)?)?
            }
            Kind::Quantized(matrix) => {
                self.summing_wide(input, |input| matrix.multiply(input, None))?
            }
        };
        self.bias.as_ref().map_or(Ok(product.clone()), |bias| product.add(bias))
    }

    /// Multiplies matrices of one row by those of the stack that `picks` names.
    pub fn apply_picked(&self, input: &Array, picks: &Array, are_sorted: bool) -> Result<Array> {
        let product = self.summing_wide(input, |input| match &self.weights.kind {
            Kind::Dense(stack) => {
                ops::gather_mm(input, stack.swap_axes(1, 2)?, None, picks, are_sorted)
            }
            Kind::Quantized(stack) => stack.multiply(input, Some((picks, are_sorted))),
        })?;
        let Some(bias) = &self.bias else { return Ok(product) };
        product.add(bias.take_axis(picks, 0)?.expand_dims(-2)?)
    }

    /// Metal takes and gives the weights' type, and adds up in `f32`. On the processor MLX adds up in
    /// the input's type, so there the same roundings are made around a product in `f32`.
    fn summing_wide(
        &self,
        input: &Array,
        multiply: impl FnOnce(&Array) -> Result<Array>,
    ) -> Result<Array> {
        let input = input.as_dtype(self.weights.dtype)?;
        if HAS_METAL {
            multiply(&input)
        } else {
            multiply(&wide(&input)?)?.as_dtype(self.weights.dtype)
        }
    }
}

/// Adds a matrix's rows to the planes of its [`held`] format.
fn append(rows: &Rows, [data, scales, offsets]: &mut [Vec<u8>; 3]) {
    let (matrix, format) = (rows.matrix(), rows.matrix().format());
    let (Format::Gguf(_), Some(scheme)) = (format, format.scheme()) else {
        for row in (0..matrix.rows()).map(|row| rows.bytes(row)) {
            data.extend(row.data);
            scales.extend(row.scales);
            offsets.extend(row.offsets);
        }
        return;
    };
    let (mut codes, mut values) = (Codes::new(scheme, matrix.cols()), vec![0.0; matrix.cols()]);
    let bf16 = |value: f32| ((Float::Bf16.round(value).to_bits() >> 16) as u16).to_le_bytes();
    for row in 0..matrix.rows() {
        rows.unpack(row, &mut codes);
        match (held(format), scheme.levels) {
            (Format::Mxfp4, _) => {
                pack(&codes.codes, 4, data);
                // The scheme's levels are doubled to make them whole, and its scales halved.
                scales
                    .extend(codes.scales.iter().map(|scale| ((2.0 * scale).to_bits() >> 23) as u8));
            }
            (_, Levels::Linear(zero)) if scheme.group == 32 => {
                pack(&codes.codes, scheme.bits.into(), data);
                for group in 0..codes.scales.len() {
                    let factor = |inner: &[f32], outer: &[f32]| {
                        inner.get(group).unwrap_or(&0.0)
                            * outer.get(group * 32 / BLOCK).unwrap_or(&1.0)
                    };
                    let scale = factor(&codes.scales, &codes.block_scales);
                    let offset = factor(&codes.offsets, &codes.block_offsets);
                    scales.extend(bf16(scale));
                    offsets.extend(bf16(offset - scale * f32::from(zero)));
                }
            }
            _ => {
                codes.decode(scheme, &mut values);
                for group in values.as_chunks::<32>().0 {
                    let largest = group.iter().fold(1e-30_f32, |largest, x| largest.max(x.abs()));
                    let scale = Float::Bf16.round(largest / 127.0);
                    data.extend(group.map(|x| (x / scale + 128.5) as u8));
                    scales.extend(bf16(scale));
                    offsets.extend(bf16(-128.0 * scale));
                }
            }
        }
    }
}

/// Appends codes as one little-endian stream of bits.
fn pack(codes: &[u8], bits: usize, stream: &mut Vec<u8>) {
    for eight in codes.as_chunks::<8>().0 {
        let word = eight.iter().rev().fold(0, |word, &code| word << bits | u64::from(code));
        stream.extend(&word.to_le_bytes()[..bits]);
    }
}
