//! The short causal convolution.

use emelex_plan::{Activation, Convolution};

use super::Run;
use crate::pool::Pool;
use crate::simd::{LANES, Simd, math};

pub struct Filter {
    /// One row for each tap, oldest first.
    weights: Vec<f32>,
    bias: Vec<f32>,
}

impl Filter {
    pub fn new(op: &Convolution) -> Self {
        let weights = (0..op.taps)
            .flat_map(|tap| op.weight.iter().skip(tap).step_by(op.taps).copied())
            .collect();
        let bias = op
            .bias
            .as_ref()
            .map_or_else(|| vec![0.0; op.weight.len() / op.taps], |bias| bias.to_vec());
        Self { weights, bias }
    }

    /// The state is the last input rows, one fewer than there are taps.
    pub fn history_len(&self) -> usize {
        self.weights.len() - self.bias.len()
    }

    pub fn run<S: Simd>(&self, s: S, pool: &mut Pool, run: Run<'_>) {
        let (width, input) = (self.bias.len(), run.inputs[0]);
        let history = &mut bytemuck::cast_slice_mut::<_, f32>(run.state)[..self.history_len()];
        pool.for_rows(run.output, width, |row, output| {
            let window = history.chunks(width).chain(input.chunks(width)).skip(row);
            let taps: Vec<_> = window.zip(self.weights.chunks(width)).collect();
            s.run(
                #[inline(always)]
                || {
                    for at in (0..width).step_by(LANES) {
                        let mut sum = s.load_some(&self.bias[at..]);
                        for (input, weights) in &taps {
                            sum = s.mul_add(
                                s.load_some(&input[at..]),
                                s.load_some(&weights[at..]),
                                sum,
                            );
                        }
                        s.store_some(&mut output[at..], math::activate(s, Activation::Silu, sum));
                    }
                },
            );
        });
        let fresh = input.len().min(history.len());
        history.copy_within(fresh.., 0);
        history[self.history_len() - fresh..].copy_from_slice(&input[input.len() - fresh..]);
    }
}
