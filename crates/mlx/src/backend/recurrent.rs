//! Operations that carry a fixed amount of state from token to token, all in `f32`.

use emelex_plan::{Activation, Convolution, GatedDelta, Scan};
use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype, fast, ops};

use super::arrays::{indices, join, len, scalar, shaped, vector, wide};
use super::functions::{self, softplus};
use super::model::{Batch, Builder, Step, single};
use super::raw::slice;
use super::recurrence::Recurrence;

/// Gives the outputs and the next state, from the state and some tokens' inputs.
trait Advance: Fn(&Array, &[Array]) -> Result<[Array; 2]> + Clone + Send + 'static {}
impl<F: Fn(&Array, &[Array]) -> Result<[Array; 2]> + Clone + Send + 'static> Advance for F {}

/// Takes a place in every sequence's state, and gives what advances it for a batch.
fn carry<A: Advance>(
    builder: &mut Builder<'_>,
    shape: &[usize],
    advance: A,
) -> impl Fn(&[Array], &mut Batch<'_>) -> Result<Array> + Send + use<A> {
    let shape: Vec<i32> = shape.iter().map(|&len| len as i32).collect();
    let slot = builder.carried.len();
    builder.carried.push(shape.clone());
    move |inputs, batch| {
        batch.each_part(inputs, |part, inputs| {
            let before = match part.state.carried[slot].take() {
                Some(before) => before,
                None => ops::zeros_dtype(&shape, Dtype::Float32)?,
            };
            let [outputs, after] = advance(&before, inputs)?;
            part.state.carried[slot] = Some(after);
            if part.tentative {
                let (advance, inputs) = (advance.clone(), inputs.to_vec());
                part.state.replays.push(Box::new(move |accepted| {
                    if accepted == 0 {
                        return Ok(before.clone());
                    }
                    let inputs = inputs.iter().map(|input| slice(input, 0, 0..accepted));
                    let [_, after] = advance(&before, &inputs.collect::<Result<Vec<_>>>()?)?;
                    Ok(after)
                }));
            }
            Ok(outputs)
        })
    }
}

pub fn convolve(builder: &mut Builder<'_>, op: &Convolution) -> Step {
    let (taps, width) = (op.taps, op.weight.len() / op.taps);
    let weight = Array::from_slice(&op.weight, &[width as i32, taps as i32, 1]);
    let bias = op.bias.as_deref().map(vector);
    let advance = carry(builder, &[taps - 1, width], move |before: &Array, inputs: &[Array]| {
        let (all, count) = (join(&[before.clone(), inputs[0].clone()], 0)?, len(&inputs[0], 0));
        let sums = ops::conv1d(all.expand_dims(0)?, &weight, 1, 0, 1, width as i32)?;
        // A view would keep all the rows alive.
        Ok([shaped(&sums, [count, width])?, slice(&all, 0, count..count + taps - 1)?.contiguous()?])
    });
    single(move |inputs, batch| {
        let sums = advance(&[wide(&inputs[0])?], batch)?;
        let sums = bias.as_ref().map_or(Ok(sums.clone()), |bias| sums.add(bias))?;
        functions::activate(Activation::Silu, &sums)
    })
}

/// `count` heads of `dim` columns from `start`, as `[tokens, count, dim]`.
fn heads(rows: &Array, start: usize, count: usize, dim: usize) -> Result<Array> {
    shaped(&slice(rows, 1, start..start + count * dim)?, [len(rows, 0), count, dim])
}

fn recur(
    builder: &mut Builder<'_>,
    recurrence: Recurrence,
) -> impl Fn(&[Array], &mut Batch<'_>) -> Result<Array> + Send + use<> {
    let shape = [recurrence.heads, recurrence.value_dim, recurrence.key_dim];
    let advance: fn(&Recurrence, &Array, &[Array]) -> _ = Recurrence::token_by_token;
    #[cfg(feature = "metal")]
    let advance = if recurrence.kernel_agrees() { Recurrence::in_one_kernel } else { advance };
    carry(builder, &shape, move |before: &Array, inputs: &[Array]| {
        advance(&recurrence, before, inputs)
    })
}

pub fn gated_delta(builder: &mut Builder<'_>, op: &GatedDelta) -> Step {
    let GatedDelta { key_heads, key_dim, value_dim, .. } = *op;
    let (count, rate, step_bias) = (op.value_heads(), vector(&op.rate), vector(&op.step_bias));
    let owners = indices((0..count).map(|head| op.key_head(head)));
    let advance = recur(builder, Recurrence { heads: count, key_dim, value_dim, is_delta: true });
    single(move |inputs, batch| {
        let (input, size) = (wide(&inputs[0])?, key_dim as f32);
        let unit = |start, length: f32| {
            let normed =
                fast::rms_norm(heads(&input, start, key_heads, key_dim)?, None, 1e-6 / size)?;
            normed.multiply(scalar(length / size.sqrt()))?.take_axis(&owners, 1)
        };
        let factors = [inputs[1].clone(), step_bias.clone(), rate.clone()];
        let decay = functions::fused("decay".into(), &factors, |x| {
            softplus(&x[0].add(&x[1])?)?.multiply(&x[2])?.exp()
        })?;
        let tokens = [
            unit(0, size.sqrt().recip())?,
            unit(key_heads * key_dim, 1.0)?,
            heads(&input, 2 * key_heads * key_dim, count, value_dim)?,
            decay,
            functions::activate(Activation::Sigmoid, &inputs[2])?,
        ];
        shaped(&advance(&tokens, batch)?, [len(&input, 0), count * value_dim])
    })
}

pub fn scan(builder: &mut Builder<'_>, op: &Scan) -> Step {
    let Scan { head_dim, groups, state_dim, step_limits, .. } = *op;
    let (count, width) = (op.heads(), op.heads() * head_dim);
    let [rate, step_bias, skip] = [&op.rate, &op.step_bias, &op.skip].map(|values| vector(values));
    let owners = indices((0..count).map(|head| head / (count / groups)));
    let recurrence =
        Recurrence { heads: count, key_dim: state_dim, value_dim: head_dim, is_delta: false };
    let advance = recur(builder, recurrence);
    single(move |inputs, batch| {
        let input = wide(&inputs[0])?;
        let shared = |start| heads(&input, start, groups, state_dim)?.take_axis(&owners, 1);
        let interval = ops::clip(softplus(&inputs[1].add(&step_bias)?)?, step_limits)?;
        let values = heads(&input, 0, count, head_dim)?;
        let tokens = [
            shared(width + groups * state_dim)?,
            shared(width)?,
            values.clone(),
            interval.multiply(&rate)?.exp()?,
            interval,
        ];
        let outputs = advance(&tokens, batch)?.add(values.multiply(skip.expand_dims(1)?)?)?;
        shaped(&outputs, [len(&input, 0), width])
    })
}
