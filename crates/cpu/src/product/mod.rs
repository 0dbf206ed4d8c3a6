//! Projections: several products share one parallel region, and each ends in a fused finish.
#![expect(unsafe_code, reason = "tasks write disjoint columns of the same rows")]

mod dense;
mod kernel;
mod layout;
mod operand;
mod pack;
mod quantized;
mod weights;

use std::ops::Range;

use emelex_plan::Gating;
use kernel::Sums;
use layout::Encoding;
use operand::Shape;
use quantized::Opened;
pub use weights::{Packed, Placement, Weights};

use crate::memory::{Buffer, Disjoint, prefetch};
use crate::pool::Pool;
use crate::simd::{LANES, Lanes, Simd, math};

/// The opened weights that a task keeps in its core's cache while all its tokens pass.
const BLOCK_BYTES: usize = 320 << 10;

/// The weights that a task of few tokens streams through.
const STREAM_BYTES: usize = 32 << 10;

/// Rows of activations.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub values: &'a [f32],
    /// The rows to take, if not all.
    pub picked: Option<&'a [usize]>,
}

/// What becomes of a product before it is stored.
#[derive(Clone, Copy)]
pub enum Finish<'a> {
    Store,
    /// It is added to these values, which are laid out as the output is.
    Add(&'a [f32]),
    /// It is the gate of this second product, whose matrix has the same layout.
    Gate(Gating, &'a Packed),
}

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

/// A product under way. Its panels go in *pairs*: a gate and an up panel, or else one panel from each
/// half of the matrix, so that consecutive pairs read memory as two unbroken streams.
struct Job<'a> {
    weights: &'a Packed,
    finish: Finish<'a>,
    output: Disjoint<'a, f32>,
    shape: Shape,
    operand: Range<usize>,
    pairs: usize,
    /// A job of one tile is bound by memory, and takes pairs from two places at once: four streams.
    streaming: bool,
    pairs_a_task: usize,
    tiles_a_task: usize,
    tasks: Range<usize>,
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
            jobs.push(Job::new::<S>(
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

impl<'a> Job<'a> {
    /// Splits a product into about `wanted_tasks` tasks, or more if they would outgrow the cache.
    fn new<S: Simd>(
        product: Product<'a>,
        shape: Shape,
        operand: Range<usize>,
        first_task: usize,
        wanted_tasks: usize,
    ) -> Self {
        let Product { weights, finish, output, .. } = product;
        let (layout, tiles) = (&weights.layout, shape.tiles::<S>());
        let pairs = if matches!(finish, Finish::Gate(..)) {
            layout.panels()
        } else {
            layout.panels().div_ceil(2)
        };
        let streaming = tiles == 1;
        let (places, pairs_a_task) = if streaming {
            (pairs.div_ceil(2), STREAM_BYTES.div_ceil(4 * layout.panel_bytes))
        } else {
            let pair_bytes = 2 * layout.panel_bytes.max(LANES * layout.cols);
            (pairs, (BLOCK_BYTES / pair_bytes).min(pairs / wanted_tasks).max(1))
        };
        let blocks = places.div_ceil(pairs_a_task);
        let tiles_a_task = tiles.div_ceil(wanted_tasks.div_ceil(blocks)).max(8);
        let tasks = first_task..first_task + blocks * tiles.div_ceil(tiles_a_task);
        Self {
            weights,
            finish,
            output: Disjoint::new(output),
            shape,
            operand,
            pairs,
            streaming,
            pairs_a_task,
            tiles_a_task,
            tasks,
        }
    }

    /// The matrix and the panel number of each half of a pair. An odd last panel pairs with itself.
    fn halves(&self, pair: usize) -> [(&'a Packed, usize); 2] {
        match self.finish {
            Finish::Gate(_, up) => [(self.weights, pair), (up, pair)],
            _ if pair + self.pairs < self.weights.layout.panels() => {
                [(self.weights, pair), (self.weights, pair + self.pairs)]
            }
            _ => [(self.weights, pair); 2],
        }
    }

    fn run<S: Simd>(
        &self,
        s: S,
        task: usize,
        weights: &Weights,
        operand: &[u8],
        scratch: &mut Buffer,
    ) {
        let mut sums = Sums::default();
        if self.streaming {
            let (half, tile) = (self.pairs.div_ceil(2), self.shape.tile::<S>(operand, 0));
            for first in task * self.pairs_a_task..half.min((task + 1) * self.pairs_a_task) {
                let pairs = &[first, first + half][..if first + half < self.pairs { 2 } else { 1 }];
                let mut panels = [Opened::default(); 4];
                let panels = &mut panels[..2 * pairs.len()];
                self.open(s, pairs.iter().copied(), weights, scratch, panels);
                self.multiply(s, panels, tile, &mut sums);
                for (&pair, sums) in pairs.iter().zip(sums.0.as_chunks().0) {
                    self.store(s, pair, 0..self.shape.tokens, sums);
                }
            }
            return;
        }
        let (tiles, token_blocks) =
            (self.shape.tiles::<S>(), self.shape.tiles::<S>().div_ceil(self.tiles_a_task));
        let (first_pair, first_tile) =
            (task / token_blocks * self.pairs_a_task, task % token_blocks * self.tiles_a_task);
        let pairs = first_pair..self.pairs.min(first_pair + self.pairs_a_task);
        let mut panels = vec![Opened::default(); 2 * pairs.len()];
        self.open(s, pairs.clone(), weights, scratch, &mut panels);
        for index in first_tile..tiles.min(first_tile + self.tiles_a_task) {
            let (tile, tokens) =
                (self.shape.tile::<S>(operand, index), self.shape.tokens_of::<S>(index));
            for (pair, panels) in pairs.clone().zip(panels.chunks(2)) {
                self.prefetch_output(pair, tokens.clone());
                self.multiply(s, panels, tile, &mut sums);
                self.store(s, pair, tokens.clone(), &sums.0.as_chunks().0[0]);
            }
        }
    }

    fn widens(&self) -> bool {
        !self.streaming
            && matches!(self.weights.layout.encoding, Encoding::Quantized(scheme) if scheme.bits < 8)
    }

    fn open<'b, S: Simd>(
        &'b self,
        s: S,
        pairs: impl Iterator<Item = usize>,
        weights: &'b Weights,
        scratch: &'b mut Buffer,
        opened: &mut [Opened<'b>],
    ) {
        let layout = &self.weights.layout;
        let panels = pairs
            .flat_map(|pair| self.halves(pair))
            .map(|(matrix, panel)| weights.panels(matrix).panel(panel));
        match layout.encoding {
            Encoding::Dense(_) => {
                opened.iter_mut().zip(panels).for_each(|(opened, panel)| opened.units = panel)
            }
            Encoding::Quantized(scheme) => {
                let mut memory = scratch.carve(
                    opened.len() * quantized::opened_bytes::<S>(scheme, layout, self.widens()),
                );
                for (opened, panel) in opened.iter_mut().zip(panels) {
                    *opened = quantized::open(s, scheme, layout, panel, self.widens(), &mut memory);
                }
            }
        }
    }

    fn multiply<S: Simd>(
        &self,
        s: S,
        panels: &[Opened<'_>],
        tile: operand::Tile<'_>,
        sums: &mut Sums,
    ) {
        match self.weights.layout.encoding {
            Encoding::Dense(float) => dense::multiply(s, float, panels, tile, sums),
            Encoding::Quantized(scheme) => {
                quantized::multiply(s, scheme, self.widens(), panels, tile, sums)
            }
        }
    }

    fn prefetch_output(&self, pair: usize, tokens: Range<usize>) {
        for token in tokens {
            for (_, panel) in self.halves(pair) {
                let at = token * self.weights.layout.rows + panel * LANES;
                prefetch(self.output.address(at));
                if let Finish::Add(addend) = self.finish {
                    prefetch(addend.as_ptr().wrapping_add(at));
                }
            }
        }
    }

    fn store<S: Simd>(
        &self,
        s: S,
        pair: usize,
        tokens: Range<usize>,
        sums: &[[Lanes; operand::MAX_HEIGHT]; 2],
    ) {
        let (halves, width) = (self.halves(pair), self.weights.layout.rows);
        s.run(
            #[inline(always)]
            || {
                let mut biases = [s.splat(0.0); 2];
                for (bias, (matrix, panel)) in biases.iter_mut().zip(halves) {
                    if let Some(stored) = &matrix.bias {
                        *bias = s.load_some(&stored[panel * LANES..]);
                    }
                }
                for half in 0..if halves[0].1 == halves[1].1 { 1 } else { 2 } {
                    let column = halves[half].1 * LANES;
                    for (place, token) in tokens.clone().enumerate() {
                        let (at, result) = (
                            token * width + column,
                            s.add(s.load(&sums[half][place]), biases[half]),
                        );
                        let result = match self.finish {
                            Finish::Store => result,
                            Finish::Add(addend) => s.add(result, s.load_some(&addend[at..])),
                            Finish::Gate(function, _) => math::gate(
                                s,
                                function,
                                result,
                                s.add(s.load(&sums[1][place]), biases[1]),
                            ),
                        };
                        // SAFETY: a panel belongs to one pair, and a pair and a token to one task.
                        s.store_some(
                            unsafe { self.output.part(at, LANES.min(width - column)) },
                            result,
                        );
                    }
                }
            },
        );
    }
}
