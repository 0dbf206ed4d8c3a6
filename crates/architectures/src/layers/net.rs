//! A plan under construction, with the weights and config that it is built from.

use std::sync::Arc;

use emelex_plan::{Activation, Gating, Linear, Op, Plan, PlanBuilder, Rope, Value, Vector};

use crate::Result;
use crate::config::Config;
use crate::weights::{Conventions, Weights};

/// Tensor names are relative to the scope that [`Net::within`] has entered.
pub(crate) struct Net<'a> {
    pub config: &'a Config,
    pub hidden: usize,
    /// What every norm adds to its mean square.
    pub eps: f32,
    /// What [`Net::norm`] adds to its stored weight.
    norm_offset: f32,
    pub(super) context: usize,
    pub(super) weights: &'a dyn Weights,
    pub(super) plan: PlanBuilder,
    pub(super) ropes: Vec<Arc<Rope>>,
    scope: String,
}

impl<'a> Net<'a> {
    pub fn new(config: &'a Config, weights: &'a dyn Weights) -> Result<Self> {
        Ok(Self {
            config,
            hidden: config.size("hidden_size")?,
            eps: config.positive(if config.has("layer_norm_epsilon") {
                "layer_norm_epsilon"
            } else {
                "rms_norm_eps"
            })?,
            norm_offset: 0.0,
            context: config.length("max_position_embeddings")?,
            weights,
            plan: PlanBuilder::default(),
            ropes: Vec::new(),
            scope: String::new(),
        })
    }

    /// The plan and the declared context length.
    pub fn finish(self) -> Result<(Plan, usize)> {
        Ok((self.plan.finish()?, self.context))
    }

    pub fn conventions(&self) -> Conventions {
        self.weights.conventions()
    }

    /// Declares that this family's norms multiply by `1 + weight`.
    pub fn centre_norms_on_one(&mut self) {
        self.norm_offset = if self.conventions().norms_hold_offset { 0.0 } else { 1.0 };
    }

    pub fn within<T>(
        &mut self,
        module: &str,
        build: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let outer = self.scope.len();
        self.scope.extend([module, "."]);
        let result = build(self);
        self.scope.truncate(outer);
        result
    }

    /// Passes `x` through one layer for each item of `kinds`, each in its own scope.
    pub fn layers<K>(
        &mut self,
        x: Value,
        kinds: impl IntoIterator<Item = K>,
        mut layer: impl FnMut(&mut Self, Value, K) -> Result<Value>,
    ) -> Result<Value> {
        kinds.into_iter().enumerate().try_fold(x, |x, (index, kind)| {
            self.within(&format!("layers.{index}"), |net| layer(net, x, kind))
        })
    }

    /// `x + module(norm(x))`, with `build` in the module's scope.
    pub fn residual(
        &mut self,
        x: Value,
        norm: &str,
        module: &str,
        build: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        let input = self.norm(x, norm)?;
        let change = self.within(module, |net| build(net, input))?;
        self.add(x, change)
    }

    /// `x + after(build(before(x)))`, where `before` and `after` are norms.
    pub fn sandwich(
        &mut self,
        x: Value,
        [before, after]: [&str; 2],
        build: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        let input = self.norm(x, before)?;
        let change = build(self, input)?;
        let change = self.norm(change, after)?;
        self.add(x, change)
    }

    pub(super) fn path(&self, name: &str) -> String {
        format!("{}{name}", self.scope)
    }

    pub fn discard(&self, module: &str) {
        self.weights.discard(&self.path(module));
    }

    pub fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.weights.values(&self.path(name), shape)
    }

    pub fn vector(&self, name: &str, len: usize) -> Result<Vector> {
        self.values(name, &[len]).map(Vector::from)
    }

    /// The weights of a projection from the width of `input` to `rows`.
    pub fn linear(&self, input: Value, module: &str, rows: usize, biased: bool) -> Result<Linear> {
        let weight = self.weights.matrix(&self.path(module), rows, self.width(input))?;
        Ok(Linear {
            weight,
            bias: biased.then(|| self.vector(&format!("{module}.bias"), rows)).transpose()?,
        })
    }

    /// The weights of projections that a checkpoint may store one below the other, as `fused`.
    pub fn linears<const N: usize>(
        &self,
        input: Value,
        fused: &str,
        parts: [(&str, usize); N],
        biased: bool,
    ) -> Result<[Linear; N]> {
        if !self.weights.has(&self.path(fused)) {
            return try_map(parts, |(module, rows)| self.linear(input, module, rows, biased));
        }
        let whole = self.linear(input, fused, parts.iter().map(|(_, rows)| rows).sum(), biased)?;
        split(&whole, parts.map(|(_, rows)| rows))
    }

    pub fn width(&self, value: Value) -> usize {
        self.plan.width(value)
    }

    pub fn push(&mut self, op: Op) -> Result<Value> {
        Ok(self.plan.push(op)?)
    }

    pub fn project(
        &mut self,
        input: Value,
        module: &str,
        rows: usize,
        biased: bool,
    ) -> Result<Value> {
        let linear = self.linear(input, module, rows, biased)?;
        self.push(Op::Linear { input, linear })
    }

    /// Applies each projection to `input`. They end up side by side, where a backend can fuse them.
    pub fn project_each<const N: usize>(
        &mut self,
        input: Value,
        linears: [Linear; N],
    ) -> Result<[Value; N]> {
        try_map(linears, |linear| self.push(Op::Linear { input, linear }))
    }

    /// One stored projection whose outputs are runs of these widths.
    pub fn project_runs<const N: usize>(
        &mut self,
        input: Value,
        module: &str,
        widths: [usize; N],
        biased: bool,
    ) -> Result<[Value; N]> {
        let whole = self.linear(input, module, widths.iter().sum(), biased)?;
        self.project_each(input, split(&whole, widths)?)
    }

    pub fn norm(&mut self, input: Value, module: &str) -> Result<Value> {
        self.head_norm(input, module, self.width(input))
    }

    /// Normalizes each run of `head_dim` columns with the same weight.
    pub fn head_norm(&mut self, input: Value, module: &str, head_dim: usize) -> Result<Value> {
        self.norms(input, &[module], head_dim)
    }

    /// Normalizes each run of `group` columns with the weight of each module in turn.
    pub fn norms(&mut self, input: Value, modules: &[&str], group: usize) -> Result<Value> {
        let weights =
            modules.iter().map(|module| self.values(&format!("{module}.weight"), &[group]));
        let weight = weights.collect::<Result<Vec<_>>>()?.concat();
        self.norm_with(
            input,
            group,
            Some(weight.iter().map(|weight| weight + self.norm_offset).collect()),
        )
    }

    pub fn norm_with(
        &mut self,
        input: Value,
        group: usize,
        weight: Option<Vector>,
    ) -> Result<Value> {
        self.push(Op::Norm { input, group, weight, eps: self.eps })
    }

    pub fn add(&mut self, left: Value, right: Value) -> Result<Value> {
        self.push(Op::Add { left, right })
    }

    pub fn scale(&mut self, input: Value, factor: f32) -> Result<Value> {
        if factor == 1.0 { Ok(input) } else { self.push(Op::Scale { input, factor }) }
    }

    pub fn softcap(&mut self, input: Value, cap: Option<f32>) -> Result<Value> {
        cap.map_or(Ok(input), |cap| {
            self.push(Op::Activate { input, function: Activation::Softcap(cap) })
        })
    }

    /// `function(gate) × value`. A narrower gate gives one factor to each equal run of `value`.
    pub fn gate(&mut self, function: Activation, gate: Value, value: Value) -> Result<Value> {
        if self.width(gate) == self.width(value) {
            return self.push(Op::Gated { gate, up: value, function: Gating::Plain(function) });
        }
        let right = self.push(Op::Activate { input: gate, function })?;
        self.push(Op::Multiply { left: value, right })
    }
}

/// The given outputs of a projection, in the given order.
pub(crate) fn select(linear: &Linear, rows: impl Iterator<Item = usize> + Clone) -> Result<Linear> {
    let weight = linear.weight.select(rows.clone())?;
    Ok(Linear {
        weight,
        bias: linear.bias.as_ref().map(|bias| rows.map(|row| bias[row]).collect()),
    })
}

fn split<const N: usize>(whole: &Linear, widths: [usize; N]) -> Result<[Linear; N]> {
    let mut end = 0;
    try_map(widths, |width| {
        end += width;
        select(whole, end - width..end)
    })
}

fn try_map<T, U, const N: usize>(
    items: [T; N],
    convert: impl FnMut(T) -> Result<U>,
) -> Result<[U; N]> {
    let converted = items.into_iter().map(convert).collect::<Result<Vec<_>>>()?;
    Ok(converted.try_into().unwrap_or_else(|_| unreachable!("mapping keeps the length")))
}
