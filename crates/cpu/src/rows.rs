//! Operations that treat each token alone.

use emelex_plan::{Op, Rope, Value, position_scale};

use crate::pool::Pool;
use crate::simd::{LANES, Simd, math};

/// What a row operation may know about its tokens.
pub struct Tokens<'a> {
    pub positions: &'a [usize],
    /// For [`Op::Rope`], what [`turns`] gave.
    pub turns: &'a [f32],
}

/// For each position, all the sines and then all the cosines.
pub fn turns(pool: &mut Pool, rope: &Rope, positions: &[usize]) -> Vec<f32> {
    let pairs = rope.frequencies.len();
    let mut turns = vec![0.0; positions.len() * 2 * pairs];
    pool.for_rows(&mut turns, (2 * pairs).max(1), |row, turns| {
        for (pair, turn) in rope.turns(positions[row]).enumerate() {
            (turns[pair], turns[pairs + pair]) = turn;
        }
    });
    turns
}

/// Computes one token's `output`. `read` gives that token's row of a value.
pub fn evaluate<'a, S: Simd>(
    s: S,
    op: &Op,
    tokens: &Tokens<'_>,
    row: usize,
    read: &dyn Fn(Value) -> &'a [f32],
    output: &mut [f32],
) {
    s.run(
        #[inline(always)]
        || match op {
            Op::Norm { input, group, weight, eps } => {
                for (index, (input, output)) in
                    read(*input).chunks(*group).zip(output.chunks_mut(*group)).enumerate()
                {
                    let factor =
                        (math::sum_of_squares(s, input) / *group as f32 + eps).sqrt().recip();
                    match weight {
                        Some(weight) => combine(
                            output,
                            input,
                            &weight[index * group % weight.len()..],
                            |x, weight| x * factor * weight,
                        ),
                        None => scale(output, input, factor),
                    }
                }
            }
            Op::Rope { input, rope } => {
                let pairs = rope.frequencies.len();
                let (sines, cosines) = tokens.turns[row * 2 * pairs..][..2 * pairs].split_at(pairs);
                for (input, output) in
                    read(*input).chunks(rope.head_dim).zip(output.chunks_mut(rope.head_dim))
                {
                    for at in (0..pairs).step_by(LANES) {
                        let (sin, cos) = (s.load_some(&sines[at..]), s.load_some(&cosines[at..]));
                        let (first, second) =
                            (s.load_some(&input[at..]), s.load_some(&input[pairs + at..]));
                        s.store_some(
                            &mut output[at..pairs],
                            s.sub(s.mul(first, cos), s.mul(second, sin)),
                        );
                        s.store_some(
                            &mut output[pairs + at..2 * pairs],
                            s.mul_add(second, cos, s.mul(first, sin)),
                        );
                    }
                    if 2 * pairs < rope.head_dim {
                        output[2 * pairs..].copy_from_slice(&input[2 * pairs..]);
                    }
                }
            }
            Op::PositionScale { input, beta, period } => {
                scale(output, read(*input), position_scale(*beta, *period, tokens.positions[row]))
            }
            Op::Scale { input, factor } => scale(output, read(*input), *factor),
            Op::Add { left, right } => combine(output, read(*left), read(*right), |a, b| a + b),
            Op::Multiply { left, right } => match (read(*left), read(*right)) {
                (left, right) if left.len() == right.len() => {
                    combine(output, left, right, |a, b| a * b)
                }
                (left, right) => {
                    let run = left.len() / right.len();
                    for ((output, left), factor) in
                        output.chunks_mut(run).zip(left.chunks(run)).zip(right)
                    {
                        scale(output, left, *factor);
                    }
                }
            },
            Op::Activate { input, function } => {
                for (output, input) in output.chunks_mut(LANES).zip(read(*input).chunks(LANES)) {
                    s.store_some(output, math::activate(s, *function, s.load_some(input)));
                }
            }
            Op::Gated { gate, up, function } => {
                for ((output, gate), up) in output
                    .chunks_mut(LANES)
                    .zip(read(*gate).chunks(LANES))
                    .zip(read(*up).chunks(LANES))
                {
                    s.store_some(
                        output,
                        math::gate(s, *function, s.load_some(gate), s.load_some(up)),
                    );
                }
            }
            Op::Slice { input, start, width } => {
                output.copy_from_slice(&read(*input)[*start..][..*width])
            }
            _ => unreachable!("only row operations are compiled to row steps"),
        },
    );
}

#[inline(always)]
fn combine(output: &mut [f32], left: &[f32], right: &[f32], function: impl Fn(f32, f32) -> f32) {
    for ((output, left), right) in output.iter_mut().zip(left).zip(right) {
        *output = function(*left, *right);
    }
}

#[inline(always)]
fn scale(output: &mut [f32], input: &[f32], factor: f32) {
    combine(output, input, input, |x, _| x * factor);
}
