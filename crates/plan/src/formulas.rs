//! The scalar formulas of the operations, for backends that run on the host.

use crate::{Activation, GatedDelta, Gating, Rope, Router, Scan, Scoring};

impl Activation {
    /// The function's value at `x`.
    pub fn apply(self, x: f32) -> f32 {
        match self {
            Self::Silu => x * Self::Sigmoid.apply(x),
            Self::GeluTanh => 0.5 * x * (1.0 + (0.797_884_6 * (x + 0.044_715 * x * x * x)).tanh()),
            Self::ReluSquared => x.max(0.0).powi(2),
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Self::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
            Self::Softcap(cap) => cap * (x / cap).tanh(),
        }
    }
}

impl Gating {
    /// Combines one gate value with one up value.
    pub fn apply(self, gate: f32, up: f32) -> f32 {
        match self {
            Self::Plain(activation) => activation.apply(gate) * up,
            Self::Clamped { alpha, limit } => {
                let gate = gate.min(limit);
                gate * Activation::Sigmoid.apply(alpha * gate) * (up.min(limit).max(-limit) + 1.0)
            }
        }
    }
}

impl Rope {
    /// The scaled sine and cosine of each frequency at `position`.
    pub fn turns(&self, position: usize) -> impl Iterator<Item = (f32, f32)> {
        self.frequencies.iter().map(move |frequency| {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            (sin * self.magnitude, cos * self.magnitude)
        })
    }
}

/// The factor of [`Op::PositionScale`](crate::Op::PositionScale) at `position`.
pub fn position_scale(beta: f32, period: usize, position: usize) -> f32 {
    1.0 + beta * ((position / period) as f32).ln_1p()
}

impl GatedDelta {
    /// What a head's state is multiplied by, given its column of `step`.
    pub fn decay(&self, head: usize, step: f32) -> f32 {
        (self.rate[head] * Activation::Softplus.apply(step + self.step_bias[head])).exp()
    }
}

impl Scan {
    /// A head's `dt`, given its column of `step`.
    pub fn interval(&self, head: usize, step: f32) -> f32 {
        Activation::Softplus
            .apply(step + self.step_bias[head])
            .clamp(self.step_limits.0, self.step_limits.1)
    }
}

impl Router {
    /// The experts that one token's logits pick, each with its weight.
    pub fn choose(&self, logits: &[f32]) -> Vec<(usize, f32)> {
        let scores = self.scores(logits);
        let mut ranks = scores.clone();
        for (rank, bias) in ranks.iter_mut().zip(self.choice_bias.as_deref().unwrap_or_default()) {
            *rank += bias;
        }
        if let Some(groups) = self.groups {
            let size = ranks.len() / groups.count;
            let best_two = |group: &[f32]| best(group, 2).iter().map(|&index| group[index]).sum();
            let kept = best(&ranks.chunks(size).map(best_two).collect::<Vec<f32>>(), groups.keep);
            for (_, group) in
                ranks.chunks_mut(size).enumerate().filter(|(index, _)| !kept.contains(index))
            {
                group.fill(f32::NEG_INFINITY);
            }
        }
        let chosen = best(&ranks, self.top_k);
        let total = if self.normalize {
            chosen.iter().map(|&expert| scores[expert]).sum::<f32>() + 1e-20
        } else {
            1.0
        };
        let factor = |expert: usize| self.factors.as_ref().map_or(1.0, |factors| factors[expert]);
        chosen.into_iter().map(|expert| (expert, scores[expert] / total * factor(expert))).collect()
    }

    fn scores(&self, logits: &[f32]) -> Vec<f32> {
        match self.scoring {
            Scoring::Sigmoid => {
                logits.iter().map(|&logit| Activation::Sigmoid.apply(logit)).collect()
            }
            Scoring::Softmax => {
                let mut scores = logits.to_vec();
                softmax(&mut scores);
                scores
            }
        }
    }
}

/// Turns scores into probabilities.
pub(crate) fn softmax(scores: &mut [f32]) {
    let highest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    scores.iter_mut().for_each(|score| *score = (*score - highest).exp());
    let total: f32 = scores.iter().sum();
    scores.iter_mut().for_each(|score| *score /= total);
}

/// The indices of the `count` highest values, in no particular order.
fn best(values: &[f32], count: usize) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..values.len()).collect();
    indices.select_nth_unstable_by(count - 1, |&a, &b| {
        values[b].total_cmp(&values[a]).then(a.cmp(&b))
    });
    indices.truncate(count);
    indices
}
