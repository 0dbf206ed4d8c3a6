//! One product, cut into tasks.
#![expect(unsafe_code, reason = "tasks write disjoint columns of the same rows")]

use std::ops::Range;

use super::kernel::Sums;
use super::layout::Encoding;
use super::operand::{self, Shape};
use super::quantized::{self, Opened};
use super::{Finish, Packed, Product, Weights, dense};
use crate::memory::{Buffer, Disjoint, prefetch};
use crate::simd::{LANES, Lanes, Simd, math};

/// The opened weights that a task keeps in its core's cache while all its tokens pass.
const BLOCK_BYTES: usize = 320 << 10;

/// The weights that a task of few tokens streams through.
const STREAM_BYTES: usize = 32 << 10;

/// A product under way. Its panels go in *pairs*: a gate and an up panel, or else one panel from each
/// half of the matrix, so that consecutive pairs read memory as two unbroken streams.
pub struct Job<'a> {
    weights: &'a Packed,
    finish: Finish<'a>,
    output: Disjoint<'a, f32>,
    shape: Shape,
    pub operand: Range<usize>,
    pairs: usize,
    /// A job of one tile is bound by memory, and takes pairs from two places at once: four streams.
    streaming: bool,
    pairs_a_task: usize,
    tiles_a_task: usize,
    pub tasks: Range<usize>,
}

impl<'a> Job<'a> {
    /// Splits a product into about `wanted_tasks` tasks, or more if they would outgrow the cache.
    pub fn new(
        product: Product<'a>,
        shape: Shape,
        operand: Range<usize>,
        first_task: usize,
        wanted_tasks: usize,
    ) -> Self {
        let Product { weights, finish, output, .. } = product;
        let (layout, tiles) = (&weights.layout, shape.tiles());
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
            let together = if shape.full_height > 6 { 1 } else { 2 };
            (
                pairs,
                (BLOCK_BYTES / pair_bytes)
                    .min(pairs / wanted_tasks)
                    .max(1)
                    .next_multiple_of(together),
            )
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

    pub fn run<S: Simd>(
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
            (self.shape.tiles(), self.shape.tiles().div_ceil(self.tiles_a_task));
        let (first_pair, first_tile) =
            (task / token_blocks * self.pairs_a_task, task % token_blocks * self.tiles_a_task);
        let pairs = first_pair..self.pairs.min(first_pair + self.pairs_a_task);
        let mut panels = vec![Opened::default(); 2 * pairs.len()];
        self.open(s, pairs.clone(), weights, scratch, &mut panels);
        for index in first_tile..tiles.min(first_tile + self.tiles_a_task) {
            let (tile, tokens) =
                (self.shape.tile::<S>(operand, index), self.shape.tokens_of(index));
            for (first, panels) in pairs.clone().step_by(2).zip(panels.chunks(4)) {
                let pairs = first..first + panels.len() / 2;
                pairs.clone().for_each(|pair| self.prefetch_output(pair, tokens.clone()));
                self.multiply(s, panels, tile, &mut sums);
                for (pair, sums) in pairs.zip(sums.0.as_chunks().0) {
                    self.store(s, pair, tokens.clone(), sums);
                }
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
                let (finish, output) = (self.finish, self.output);
                let mut biases = [s.splat(0.0); 2];
                for (bias, (matrix, panel)) in biases.iter_mut().zip(halves) {
                    if let Some(stored) = &matrix.bias {
                        *bias = s.load_some(&stored[panel * LANES..]);
                    }
                }
                let halves = &halves[..if halves[0].1 == halves[1].1 { 1 } else { 2 }];
                for ((_, panel), (own, bias)) in halves.iter().zip(sums.iter().zip(biases)) {
                    let (mut at, len) =
                        (tokens.start * width + panel * LANES, LANES.min(width - panel * LANES));
                    for (own, second) in own[..tokens.len()].iter().zip(&sums[1]) {
                        let result = s.add(s.load(own), bias);
                        let result = match finish {
                            Finish::Store => result,
                            Finish::Add(addend) => s.add(result, s.load_some(&addend[at..])),

                            Finish::Gate(function, _) => {
                                math::gate(s, function, result, s.add(s.load(second), biases[1]))
                            }
                        };
                        // SAFETY: a panel belongs to one pair, and a pair and a token to one task.
                        s.store_some(unsafe { output.part(at, len) }, result);
                        at += width;
                    }
                }
            },
        );
    }
}
