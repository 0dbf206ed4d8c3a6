//! Projections: several products share one parallel region, and each ends in a fused finish.

mod dense;
mod job;
mod kernel;
mod layout;
mod operand;
mod pack;
mod quantized;
mod rounding;
mod weights;

use std::ops::Range;

use emelex_plan::lowering;

use job::Job;
use operand::Shape;
pub use weights::{Packed, Placement, Weights};

use crate::memory::Buffer;
use crate::pool::Pool;
use crate::simd::Simd;

/// Rows of activations.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub values: &'a [f32],
    /// The rows to take, if not all.
    pub picked: Option<&'a [usize]>,
}

/// An addend is laid out as the output is.
pub type Finish<'a> = lowering::Finish<&'a Packed, &'a [f32]>;

pub struct Product<'a> {
    pub weights: &'a Packed,
    pub input: Input<'a>,
    pub finish: Finish<'a>,
    /// One row for each row taken from the input.
    pub output: &'a mut [f32],
}

/// What every kernel runs with.
pub struct Cores<S> {
    pub simd: S,
    pub pool: Pool,
    pub weights: Weights,
    pub operands: Buffer,
}

impl<S: Simd> Cores<S> {
    /// Computes the products, with each distinct input converted once.
    pub fn project(&mut self, products: Vec<Product<'_>>) {
        let (s, count) = (self.simd, products.len());
        let mut inputs: Vec<(Input<'_>, Shape, Range<usize>)> = Vec::new();
        let mut jobs: Vec<Job<'_>> = Vec::with_capacity(count);
        for product in products {
            let layout = &product.weights.layout;
            let shape = Shape::new(s, layout, product.output.len() / layout.rows);
            let known = inputs
                .iter()
                .rev()
                .take(4)
                .find(|(input, known, _)| *known == shape && input.is(&product.input));
            let operand = known.map(|(.., operand)| operand.clone()).unwrap_or_else(|| {
                let start = inputs.last().map_or(0, |(.., operand)| operand.end);
                inputs.push((product.input, shape, start..start + shape.bytes::<S>()));
                start..start + shape.bytes::<S>()
            });
            let first_task = jobs.last().map_or(0, |job| job.tasks.end);
            jobs.push(Job::new(
                product,
                shape,
                operand,
                first_task,
                (8 * self.pool.threads()).div_ceil(count),
            ));
        }

        let mut memory = self.operands.carve(inputs.last().map_or(0, |(.., operand)| operand.end));
        let floats = inputs.iter().map(|(_, shape, _)| shape.tokens * shape.cols).sum();
        let tiles = inputs.iter().flat_map(|(input, shape, operand)| {
            let tiles = memory.take::<u8>(operand.len()).chunks_mut(shape.tile_bytes::<S>());
            tiles.enumerate().map(move |(tile, target)| (input, shape, tile, target))
        });
        self.pool.for_each(tiles, floats, |(input, shape, tile, target), _| {
            shape.prepare(s, tile, &|token| input.row(token, shape.cols), target);
        });

        let (weights, operands) = (&self.weights, self.operands.get::<u8>());
        self.pool.run(jobs.last().map_or(0, |job| job.tasks.end), &|task, scratch| {
            let job = &jobs[jobs.partition_point(|job| job.tasks.end <= task)];
            job.run(s, task - job.tasks.start, weights, &operands[job.operand.clone()], scratch);
        });
    }
}

impl<'a> Input<'a> {
    pub fn all(values: &'a [f32]) -> Self {
        Self { values, picked: None }
    }

    fn is(&self, other: &Self) -> bool {
        std::ptr::eq(self.values, other.values) && self.picked == other.picked
    }

    fn row(&self, token: usize, cols: usize) -> &'a [f32] {
        &self.values[self.picked.map_or(token, |picked| picked[token]) * cols..][..cols]
    }
}
