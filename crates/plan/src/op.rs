//! The operations of a plan. Each maps rows of `f32`, one row a token, to new rows.

use std::sync::Arc;

use crate::Matrix;

/// The result of an operation: its index in [`Plan::nodes`](crate::Plan::nodes).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub usize);

/// A small weight, such as a norm's or a bias.
pub type Vector = Arc<[f32]>;

/// One step of a model's computation.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each variant's formula explains its fields")]
pub enum Op {
    /// The row of `table` that each token names.
    Embed { table: Matrix },
    /// The rows that a step [feeds](crate::Feed::Rows) in place of tokens. It is the first operation
    /// of a plan that keeps state.
    Input { width: usize },
    /// `weight · input + bias`.
    Linear { input: Value, linear: Linear },
    /// Each run of `group` columns is divided by `sqrt(mean(x²) + eps)`, then multiplied by
    /// `weight`, which repeats if it is narrower than the row.
    Norm { input: Value, group: usize, weight: Option<Vector>, eps: f32 },
    /// Rotates every head by its token's position.
    Rope { input: Value, rope: Arc<Rope> },
    /// `input × (1 + beta × ln(1 + floor(position / period)))`.
    PositionScale { input: Value, beta: f32, period: usize },
    /// Causal attention over the sequence so far.
    Attention(Attention),
    /// `left + right`.
    Add { left: Value, right: Value },
    /// `left × right`. A narrower `right` gives one factor to each equal run of `left`'s columns.
    Multiply { left: Value, right: Value },
    /// `input × factor`.
    Scale { input: Value, factor: f32 },
    /// `function(input)`.
    Activate { input: Value, function: Activation },
    /// `function(gate, up)`.
    Gated { gate: Value, up: Value, function: Gating },
    /// `width` columns of `input`, from `start`.
    Slice { input: Value, start: usize, width: usize },
    /// A short causal convolution of each column, followed by SiLU.
    Convolution(Convolution),
    /// The gated delta rule.
    GatedDelta(GatedDelta),
    /// The Mamba-2 state-space scan.
    Scan(Scan),
    /// The weighted sum of the experts that a router picks for each token.
    Experts(Experts),
}

/// A projection with an optional bias.
#[derive(Clone, Debug)]
pub struct Linear {
    /// One row for each output.
    pub weight: Matrix,
    /// One value for each output.
    pub bias: Option<Vector>,
}

/// A function of one number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `x × sigmoid(x)`.
    Silu,
    /// GELU in its tanh form.
    GeluTanh,
    /// `max(x, 0)²`.
    ReluSquared,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `ln(1 + exp(x))`.
    Softplus,
    /// `cap × tanh(x / cap)`.
    Softcap(f32),
}

/// How a gate and an up projection combine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gating {
    /// `activation(gate) × up`.
    Plain(Activation),
    /// `g × sigmoid(alpha × g) × (u + 1)`, where `g = min(gate, limit)` and `u` is `up` clamped to
    /// `±limit`.
    Clamped {
        /// The steepness of the sigmoid.
        alpha: f32,
        /// The bound on both inputs.
        limit: f32,
    },
}

/// Rotary positions. With `n` frequencies, column `i` of a head pairs with column `i + n`, and the
/// columns from `2n` on pass through.
#[derive(Debug, PartialEq)]
pub struct Rope {
    /// The columns of one head.
    pub head_dim: usize,
    /// Radians per position. The angle is the `f32` product of position and frequency.
    pub frequencies: Vec<f32>,
    /// Multiplies the sine and the cosine.
    pub magnitude: f32,
}

/// An index into [`Plan::caches`](crate::Plan::caches).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CacheId(pub usize);

/// The keys and values that a sequence keeps for one or more attention operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cache {
    /// Key and value heads.
    pub heads: usize,
    /// The columns of one head, for queries, keys and values alike.
    pub head_dim: usize,
    /// How many positions a token sees, its own included. `None` is all of them.
    pub window: Option<usize>,
}

/// Causal attention. Consecutive query heads share a key and value head.
#[derive(Clone, Debug)]
pub struct Attention {
    /// The query heads, side by side.
    pub query: Value,
    /// The keys and values to add first. `None` reads what an earlier operation added.
    pub append: Option<(Value, Value)>,
    /// Where keys and values are kept.
    pub cache: CacheId,
    /// Multiplies each score.
    pub scale: f32,
    /// One extra score for each query head, which joins the softmax and has no value.
    pub sinks: Option<Vector>,
}

/// `silu(bias[c] + Σ_j weight[c × taps + j] × input[t - taps + 1 + j][c])`, with zeros before the
/// first token.
#[derive(Clone, Debug)]
pub struct Convolution {
    /// The columns to convolve.
    pub input: Value,
    /// The tokens that each output sees.
    pub taps: usize,
    /// `taps` weights for each column, oldest first.
    pub weight: Vector,
    /// One value for each column.
    pub bias: Option<Vector>,
}

/// For each value head, with a `key_dim × value_dim` state `S` that starts at zero:
///
/// ```text
/// q, k = q / sqrt(Σq² + 1e-6) / sqrt(key_dim), k / sqrt(Σk² + 1e-6)
/// S    = S × exp(rate × softplus(step + step_bias))
/// S    = S + k ⊗ (v - Sᵀk) × sigmoid(strength)
/// out  = Sᵀq
/// ```
#[derive(Clone, Debug)]
pub struct GatedDelta {
    /// All query heads, then all key heads, then all value heads.
    pub input: Value,
    /// One column for each value head.
    pub step: Value,
    /// One column for each value head.
    pub strength: Value,
    /// One negative number for each value head.
    pub rate: Vector,
    /// One number for each value head.
    pub step_bias: Vector,
    /// Query and key heads.
    pub key_heads: usize,
    /// The columns of a query or key head.
    pub key_dim: usize,
    /// The columns of a value head.
    pub value_dim: usize,
    /// Whether value heads cycle through the key heads, instead of sharing them in runs.
    pub cycle_keys: bool,
}

impl GatedDelta {
    /// The number of value heads.
    pub fn value_heads(&self) -> usize {
        self.rate.len()
    }

    /// The query and key head that a value head uses.
    pub fn key_head(&self, value_head: usize) -> usize {
        if self.cycle_keys {
            value_head % self.key_heads
        } else {
            value_head / (self.value_heads() / self.key_heads)
        }
    }
}

/// For each head, with a `state_dim × head_dim` state `S` that starts at zero:
///
/// ```text
/// dt  = clamp(softplus(step + step_bias), step_limits)
/// S   = S × exp(rate × dt) + B ⊗ x × dt
/// out = SᵀC + skip × x
/// ```
#[derive(Clone, Debug)]
pub struct Scan {
    /// `x` for all heads, then `B` for all groups, then `C` for all groups.
    pub input: Value,
    /// One column for each head.
    pub step: Value,
    /// One negative number for each head.
    pub rate: Vector,
    /// One number for each head.
    pub step_bias: Vector,
    /// One number for each head.
    pub skip: Vector,
    /// The least and the greatest `dt`.
    pub step_limits: (f32, f32),
    /// The columns of one head of `x`.
    pub head_dim: usize,
    /// Consecutive heads share one of this many `B` and `C`.
    pub groups: usize,
    /// The columns of one `B` or `C`.
    pub state_dim: usize,
}

impl Scan {
    /// The number of heads.
    pub fn heads(&self) -> usize {
        self.rate.len()
    }
}

/// A mixture of experts, all of one shape.
#[derive(Clone, Debug)]
pub struct Experts {
    /// What each chosen expert is applied to.
    pub input: Value,
    /// The router's output, one column for each expert.
    pub logits: Value,
    /// How logits become choices and weights.
    pub router: Router,
    /// With a gate, `down(function(gate(x), up(x)))`. Without, `down(activation(up(x)))`, which
    /// needs [`Gating::Plain`].
    pub function: Gating,
    /// The experts, in the order of the logits.
    pub experts: Vec<Expert>,
}

/// One feed-forward network of a mixture.
#[derive(Clone, Debug)]
pub struct Expert {
    /// Widens the input, for the gate.
    pub gate: Option<Linear>,
    /// Widens the input.
    pub up: Linear,
    /// Narrows it again.
    pub down: Linear,
}

/// Picks the `top_k` experts with the highest `score + choice_bias`; the lower index wins a tie.
#[derive(Clone, Debug)]
pub struct Router {
    /// How logits become scores, which are also the weights.
    pub scoring: Scoring,
    /// Added to the scores for choosing only.
    pub choice_bias: Option<Vector>,
    /// Limits the choice to the best groups of experts.
    pub groups: Option<ExpertGroups>,
    /// The experts that each token uses.
    pub top_k: usize,
    /// Whether the chosen weights are divided by their sum.
    pub normalize: bool,
    /// One factor for each expert, applied to its weight last.
    pub factors: Option<Vector>,
}

/// How a router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// A softmax over all experts.
    Softmax,
    /// A sigmoid of each logit.
    Sigmoid,
}

/// Splits the experts into equal runs, ranked by the sum of their two best biased scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertGroups {
    /// The number of runs.
    pub count: usize,
    /// How many of them a token may choose from.
    pub keep: usize,
}

impl Op {
    /// The values that this operation reads.
    pub fn inputs(&self) -> Vec<Value> {
        match self {
            Self::Embed { .. } | Self::Input { .. } => vec![],
            Self::Linear { input, .. }
            | Self::Norm { input, .. }
            | Self::Rope { input, .. }
            | Self::PositionScale { input, .. }
            | Self::Scale { input, .. }
            | Self::Activate { input, .. }
            | Self::Slice { input, .. }
            | Self::Convolution(Convolution { input, .. }) => vec![*input],
            Self::Add { left, right } | Self::Multiply { left, right } => vec![*left, *right],
            Self::Gated { gate, up, .. } => vec![*gate, *up],
            Self::Attention(op) => match op.append {
                Some((key, value)) => vec![op.query, key, value],
                None => vec![op.query],
            },
            Self::GatedDelta(op) => vec![op.input, op.step, op.strength],
            Self::Scan(op) => vec![op.input, op.step],
            Self::Experts(op) => vec![op.input, op.logits],
        }
    }

    /// The matrices that this operation reads.
    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Embed { table } => vec![table],
            Self::Linear { linear, .. } => vec![&linear.weight],
            Self::Experts(op) => op
                .experts
                .iter()
                .flat_map(Expert::projections)
                .map(|linear| &linear.weight)
                .collect(),
            _ => vec![],
        }
    }

    /// How many numbers this operation carries from token to token, outside any [`Cache`].
    pub fn recurrent_len(&self) -> usize {
        match self {
            Self::Convolution(op) => op.weight.len() / op.taps * (op.taps - 1),
            Self::GatedDelta(op) => op.value_heads() * op.key_dim * op.value_dim,
            Self::Scan(op) => op.heads() * op.state_dim * op.head_dim,
            _ => 0,
        }
    }

    /// Whether this operation changes a sequence's state.
    pub fn writes_state(&self) -> bool {
        self.recurrent_len() > 0 || matches!(self, Self::Attention(op) if op.append.is_some())
    }
}

impl Expert {
    /// The gate if there is one, then up, then down.
    pub fn projections(&self) -> impl Iterator<Item = &Linear> {
        self.gate.iter().chain([&self.up, &self.down])
    }
}
