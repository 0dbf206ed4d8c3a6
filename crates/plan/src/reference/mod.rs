//! The float32 reference backend: each operation written as its formula, and nothing tuned.

mod mixers;
mod ops;

use std::io::{Read, Write};

use crate::host::{self, Chunk, HostProgram, Machine};
use crate::{Backend, Error, Limits, Plan, Program, Result};

/// The backend that all others are measured against. It is slow.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reference;

impl Backend for Reference {
    fn describe(&self) -> String {
        "reference (float32)".into()
    }

    fn available_memory(&self) -> Result<u64> {
        Ok(host::available_memory())
    }

    fn resident_bytes(&self, plan: &Plan, _: &Limits) -> u64 {
        plan.footprint().weights
    }

    fn compile(&self, plan: &Plan, limits: &Limits) -> Result<Box<dyn Program>> {
        Ok(Box::new(HostProgram::new(
            Interpreter { plan: plan.clone(), logits: Vec::new(), features: Vec::new() },
            plan,
            limits,
        )))
    }
}

struct Interpreter {
    plan: Plan,
    logits: Vec<f32>,
    features: Vec<f32>,
}

/// One row for each token.
type Table = Vec<Vec<f32>>;

#[derive(Clone, Default)]
struct State {
    /// Truncating and importing replay these, which cannot be wrong in a way of its own.
    tokens: Vec<u32>,
    rows: Vec<f32>,
    /// The keys and the values of each cache.
    caches: Vec<(Table, Table)>,
    /// What each node carries from token to token.
    recurrent: Vec<Vec<f32>>,
}

impl Interpreter {
    /// Appends `tokens` and returns the logits of the last `outputs` of them, and the features.
    fn extend(&self, state: &mut State, tokens: &[u32], outputs: usize) -> Result<[Table; 2]> {
        let nodes = self.plan.nodes();
        if state.tokens.is_empty() {
            state.caches = vec![Default::default(); self.plan.caches().len()];
            state.recurrent = nodes.iter().map(|node| vec![0.0; node.op.recurrent_len()]).collect();
        }
        let mut last_reader = vec![usize::MAX; nodes.len()];
        for (index, node) in nodes.iter().enumerate() {
            node.op.inputs().iter().for_each(|input| last_reader[input.0] = index);
        }
        state.tokens.extend(tokens);
        let mut values: Vec<Table> = Vec::new();
        let (mut rows, mut features) = (tokens.len(), Table::new());
        let tail_start = self.plan.tail_start();
        for (index, node) in nodes.iter().enumerate() {
            if index == tail_start {
                values
                    .iter_mut()
                    .for_each(|table| drop(table.drain(..table.len().saturating_sub(outputs))));
                rows = outputs;
            }
            values.push(ops::evaluate(&self.plan, index, &values, state, rows)?);
            if self.plan.features().is_some_and(|(value, _)| value.0 == index) {
                features = values[index].clone();
            }
            for input in node.op.inputs().iter().filter(|input| last_reader[input.0] == index) {
                values[input.0] = Table::new();
            }
        }
        let mut logits = values.pop().unwrap_or_default();
        Ok([logits.split_off(rows - outputs), features])
    }

    fn replay(&self, tokens: &[u32], rows: &[f32]) -> Result<State> {
        let mut state = State { rows: rows.into(), ..State::default() };
        self.extend(&mut state, tokens, 0)?;
        Ok(state)
    }

    fn fed_floats(&self, length: usize) -> usize {
        length * self.plan.input_width().unwrap_or(0)
    }
}

impl Machine for Interpreter {
    type State = State;
    const STATE_TAG: &'static str = "reference 1";

    fn run(&mut self, chunks: &mut [Chunk<'_, State>]) -> Result<&[f32]> {
        self.logits.clear();
        self.features.clear();
        for chunk in chunks {
            chunk.state.rows.extend(chunk.rows);
            let [logits, features] = self.extend(&mut chunk.state, chunk.tokens, chunk.outputs)?;
            self.logits.extend(logits.into_iter().flatten());
            self.features.extend(features.into_iter().flatten());
        }
        Ok(&self.logits)
    }

    fn features(&self) -> &[f32] {
        &self.features
    }

    fn truncate(&mut self, state: &mut State, length: usize) -> Result<()> {
        *state = self.replay(&state.tokens[..length], &state.rows[..self.fed_floats(length)])?;
        Ok(())
    }

    fn export(&self, state: &State, _: usize, sink: &mut dyn Write) -> Result<()> {
        sink.write_all(bytemuck::cast_slice(&state.tokens))?;
        Ok(sink.write_all(bytemuck::cast_slice(&state.rows))?)
    }

    fn import(&mut self, length: usize, source: &mut dyn Read) -> Result<State> {
        let mut tokens = vec![0_u32; length];
        source.read_exact(bytemuck::cast_slice_mut(&mut tokens))?;
        let mut rows = vec![0.0; self.fed_floats(length)];
        source.read_exact(bytemuck::cast_slice_mut(&mut rows))?;
        if rows.is_empty() && tokens.iter().any(|&token| token as usize >= self.plan.vocabulary()) {
            return Err(Error::ForeignState);
        }
        self.replay(&tokens, &rows)
    }
}

/// A dot product in sixteen running sums, which rounds less than one and lets the compiler vectorise.
fn dot(left: &[f32], right: &[f32]) -> f32 {
    let ((left, left_tail), (right, right_tail)) =
        (left.as_chunks::<16>(), right.as_chunks::<16>());
    let mut sums = [0.0; 16];
    for (left, right) in left.iter().zip(right) {
        for lane in 0..16 {
            sums[lane] += left[lane] * right[lane];
        }
    }
    sums.iter().sum::<f32>() + left_tail.iter().zip(right_tail).map(|(a, b)| a * b).sum::<f32>()
}
