//! The gated delta rule and the state-space scan, a chunk of tokens at a time.
//!
//! Both decay a state `S`, add `k ⊗ u` to it and read `Sᵀq`. With `D(j, t)` the decay from token `j`
//! to token `t` of a chunk, and `D(t)` that from before the chunk:
//!
//! ```text
//! read(x, t) = D(t) Sᵀx + Σ_j D(j, t) (x · k_j) u_j
//! u_t        = strength × (v_t - read(k_t, t))    the scan leaves the read out
//! out_t      = read(q_t, t)
//! ```
//!
//! So the state is touched by matrix products alone, twice a chunk.
#![expect(unsafe_code, reason = "tasks write disjoint heads of the same rows")]

use emelex_plan::{Activation, GatedDelta, Scan};

use super::Run;
use crate::memory::{Buffer, Disjoint};
use crate::pool::Pool;
use crate::simd::{LANES, Lanes, Simd, math};
use crate::tile::{SmallProduct, Strided};

const CHUNK: usize = LANES;

/// Decays under this count as zero, which keeps slow subnormal numbers out of the products.
const FORGOTTEN: f32 = 1e-15;

#[derive(Clone, Copy)]
pub struct Shape {
    heads: usize,
    key_dim: usize,
    value_dim: usize,
}

impl Shape {
    pub fn state_lines(&self) -> usize {
        self.heads * self.key_dim * self.value_dim.div_ceil(LANES)
    }
}

/// What one token brings to one head.
#[derive(Clone, Copy, Default)]
pub struct Token<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    decay: f32,
    strength: f32,
    /// How much of the value goes straight to the output.
    skip: f32,
}

pub trait Rule: Sync {
    /// Whether queries and keys are normalised, and what the state holds is subtracted from values.
    const DELTA: bool;

    fn shape(&self) -> Shape;

    fn token<'a>(&self, inputs: &[&'a [f32]], row: usize, head: usize) -> Token<'a>;
}

impl Rule for GatedDelta {
    const DELTA: bool = true;

    fn shape(&self) -> Shape {
        Shape { heads: self.value_heads(), key_dim: self.key_dim, value_dim: self.value_dim }
    }

    fn token<'a>(&self, inputs: &[&'a [f32]], row: usize, head: usize) -> Token<'a> {
        let (keys, gate) = (self.key_heads * self.key_dim, row * self.value_heads() + head);
        let input = &inputs[0][row * (2 * keys + self.value_heads() * self.value_dim)..];
        let [query, key] = [0, keys]
            .map(|start| &input[start + self.key_head(head) * self.key_dim..][..self.key_dim]);
        let value = &input[2 * keys + head * self.value_dim..][..self.value_dim];
        Token {
            query,
            key,
            value,
            decay: self.decay(head, inputs[1][gate]),
            strength: Activation::Sigmoid.apply(inputs[2][gate]),
            skip: 0.0,
        }
    }
}

impl Rule for Scan {
    const DELTA: bool = false;

    fn shape(&self) -> Shape {
        Shape { heads: self.heads(), key_dim: self.state_dim, value_dim: self.head_dim }
    }

    fn token<'a>(&self, inputs: &[&'a [f32]], row: usize, head: usize) -> Token<'a> {
        let (values, keys) = (self.heads() * self.head_dim, self.groups * self.state_dim);
        let (input, group) =
            (&inputs[0][row * (values + 2 * keys)..], head / (self.heads() / self.groups));
        let [key, query] = [values, values + keys]
            .map(|start| &input[start + group * self.state_dim..][..self.state_dim]);
        let interval = self.interval(head, inputs[1][row * self.heads() + head]);
        let value = &input[head * self.head_dim..][..self.head_dim];
        Token {
            query,
            key,
            value,
            decay: (self.rate[head] * interval).exp(),
            strength: interval,
            skip: self.skip[head],
        }
    }
}

pub fn advance<S: Simd, R: Rule>(s: S, pool: &mut Pool, rule: &R, mut runs: Vec<Run<'_>>) {
    let shape = rule.shape();
    let width = shape.heads * shape.value_dim;
    let floats = runs.iter().map(|run| run.output.len() * shape.key_dim).sum();
    let heads = runs.iter_mut().flat_map(|run| {
        let (inputs, rows, output) =
            (&run.inputs, run.output.len() / width, Disjoint::new(run.output));
        let states = run.state.chunks_mut(shape.state_lines() / shape.heads).enumerate();
        states.map(move |(head, state)| (head, state, inputs, rows, output))
    });
    pool.for_each(heads, floats, |(head, state, inputs, rows, output), scratch| {
        for first in (0..rows).step_by(CHUNK) {
            let mut tokens = [Token::default(); CHUNK];
            let tokens = &mut tokens[..CHUNK.min(rows - first)];
            tokens
                .iter_mut()
                .zip(first..)
                .for_each(|(token, row)| *token = rule.token(inputs, row, head));
            let results =
                advance_chunk::<S, R>(s, shape, tokens, bytemuck::cast_slice_mut(state), scratch);
            for (result, row) in results.chunks(shape.value_dim.div_ceil(LANES)).zip(first..) {
                // SAFETY: a head of a sequence belongs to one task.
                let target =
                    unsafe { output.part(row * width + head * shape.value_dim, shape.value_dim) };
                target.copy_from_slice(&result.as_flattened()[..shape.value_dim]);
            }
        }
    });
}

/// Updates one head's state, and returns a padded output row for each token.
fn advance_chunk<'a, S: Simd, R: Rule>(
    s: S,
    shape: Shape,
    tokens: &[Token<'_>],
    state: &mut [Lanes],
    scratch: &'a mut Buffer,
) -> &'a [Lanes] {
    let (count, key_dim) = (tokens.len(), shape.key_dim);
    let (key_vectors, vectors) = (key_dim.div_ceil(LANES), shape.value_dim.div_ceil(LANES));
    let mut memory =
        scratch.carve((CHUNK * (2 * key_vectors + 3 * vectors + 2) + key_dim) * size_of::<Lanes>());
    // The probes are the queries, then the keys.
    let (probes, keys_across) =
        (memory.take::<Lanes>(2 * count * key_vectors), memory.take::<Lanes>(key_dim));
    let (reads, overlaps, updates) = (
        memory.take::<Lanes>(2 * count * vectors),
        memory.take::<Lanes>(2 * count),
        memory.take::<Lanes>(count * vectors),
    );
    s.run(
        #[inline(always)]
        || {
            keys_across.fill([0.0; LANES]);
            for (t, token) in tokens.iter().enumerate() {
                for (probe, source, length) in
                    [(t, token.query, key_dim as f32), (count + t, token.key, 1.0)]
                {
                    let factor = if R::DELTA {
                        ((math::sum_of_squares(s, source) + 1e-6) * length).sqrt().recip()
                    } else {
                        1.0
                    };
                    for (run, target) in
                        source.chunks(LANES).zip(&mut probes[probe * key_vectors..])
                    {
                        *target = s.lanes(s.mul(s.load_some(run), s.splat(factor)));
                    }
                }
                for (across, key) in
                    keys_across.iter_mut().zip(probes[(count + t) * key_vectors..].as_flattened())
                {
                    across[t] = *key;
                }
            }
        },
    );
    let (left, rows) = (
        Strided::rows(probes.as_flattened(), key_vectors * LANES),
        if R::DELTA { 2 * count } else { count },
    );
    SmallProduct {
        left,
        right: Strided::rows(state, vectors),
        rows,
        depth: key_dim,
        vectors,
        keep: 0.0,
    }
    .write(s, reads, vectors);
    SmallProduct {
        left,
        right: Strided::rows(keys_across, 1),
        rows,
        depth: key_dim,
        vectors: 1,
        keep: 0.0,
    }
    .write(s, overlaps, 1);

    let (mut since_start, mut since_token) = (1.0, [0.0; CHUNK]);
    for (t, token) in tokens.iter().enumerate() {
        for decay in since_token.iter_mut().chain([&mut since_start]) {
            *decay = if *decay * token.decay < FORGOTTEN { 0.0 } else { *decay * token.decay };
        }
        since_token[t] = 1.0;
        let read = |probe: usize, updates: &[Lanes], reads: &mut [Lanes]| {
            let weights: Lanes = std::array::from_fn(|j| overlaps[probe][j] * since_token[j]);
            let (left, right, depth) = (
                Strided::rows(&weights[..], 0),
                Strided::rows(updates, vectors),
                updates.len() / vectors,
            );
            SmallProduct { left, right, rows: 1, depth, vectors, keep: since_start }.write(
                s,
                &mut reads[probe * vectors..],
                0,
            );
        };
        if R::DELTA {
            read(count + t, &updates[..t * vectors], reads);
        }
        s.run(
            #[inline(always)]
            || {
                for (vector, value) in token.value.chunks(LANES).enumerate() {
                    let held = if R::DELTA {
                        s.load(&reads[(count + t) * vectors + vector])
                    } else {
                        s.splat(0.0)
                    };
                    updates[t * vectors + vector] =
                        s.lanes(s.mul(s.sub(s.load_some(value), held), s.splat(token.strength)));
                }
            },
        );
        read(t, &updates[..(t + 1) * vectors], reads);
        if !R::DELTA {
            reads[t * vectors..]
                .as_flattened_mut()
                .iter_mut()
                .zip(token.value)
                .for_each(|(out, value)| *out += token.skip * value);
        }
    }

    for (update, decay) in updates.chunks_mut(vectors).zip(since_token) {
        update.as_flattened_mut().iter_mut().for_each(|x| *x *= decay);
    }
    let (left, right) =
        (Strided::rows(keys_across.as_flattened(), CHUNK), Strided::rows(updates, vectors));
    SmallProduct { left, right, rows: key_dim, depth: count, vectors, keep: since_start }
        .write(s, state, vectors);
    &reads[..count * vectors]
}
