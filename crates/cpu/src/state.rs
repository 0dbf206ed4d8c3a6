//! What the CPU keeps for a sequence.

use std::io::{Read, Write};
use std::ops::Range;
use std::sync::Arc;

use emelex_plan::host::Chunk;
use emelex_plan::{Cache, Result};

use crate::attention::{self, Geometry, PagePool, PageTable};
use crate::pool::Pool;
use crate::recurrent::{Recurrence, Run, StateLine};
use crate::simd::Simd;

/// A clone shares all its memory, and copies a part when it first writes there.
#[derive(Clone, Default)]
pub struct State {
    pub tables: Vec<PageTable>,
    recurrent: Vec<Arc<[StateLine]>>,
    undo: Undo,
}

/// What it takes to replay the first tokens of a tentative entry.
#[derive(Clone, Default)]
struct Undo {
    positions: Range<usize>,
    /// One for each recurrence.
    records: Vec<Record>,
}

#[derive(Clone)]
struct Record {
    before: Arc<[StateLine]>,
    inputs: Vec<Vec<f32>>,
}

/// Makes, shortens, saves and restores the states of one plan.
pub struct Keeper {
    pub caches: Vec<Cache>,
    /// One for each cache. Caches of one geometry share theirs.
    pools: Vec<Arc<PagePool>>,
    recurrences: Vec<(Recurrence, usize)>,
}

impl Keeper {
    pub fn new(caches: &[Cache], recurrences: Vec<(Recurrence, usize)>, paranoid: bool) -> Self {
        let mut pools: Vec<Arc<PagePool>> = Vec::new();
        for geometry in caches.iter().map(Geometry::of) {
            let known = pools.iter().find(|pool| pool.geometry == geometry).cloned();
            pools.push(known.unwrap_or_else(|| Arc::new(PagePool::new(geometry, paranoid))));
        }
        Self { caches: caches.to_vec(), pools, recurrences }
    }

    /// Does all that can fail for a chunk, without changing what its state stands for.
    pub fn reserve(&self, chunk: &mut Chunk<'_, State>) -> Result<()> {
        if chunk.start == 0 {
            chunk.state = State {
                tables: vec![PageTable::default(); self.caches.len()],
                recurrent: self.blank(),
                undo: Undo::default(),
            };
        }
        let positions = chunk.start..chunk.start + chunk.tokens.len();
        chunk.state.tables.iter_mut().zip(&self.pools).try_for_each(|(table, pool)| {
            table.reserve(positions.clone(), |original| pool.take(original))
        })
    }

    fn blank(&self) -> Vec<Arc<[StateLine]>> {
        self.recurrences
            .iter()
            .map(|(recurrence, _)| {
                std::iter::repeat_n(StateLine::default(), recurrence.state_lines()).collect()
            })
            .collect()
    }

    /// Runs a recurrence. The chunks' rows follow each other in `inputs` and `output`.
    pub fn recur<S: Simd>(
        &self,
        s: S,
        pool: &mut Pool,
        number: usize,
        chunks: &mut [Chunk<'_, State>],
        inputs: &[&[f32]],
        mut output: &mut [f32],
    ) {
        let (recurrence, width) = &self.recurrences[number];
        let all_rows = output.len() / width;
        let (mut runs, mut first) = (Vec::with_capacity(chunks.len()), 0);
        for Chunk { state, start, tokens, tentative, .. } in chunks {
            let inputs: Vec<_> = inputs
                .iter()
                .map(|input| rows_of(input, all_rows, first..first + tokens.len()))
                .collect();
            if number == 0 {
                state.undo = Undo { positions: *start..*start + tokens.len(), records: Vec::new() };
            }
            if *tentative {
                state.undo.records.push(Record {
                    before: Arc::clone(&state.recurrent[number]),
                    inputs: inputs.iter().map(|input| input.to_vec()).collect(),
                });
            }
            let own;
            (own, output) = output.split_at_mut(tokens.len() * width);
            runs.push(Run {
                state: Arc::make_mut(&mut state.recurrent[number]),
                inputs,
                output: own,
            });
            first += tokens.len();
        }
        recurrence.run(s, pool, runs);
    }

    /// Frees the pages that no window can reach again.
    pub fn settle(&self, chunk: &mut Chunk<'_, State>) {
        for (table, cache) in chunk.state.tables.iter_mut().zip(&self.caches) {
            table.slide(
                cache.window,
                chunk.start..chunk.start + chunk.tokens.len(),
                chunk.tentative,
            );
        }
    }

    pub fn truncate<S: Simd>(&self, s: S, pool: &mut Pool, state: &mut State, length: usize) {
        state.tables.iter_mut().for_each(|table| table.truncate(length));
        let Undo { positions, records } = std::mem::take(&mut state.undo);
        for ((current, Record { before, inputs }), (recurrence, width)) in
            state.recurrent.iter_mut().zip(records).zip(&self.recurrences)
        {
            *current = before;
            let accepted = length - positions.start;
            if accepted > 0 {
                let inputs = inputs
                    .iter()
                    .map(|input| rows_of(input, positions.len(), 0..accepted))
                    .collect();
                recurrence.run(
                    s,
                    pool,
                    vec![Run {
                        state: Arc::make_mut(current),
                        inputs,
                        output: &mut vec![0.0; accepted * width],
                    }],
                );
            }
        }
    }

    pub fn export(&self, state: &State, length: usize, sink: &mut dyn Write) -> Result<()> {
        if length == 0 {
            return Ok(());
        }
        state
            .tables
            .iter()
            .zip(&self.caches)
            .try_for_each(|(table, cache)| attention::export(table, cache, length, sink))?;
        Ok(state
            .recurrent
            .iter()
            .try_for_each(|lines| sink.write_all(bytemuck::cast_slice(lines)))?)
    }

    pub fn import(&self, length: usize, source: &mut dyn Read) -> Result<State> {
        if length == 0 {
            return Ok(State::default());
        }
        let tables = self
            .caches
            .iter()
            .zip(&self.pools)
            .map(|(cache, pool)| attention::import(cache, length, pool, source));
        let mut state = State {
            tables: tables.collect::<Result<_>>()?,
            recurrent: self.blank(),
            undo: Undo::default(),
        };
        for lines in &mut state.recurrent {
            source.read_exact(bytemuck::cast_slice_mut(Arc::make_mut(lines)))?;
        }
        Ok(state)
    }
}

/// Some rows of a table of `all_rows` rows.
fn rows_of(table: &[f32], all_rows: usize, rows: Range<usize>) -> &[f32] {
    let width = table.len() / all_rows;
    &table[rows.start * width..rows.end * width]
}
