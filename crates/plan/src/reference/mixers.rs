//! The operations that look at earlier tokens, one new token at a time.

use super::dot;
use crate::formulas::softmax;
use crate::{Activation, Attention, Cache, Convolution, GatedDelta, Scan};

/// `keys` and `values` end with the query's own token.
pub(super) fn attend(
    op: &Attention,
    cache: Cache,
    query: &[f32],
    keys: &[Vec<f32>],
    values: &[Vec<f32>],
) -> Vec<f32> {
    let first = keys.len().saturating_sub(cache.window.unwrap_or(usize::MAX));
    let sharing = query.len() / cache.head_dim / cache.heads;
    let mut result = vec![0.0; query.len()];
    for (head, (query, result)) in
        query.chunks(cache.head_dim).zip(result.chunks_mut(cache.head_dim)).enumerate()
    {
        let columns = head / sharing * cache.head_dim..(head / sharing + 1) * cache.head_dim;
        let mut scores: Vec<f32> =
            keys[first..].iter().map(|key| dot(query, &key[columns.clone()]) * op.scale).collect();
        scores.extend(op.sinks.as_ref().map(|sinks| sinks[head]));
        softmax(&mut scores);
        for (weight, value) in scores.iter().zip(&values[first..]) {
            result.iter_mut().zip(&value[columns.clone()]).for_each(|(sum, x)| *sum += weight * x);
        }
    }
    result
}

/// `history` holds each column's last `taps - 1` inputs, oldest first.
pub(super) fn convolve(op: &Convolution, input: &[f32], history: &mut [f32]) -> Vec<f32> {
    let columns = history.chunks_mut(op.taps - 1).zip(op.weight.chunks(op.taps)).enumerate();
    let convolve = |(column, (history, weights)): (usize, (&mut [f32], &[f32]))| {
        let window = [history, &input[column..=column]].concat();
        history.copy_from_slice(&window[1..]);
        Activation::Silu
            .apply(dot(&window, weights) + op.bias.as_ref().map_or(0.0, |bias| bias[column]))
    };
    columns.map(convolve).collect()
}

/// `state` holds the transpose of each head's `S`.
pub(super) fn gated_delta(
    op: &GatedDelta,
    [input, step, strength]: [&[f32]; 3],
    state: &mut [f32],
) -> Vec<f32> {
    let (queries, rest) = input.split_at(op.key_heads * op.key_dim);
    let (keys, values) = rest.split_at(op.key_heads * op.key_dim);
    let mut result = Vec::with_capacity(values.len());
    for (head, state) in state.chunks_mut(op.key_dim * op.value_dim).enumerate() {
        let unit = |heads: &[f32]| {
            let columns = &heads[op.key_head(head) * op.key_dim..][..op.key_dim];
            let length = (dot(columns, columns) + 1e-6).sqrt();
            columns.iter().map(|x| x / length).collect::<Vec<_>>()
        };
        let (query, key) = (unit(queries), unit(keys));
        let (decay, strength) =
            (op.decay(head, step[head]), Activation::Sigmoid.apply(strength[head]));
        for (column, value) in state.chunks_mut(op.key_dim).zip(&values[head * op.value_dim..]) {
            column.iter_mut().for_each(|s| *s *= decay);
            let delta = (value - dot(column, &key)) * strength;
            column.iter_mut().zip(&key).for_each(|(s, k)| *s += k * delta);
            result.push(dot(column, &query) / (op.key_dim as f32).sqrt());
        }
    }
    result
}

/// `state` holds the transpose of each head's `S`.
pub(super) fn scan(op: &Scan, input: &[f32], step: &[f32], state: &mut [f32]) -> Vec<f32> {
    let (xs, rest) = input.split_at(op.heads() * op.head_dim);
    let (writes, reads) = rest.split_at(op.groups * op.state_dim);
    let mut result = Vec::with_capacity(xs.len());
    for (head, state) in state.chunks_mut(op.state_dim * op.head_dim).enumerate() {
        let group = head / (op.heads() / op.groups);
        let [write, read] = [writes, reads].map(|all| &all[group * op.state_dim..][..op.state_dim]);
        let interval = op.interval(head, step[head]);
        let decay = (op.rate[head] * interval).exp();
        for (column, x) in state.chunks_mut(op.state_dim).zip(&xs[head * op.head_dim..]) {
            column.iter_mut().zip(write).for_each(|(s, b)| *s = *s * decay + b * x * interval);
            result.push(dot(column, read) + op.skip[head] * x);
        }
    }
    result
}
