//! What the gated delta rule and the state-space scan have in common.

use emelex_plan::{Convolution, Op, Value, Vector};

use super::Net;
use crate::Result;

impl Net<'_> {
    /// The short causal convolution `conv1d`, with its SiLU.
    pub fn convolve(&mut self, input: Value, taps: usize, biased: bool) -> Result<Value> {
        let width = self.width(input);
        let weight = self.values("conv1d.weight", &[width, taps])?.into();
        let bias = biased.then(|| self.vector("conv1d.bias", width)).transpose()?;
        self.push(Op::Convolution(Convolution { input, taps, weight, bias }))
    }

    /// Each head's rate of decay, `-exp(A_log)`.
    pub fn decay_rates(&self, heads: usize) -> Result<Vector> {
        let stored = self.vector("A_log", heads)?;
        Ok(if self.conventions().rates_are_exponentiated {
            stored
        } else {
            stored.iter().map(|log| -log.exp()).collect()
        })
    }
}
