//! Evaluates one node, and the operations that treat each token alone.

use super::{State, Table, dot, mixers};
use crate::{Experts, Linear, Op, Plan, Result, Rope, Value, position_scale};

/// The node's rows for the last `rows` tokens of `state`.
pub(super) fn evaluate(
    plan: &Plan,
    index: usize,
    values: &[Table],
    state: &mut State,
    rows: usize,
) -> Result<Table> {
    let start = state.tokens.len() - rows;
    let of = |value: &Value| &values[value.0];
    let each_row = |value: &Value, change: &dyn Fn(usize, &mut Vec<f32>)| {
        let mut table = of(value).clone();
        table.iter_mut().enumerate().for_each(|(offset, row)| change(start + offset, row));
        table
    };
    let recurrent = &mut state.recurrent[index];
    Ok(match &plan.nodes()[index].op {
        Op::Embed { table } => {
            let (open, mut result) = (table.open()?, vec![vec![0.0; table.cols()]; rows]);
            result
                .iter_mut()
                .zip(&state.tokens[start..])
                .for_each(|(row, &token)| open.decode(token as usize, row));
            result
        }
        Op::Input { width } => state.rows[start * width..].chunks(*width).map(Vec::from).collect(),
        Op::Linear { input, linear } => project(linear, of(input))?,
        Op::Norm { input, group, weight, eps } => each_row(input, &|_, row| {
            for run in row.chunks_mut(*group) {
                let divisor = (dot(run, run) / *group as f32 + eps).sqrt();
                run.iter_mut().for_each(|x| *x /= divisor);
            }
            row.iter_mut()
                .zip(weight.as_deref().unwrap_or_default().iter().cycle())
                .for_each(|(x, weight)| *x *= weight);
        }),
        Op::Rope { input, rope } => each_row(input, &|position, row| rotate(rope, position, row)),
        Op::PositionScale { input, beta, period } => each_row(input, &|position, row| {
            row.iter_mut().for_each(|x| *x *= position_scale(*beta, *period, position))
        }),
        Op::Add { left, right } => combine(of(left), of(right), |a, b| a + b),
        Op::Multiply { left, right } => combine(of(left), of(right), |a, b| a * b),
        Op::Gated { gate, up, function } => {
            combine(of(gate), of(up), |gate, up| function.apply(gate, up))
        }
        Op::Scale { input, factor } => map(of(input), |x| x * factor),
        Op::Activate { input, function } => map(of(input), |x| function.apply(x)),
        Op::Slice { input, start, width } => {
            of(input).iter().map(|row| row[*start..start + width].to_vec()).collect()
        }
        Op::Attention(op) => {
            let (keys, stored) = &mut state.caches[op.cache.0];
            if let Some((key, value)) = &op.append {
                keys.extend_from_slice(of(key));
                stored.extend_from_slice(of(value));
            }
            let cache = plan.caches()[op.cache.0];
            let seen = of(&op.query).iter().zip(start + 1..);
            seen.map(|(query, count)| {
                mixers::attend(op, cache, query, &keys[..count], &stored[..count])
            })
            .collect()
        }
        Op::Convolution(op) => {
            of(&op.input).iter().map(|row| mixers::convolve(op, row, recurrent)).collect()
        }
        Op::GatedDelta(op) => {
            let token = |row: usize| {
                [&op.input, &op.step, &op.strength].map(|value| of(value)[row].as_slice())
            };
            (0..rows).map(|row| mixers::gated_delta(op, token(row), recurrent)).collect()
        }
        Op::Scan(op) => of(&op.input)
            .iter()
            .zip(of(&op.step))
            .map(|(input, step)| mixers::scan(op, input, step, recurrent))
            .collect(),
        Op::Experts(op) => mix(op, of(&op.input), of(&op.logits))?,
    })
}

fn map(table: &Table, function: impl Fn(f32) -> f32) -> Table {
    table.iter().map(|row| row.iter().map(|&x| function(x)).collect()).collect()
}

/// Pairs each column of `left` with the column of `right` that spans it.
fn combine(left: &Table, right: &Table, function: impl Fn(f32, f32) -> f32) -> Table {
    let row = |(left, right): (&Vec<f32>, &Vec<f32>)| {
        let run = left.len() / right.len();
        left.iter().enumerate().map(|(column, &x)| function(x, right[column / run])).collect()
    };
    left.iter().zip(right).map(row).collect()
}

fn project(linear: &Linear, input: &Table) -> Result<Table> {
    let matrix = linear.weight.open()?;
    let mut weights = vec![0.0; linear.weight.cols()];
    let mut result = vec![vec![0.0; linear.weight.rows()]; input.len()];
    // A block of tokens stays in the processor's cache while the weights pass.
    for (input, result) in input.chunks(64).zip(result.chunks_mut(64)) {
        for output in 0..linear.weight.rows() {
            matrix.decode(output, &mut weights);
            let bias = linear.bias.as_ref().map_or(0.0, |bias| bias[output]);
            result
                .iter_mut()
                .zip(input)
                .for_each(|(result, row)| result[output] = dot(&weights, row) + bias);
        }
    }
    Ok(result)
}

fn rotate(rope: &Rope, position: usize, row: &mut [f32]) {
    let pairs = rope.frequencies.len();
    for (index, (sin, cos)) in rope.turns(position).enumerate() {
        for head in row.chunks_mut(rope.head_dim) {
            let (first, second) = (head[index], head[index + pairs]);
            head[index] = first * cos - second * sin;
            head[index + pairs] = second * cos + first * sin;
        }
    }
}

fn mix(op: &Experts, input: &Table, logits: &Table) -> Result<Table> {
    let mut assigned = vec![Vec::new(); op.experts.len()];
    for (token, logits) in logits.iter().enumerate() {
        op.router
            .choose(logits)
            .into_iter()
            .for_each(|(expert, weight)| assigned[expert].push((token, weight)));
    }
    let mut result = vec![vec![0.0; op.experts[0].down.weight.rows()]; input.len()];
    for (expert, assigned) in
        op.experts.iter().zip(assigned).filter(|(_, assigned)| !assigned.is_empty())
    {
        let rows = assigned.iter().map(|&(token, _)| input[token].clone()).collect();
        let up = project(&expert.up, &rows)?;
        let hidden = match &expert.gate {
            Some(gate) => {
                combine(&project(gate, &rows)?, &up, |gate, up| op.function.apply(gate, up))
            }
            None => map(&up, |up| op.function.apply(up, 1.0)),
        };
        for (row, (token, weight)) in project(&expert.down, &hidden)?.iter().zip(assigned) {
            result[token].iter_mut().zip(row).for_each(|(sum, x)| *sum += weight * x);
        }
    }
    Ok(result)
}
