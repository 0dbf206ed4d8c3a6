//! Runs a schedule's steps over a batch.

use std::io::{Read, Write};
use std::ops::Range;

use emelex_plan::host::{Chunk, Machine};
use emelex_plan::{Attention, Features, Limits, Plan, Result, Rows, Value};

use crate::attention::{self, Geometry};
use crate::compile::{Action, Schedule, Step};
use crate::memory::Buffer;
use crate::pool::Pool;
use crate::product::{Cores, Input, Placement, Product};
use crate::rows::{self, Tokens};
use crate::simd::Simd;
use crate::state::{Keeper, State};
use crate::values::{Lent, Values};

pub struct CpuMachine<S> {
    schedule: Schedule,
    output: Value,
    features: Option<(Value, Features)>,
    /// The tokens of the last run.
    tokens: usize,
    executor: Executor<S>,
}

struct Executor<S> {
    cores: Cores<S>,
    keeper: Keeper,
    values: Values,
    /// Embedding tables stay in their files: a step reads only a few rows.
    tables: Vec<Rows>,
    scratch: Buffer,
}

/// The rows that the steps are working on: each chunk's last few tokens.
struct Batch {
    /// Each chunk's positions.
    spans: Vec<Range<usize>>,
    positions: Vec<usize>,
    tokens: Vec<u32>,
    /// The sines and cosines of each rope.
    turns: Vec<Vec<f32>>,
}

impl Batch {
    fn new(
        schedule: &Schedule,
        pool: &mut Pool,
        chunks: &[Chunk<'_, State>],
        rows_of: impl Fn(&Chunk<'_, State>) -> usize,
    ) -> Self {
        let end = |chunk: &Chunk<'_, State>| chunk.start + chunk.tokens.len();
        let spans: Vec<_> =
            chunks.iter().map(|chunk| end(chunk) - rows_of(chunk)..end(chunk)).collect();
        let positions: Vec<_> = spans.iter().cloned().flatten().collect();
        let tokens = chunks
            .iter()
            .flat_map(|chunk| &chunk.tokens[chunk.tokens.len() - rows_of(chunk)..])
            .copied()
            .collect();
        let turns = schedule.ropes.iter().map(|rope| rows::turns(pool, rope, &positions)).collect();
        Self { spans, positions, tokens, turns }
    }
}

impl<S: Simd> CpuMachine<S> {
    pub fn new(simd: S, threads: usize, plan: &Plan, limits: &Limits) -> Result<Self> {
        let (mut pool, mut placement) = (Pool::new(threads)?, Placement::default());
        let mut schedule = Schedule::new(plan, limits, &mut placement);
        let weights = placement.load(&mut pool)?;
        let executor = Executor {
            cores: Cores { simd, pool, weights, operands: Buffer::default() },
            keeper: Keeper::new(
                plan.caches(),
                std::mem::take(&mut schedule.recurrences),
                limits.paranoid,
            ),
            values: Values::new(&schedule.slots, limits)?,
            tables: schedule.tables.iter().map(|table| table.open()).collect::<Result<_>>()?,
            scratch: Buffer::default(),
        };
        Ok(Self { schedule, output: plan.output(), features: plan.features(), tokens: 0, executor })
    }
}

impl<S: Simd> Machine for CpuMachine<S> {
    type State = State;
    const STATE_TAG: &'static str = "cpu 1";

    fn run(&mut self, chunks: &mut [Chunk<'_, State>]) -> Result<&[f32]> {
        let Self { schedule, executor, .. } = self;
        chunks.iter_mut().try_for_each(|chunk| executor.keeper.reserve(chunk))?;
        let (body, tail) = schedule.steps.split_at(schedule.tail_start);

        let mut batch =
            Batch::new(schedule, &mut executor.cores.pool, chunks, |chunk| chunk.tokens.len());
        executor.values.rows = batch.tokens.len();
        body.iter().try_for_each(|step| executor.execute(step, &batch, chunks))?;

        let (mut wanted, mut end) = (Vec::new(), 0);
        for chunk in chunks.iter() {
            end += chunk.tokens.len();
            wanted.extend(end - chunk.outputs..end);
        }
        if wanted.len() < end {
            executor.values.keep_rows(&wanted);
            batch = Batch::new(schedule, &mut executor.cores.pool, chunks, |chunk| chunk.outputs);
        }
        if !wanted.is_empty() {
            tail.iter().try_for_each(|step| executor.execute(step, &batch, chunks))?;
        }
        chunks.iter_mut().for_each(|chunk| executor.keeper.settle(chunk));
        self.tokens = end;
        Ok(executor.values.get(self.output))
    }

    fn features(&self) -> &[f32] {
        match self.features {
            Some((value, Features::EveryToken)) => {
                self.executor.values.first_rows(value, self.tokens)
            }
            Some((value, Features::WantedRows)) => self.executor.values.get(value),
            None => &[],
        }
    }

    fn truncate(&mut self, state: &mut State, length: usize) -> Result<()> {
        let Executor { cores, keeper, .. } = &mut self.executor;
        keeper.truncate(cores.simd, &mut cores.pool, state, length);
        Ok(())
    }

    fn export(&self, state: &State, length: usize, sink: &mut dyn Write) -> Result<()> {
        self.executor.keeper.export(state, length, sink)
    }

    fn import(&mut self, length: usize, source: &mut dyn Read) -> Result<State> {
        self.executor.keeper.import(length, source)
    }
}

impl<S: Simd> Executor<S> {
    fn execute(
        &mut self,
        step: &Step,
        batch: &Batch,
        chunks: &mut [Chunk<'_, State>],
    ) -> Result<()> {
        let mut outputs: Vec<Lent> =
            step.outputs.iter().map(|&value| self.values.lend(value)).collect();
        let Self { cores, values, .. } = self;
        let (s, width, input) = (cores.simd, values.width(step.outputs[0]), |index: usize| {
            values.get(step.inputs[index])
        });
        match &step.action {
            Action::Embed(table) => {
                let table = &self.tables[*table];
                cores.pool.for_rows(outputs[0].get_mut(), width, |row, output| {
                    table.decode(batch.tokens[row] as usize, output)
                });
            }
            Action::Input => {
                let fed = chunks.iter().flat_map(|chunk| chunk.rows.chunks(width));
                outputs[0]
                    .get_mut()
                    .chunks_mut(width)
                    .zip(fed)
                    .for_each(|(to, from)| to.copy_from_slice(from));
            }
            Action::Project(projections) => {
                let products =
                    projections.iter().zip(&mut outputs).map(|((weights, finish), output)| {
                        let finish = finish.map(|up| up, |addend| values.get(*addend));
                        Product {
                            weights,
                            input: Input::all(input(0)),
                            finish,
                            output: output.get_mut(),
                        }
                    });
                cores.project(products.collect());
            }
            Action::Row(op, rope) => {
                let tokens = Tokens {
                    positions: &batch.positions,
                    turns: rope.map_or(&[], |rope| &batch.turns[rope]),
                };
                cores.pool.for_rows(outputs[0].get_mut(), width, |row, output| {
                    let read = |value| {
                        &values.get(value)[row * values.width(value)..][..values.width(value)]
                    };
                    rows::evaluate(s, op, &tokens, row, &read, output);
                });
            }
            Action::Recur(number) => {
                let inputs: Vec<_> = (0..step.inputs.len()).map(input).collect();
                self.keeper.recur(
                    s,
                    &mut cores.pool,
                    *number,
                    chunks,
                    &inputs,
                    outputs[0].get_mut(),
                );
            }
            Action::Mix(mixture) => {
                mixture.run(cores, &mut self.scratch, input(0), input(1), outputs[0].get_mut())
            }
            Action::Attend(op) => self.attend(op, batch, chunks, outputs[0].get_mut()),
        }
        outputs.into_iter().try_for_each(|output| self.values.restore(output))
    }

    fn attend(
        &mut self,
        op: &Attention,
        batch: &Batch,
        chunks: &mut [Chunk<'_, State>],
        output: &mut [f32],
    ) {
        let (s, pool, cache) =
            (self.cores.simd, &mut self.cores.pool, &self.keeper.caches[op.cache.0]);
        if let Some((key, value)) = op.append {
            let tables = chunks.iter_mut().map(|chunk| &mut chunk.state.tables[op.cache.0]);
            attention::append(
                s,
                pool,
                Geometry::of(cache),
                tables.zip(batch.spans.iter().cloned()),
                [key, value].map(|value| self.values.get(value)),
            );
        }
        let tables = chunks.iter().map(|chunk| &chunk.state.tables[op.cache.0]);
        let sequences: Vec<_> = tables.zip(batch.spans.iter().cloned()).collect();
        attention::attend(
            s,
            pool,
            &mut self.scratch,
            (op, cache),
            &sequences,
            self.values.get(op.query),
            output,
        );
    }
}
