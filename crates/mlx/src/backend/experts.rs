//! Mixtures of experts. Routing stays on the device.

use emelex_plan::{Activation, Expert, ExpertGroups, Experts, Gating, Linear, Router, Scoring};
use mlx_rs::error::Result;
use mlx_rs::{Array, ops};

use super::arrays::{len, scalar, shaped, vector, wide};
use super::functions;
use super::model::{Builder, Step, single};
use super::raw::slice;
use super::weights::Product;

/// From this many picks on, sorting them by expert saves more reading than it costs.
const MANY_PICKS: usize = 64;

/// The places of the `count` highest of each row. The sort is stable, so the lower place wins a tie.
fn best(values: &Array, count: usize) -> Result<Array> {
    slice(&ops::argsort_axis(values.negative()?, 1)?, 1, 0..count)
}

fn bar_groups(ranks: &Array, groups: ExpertGroups) -> Result<Array> {
    let (rows, size) = (len(ranks, 0), len(ranks, 1) / groups.count);
    let grouped = shaped(ranks, [rows, groups.count, size])?;
    let merits = slice(&ops::sort_axis(&grouped, 2)?, 2, size - 2..size)?.sum_axis(2, false)?;
    let places = ops::argsort_axis(best(&merits, groups.count)?, 1)?;
    let is_kept = places.lt(Array::from_int(groups.keep as i32))?.expand_dims(2)?;
    ops::select(is_kept, grouped, scalar(f32::NEG_INFINITY))?.reshape(ranks.shape())
}

/// Gives each row's experts and their weights.
fn router(router: &Router) -> impl Fn(&Array) -> Result<(Array, Array)> + Send + use<> {
    let Router { scoring, groups, top_k, normalize, .. } = *router;
    let [bias, factors] = [&router.choice_bias, &router.factors].map(|x| x.as_deref().map(vector));
    move |logits| {
        let scores = match scoring {
            Scoring::Softmax => ops::softmax_axis(wide(logits)?, 1, true)?,
            Scoring::Sigmoid => functions::activate(Activation::Sigmoid, logits)?,
        };
        let ranks = bias.as_ref().map_or(Ok(scores.clone()), |bias| scores.add(bias))?;
        let ranks = groups.map_or(Ok(ranks.clone()), |groups| bar_groups(&ranks, groups))?;
        let picks = best(&ranks, top_k)?;
        let mut weights = scores.take_along_axis(&picks, 1)?;
        if normalize {
            weights = weights.divide(weights.sum_axis(1, true)?.add(scalar(1e-20))?)?;
        }
        if let Some(factors) = &factors {
            weights = weights.multiply(factors.take(&picks)?)?;
        }
        Ok((picks, weights))
    }
}

struct Networks {
    /// The gate, if any, and the up projection: one product if they have one format.
    widening: Vec<Product>,
    down: Product,
    hidden: usize,
    function: Gating,
}

impl Networks {
    fn new(builder: &Builder<'_>, op: &Experts) -> emelex_plan::Result<Self> {
        let stack = |range: std::ops::Range<usize>| {
            let own = |expert| Expert::projections(expert).take(range.end).skip(range.start);
            let linears: Vec<&Linear> = op.experts.iter().flat_map(own).collect();
            builder.product(&linears, Some(op.experts.len()))
        };
        let Expert { gate, up, .. } = &op.experts[0];
        let widening = match gate {
            None => vec![stack(0..1)?],
            Some(gate) if gate.weight.format() == up.weight.format() => vec![stack(0..2)?],
            Some(_) => vec![stack(0..1)?, stack(1..2)?],
        };
        let last = 1 + usize::from(gate.is_some());
        let (hidden, function) = (up.weight.rows(), op.function);
        Ok(Self { widening, down: stack(last..last + 1)?, hidden, function })
    }

    fn apply(&self, input: &Array, picks: &Array, are_sorted: bool) -> Result<Array> {
        let mut halves = Vec::new();
        for product in &self.widening {
            let all = product.apply_picked(input, picks, are_sorted)?;
            let axis = all.ndim() - 1;
            for start in (0..len(&all, axis)).step_by(self.hidden) {
                halves.push(slice(&all, axis, start..start + self.hidden)?);
            }
        }
        let up = halves.get(1).cloned().unwrap_or_else(|| scalar(1.0));
        self.down.apply_picked(&functions::gate(self.function, &halves[0], &up)?, picks, are_sorted)
    }
}

pub fn mix(builder: &Builder<'_>, op: &Experts) -> emelex_plan::Result<Step> {
    let (networks, route, top_k) =
        (Networks::new(builder, op)?, router(&op.router), op.router.top_k);
    Ok(single(move |inputs, _| {
        let ((picks, weights), rows) = (route(&inputs[1])?, len(&inputs[0], 0));
        let input = inputs[0].expand_dims(1)?;
        let results = if rows * top_k < MANY_PICKS {
            networks.apply(&input.expand_dims(1)?, &picks, false)?
        } else {
            let picks = shaped(&picks, [rows * top_k])?;
            let order = ops::argsort(&picks)?;
            let tokens = order.floor_divide(Array::from_slice(&[top_k as u32], &[]))?;
            let sorted =
                networks.apply(&input.take_axis(tokens, 0)?, &picks.take(&order)?, true)?;
            sorted.take_axis(ops::argsort(order)?, 0)?
        };
        let results = results.reshape(&[rows as i32, top_k as i32, -1])?;
        results.multiply(weights.expand_dims(2)?)?.sum_axis(1, false)
    }))
}
