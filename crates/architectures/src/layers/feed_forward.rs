//! Feed-forward networks, dense and routed.

use emelex_plan::{Activation, Expert, Experts, Gating, Op, Router, Scoring, Value};

use super::Net;
use crate::Result;
use crate::config::Config;
use crate::weights::Stack;

/// `down(activation(gate(x)) × up(x))`, or `down(activation(up(x)))` without a gate.
#[derive(Clone, Copy)]
pub(crate) struct Mlp {
    pub width: usize,
    pub activation: Activation,
    pub gated: bool,
    pub biased: bool,
}

impl Mlp {
    /// A gated network whose width is the setting `width`.
    pub fn new(config: &Config, width: &str) -> Result<Self> {
        let activation = ["hidden_activation", "mlp_hidden_act"]
            .into_iter()
            .find(|key| config.has(key))
            .unwrap_or("hidden_act");
        Ok(Self {
            width: config.size(width)?,
            activation: config.activation(activation)?,
            gated: true,
            biased: config.flag("mlp_bias")?,
        })
    }

    pub fn apply(&self, net: &mut Net<'_>, x: Value) -> Result<Value> {
        let gate =
            self.gated.then(|| net.project(x, "gate_proj", self.width, self.biased)).transpose()?;
        let up = net.project(x, "up_proj", self.width, self.biased)?;
        let wide = match gate {
            Some(gate) => net.gate(self.activation, gate, up)?,
            None => net.push(Op::Activate { input: up, function: self.activation })?,
        };
        net.project(wide, "down_proj", net.width(x), self.biased)
    }
}

/// The routed experts of a layer.
pub(crate) struct Mixture {
    pub count: usize,
    pub expert: Mlp,
    pub function: Gating,
    pub router: Router,
}

impl Mixture {
    /// Experts like `expert`, weighted by a softmax over the chosen ones.
    pub fn new(config: &Config, expert: Mlp) -> Result<Self> {
        let first_of = |keys: &[&'static str]| {
            keys.iter().copied().find(|key| config.has(key)).unwrap_or(keys[0])
        };
        let top_k = config.size(first_of(&["num_experts_per_tok", "top_k_experts"]))?;
        Ok(Self {
            count: config.repeats(first_of(&[
                "num_experts",
                "num_local_experts",
                "n_routed_experts",
            ]))?,
            expert,
            function: Gating::Plain(expert.activation),
            router: Router {
                scoring: Scoring::Softmax,
                choice_bias: None,
                groups: None,
                top_k,
                normalize: true,
                factors: None,
            },
        })
    }

    /// Scores by sigmoid, chooses with the gate's correction, and multiplies the weights by `factor`.
    pub fn score_by_sigmoid(&mut self, net: &Net<'_>, factor: f32) -> Result<()> {
        self.router.scoring = Scoring::Sigmoid;
        self.router.choice_bias = Some(net.vector("gate.e_score_correction_bias", self.count)?);
        self.router.factors = Some(vec![factor; self.count].into());
        Ok(())
    }

    /// Applies the experts that `logits` pick.
    pub fn apply(self, net: &mut Net<'_>, input: Value, logits: Value) -> Result<Value> {
        let Mlp { width, gated, biased, .. } = self.expert;
        let (experts, outer) = (&net.path("experts"), net.width(input));
        let stack = |projection, rows, cols| {
            net.weights.experts(Stack {
                experts,
                projection,
                count: self.count,
                rows,
                cols,
                biased,
            })
        };
        let mut gates =
            if gated { stack("gate_proj", width, outer)? } else { Vec::new() }.into_iter();
        let pairs =
            stack("up_proj", width, outer)?.into_iter().zip(stack("down_proj", outer, width)?);
        let experts = pairs.map(|(up, down)| Expert { gate: gates.next(), up, down }).collect();
        net.push(Op::Experts(Experts {
            input,
            logits,
            router: self.router,
            function: self.function,
            experts,
        }))
    }
}
