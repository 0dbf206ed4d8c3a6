//! Tiled attention with a running softmax, over paged 16-bit keys and values.
#![expect(unsafe_code, reason = "tasks write disjoint heads of the same rows")]

mod append;
mod pages;

use std::ops::Range;

pub use append::append;
use emelex_plan::lowering::{PAGE, first_seen};
use emelex_plan::{Attention, Cache};
pub use pages::{Geometry, PagePool, PageTable, export, import};

use crate::memory::{Buffer, Carver, Disjoint};
use crate::pool::Pool;
use crate::simd::{LANES, Lanes, Simd, math};
use crate::tile::{SmallProduct, Strided, TILE_ROWS};

/// The keys that all of a task's queries see before it moves on.
const KEY_BLOCK: usize = 4 * PAGE;

/// The most queries of a task.
const QUERY_BLOCK: usize = 16 * TILE_ROWS;

/// A sequence's pages and the positions of its queries.
pub type Queries<'a> = (&'a PageTable, Range<usize>);

/// Some queries of one key head over some of its keys. A *query* is one query head of one token.
#[derive(Clone)]
struct Task<'a> {
    table: &'a PageTable,
    first_position: usize,
    first_row: usize,
    head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
}

/// The softmax of each of a task's queries so far, not yet divided by its total.
struct Running<'a> {
    highest: &'a mut [f32],
    totals: &'a mut [f32],
    sums: &'a mut [Lanes],
}

struct Context<'a, S> {
    s: S,
    op: &'a Attention,
    window: Option<usize>,
    geometry: Geometry,
    /// Query heads for each key head.
    sharing: usize,
    input: &'a [f32],
    output: Disjoint<'a, f32>,
}

/// The sequences' rows follow each other in `input` and `output`.
pub fn attend<S: Simd>(
    s: S,
    pool: &mut Pool,
    partials: &mut Buffer,
    (op, cache): (&Attention, &Cache),
    sequences: &[Queries<'_>],
    input: &[f32],
    output: &mut [f32],
) {
    let rows: usize = sequences.iter().map(|(_, positions)| positions.len()).sum();
    let sharing = input.len() / rows / (cache.heads * cache.head_dim);
    let context = Context {
        s,
        op,
        window: cache.window,
        geometry: Geometry::of(cache),
        sharing,
        input,
        output: Disjoint::new(output),
    };
    let tasks = context.tasks(sequences);
    let work =
        tasks.iter().map(|task| task.keys.len() * task.queries.len().max(4) * cache.head_dim).sum();

    // With few queries, as in decoding, the keys are split too, so that every thread has work.
    let longest = tasks.iter().map(|task| task.keys.len()).max().unwrap_or(0);
    let splits = (4 * pool.threads() / tasks.len()).min(longest / (2 * PAGE));
    if splits <= 1 || pool.threads() == 1 {
        return pool.run_sized(tasks.len(), work, &|task, scratch| {
            let task = &tasks[task];
            let mut memory =
                scratch.carve(context.running_bytes(task) + context.working_bytes(task));
            let mut running = context.start(task, &mut memory);
            context.absorb(task, &mut running, &mut memory);
            context.finish(task, &mut [running]);
        });
    }
    let mut memory = partials
        .carve(splits * tasks.iter().map(|task| context.running_bytes(task)).sum::<usize>());
    let pieces: Vec<_> = tasks
        .iter()
        .flat_map(|task| (0..splits).map(move |piece| task.piece(piece, splits)))
        .collect();
    let mut results: Vec<_> =
        pieces.iter().map(|piece| context.start(piece, &mut memory)).collect();
    pool.for_each(pieces.iter().zip(&mut results), work, |(piece, running), scratch| {
        context.absorb(piece, running, &mut scratch.carve(context.working_bytes(piece)));
    });
    for (task, results) in tasks.iter().zip(results.chunks_mut(splits)) {
        context.finish(task, results);
    }
}

impl Task<'_> {
    /// One of `count` runs of whole pages of this task's keys.
    fn piece(&self, index: usize, count: usize) -> Self {
        let edge = |index: usize| {
            (self.keys.start + self.keys.len().div_ceil(PAGE) * index / count * PAGE)
                .min(self.keys.end)
        };
        Self { keys: edge(index)..edge(index + 1), ..self.clone() }
    }
}

impl<S: Simd> Context<'_, S> {
    fn tasks<'a>(&self, sequences: &[Queries<'a>]) -> Vec<Task<'a>> {
        let mut tasks = Vec::new();
        let mut first_row = 0;
        for (table, positions) in sequences {
            let count = positions.len() * self.sharing;
            for head in 0..self.geometry.heads {
                // The last queries see the most keys; doing them first evens out the threads' ends.
                for start in (0..count).step_by(QUERY_BLOCK).rev() {
                    let queries = start..count.min(start + QUERY_BLOCK);
                    let mut task = Task {
                        table,
                        first_position: positions.start,
                        first_row,
                        head,
                        queries,
                        keys: 0..0,
                    };
                    task.keys = self.seen(&task, task.queries.start).start / PAGE * PAGE
                        ..self.seen(&task, task.queries.end - 1).end;
                    tasks.push(task);
                }
            }
            first_row += positions.len();
        }
        tasks
    }

    /// The positions that a query sees.
    fn seen(&self, task: &Task<'_>, query: usize) -> Range<usize> {
        let position = task.first_position + query / self.sharing;
        first_seen(self.window, position)..position + 1
    }

    /// A query's head number, and where it starts in the input and the output.
    fn locate(&self, task: &Task<'_>, query: usize) -> (usize, usize) {
        let (row, head) = (
            task.first_row + query / self.sharing,
            task.head * self.sharing + query % self.sharing,
        );
        (head, (row * self.geometry.heads * self.sharing + head) * self.geometry.head_dim)
    }

    fn running_bytes(&self, task: &Task<'_>) -> usize {
        (task.queries.len() * self.geometry.row_vectors() + 2 * task.queries.len().div_ceil(LANES))
            * size_of::<Lanes>()
    }

    fn working_bytes(&self, task: &Task<'_>) -> usize {
        (task.queries.len() * self.geometry.row_vectors() + TILE_ROWS * KEY_BLOCK / LANES)
            * size_of::<Lanes>()
    }

    fn start<'m>(&self, task: &Task<'_>, memory: &mut Carver<'m>) -> Running<'m> {
        let count = task.queries.len();
        Running {
            highest: memory.take(count),
            totals: memory.take(count),
            sums: memory.take(count * self.geometry.row_vectors()),
        }
    }

    /// Fills `running` from the task's keys.
    fn absorb(&self, task: &Task<'_>, running: &mut Running<'_>, memory: &mut Carver<'_>) {
        const SCORE_VECTORS: usize = KEY_BLOCK / LANES;
        let (s, geometry) = (self.s, self.geometry);
        let (head_dim, vectors) = (geometry.head_dim, geometry.row_vectors());
        // Not infinite, so that a query which sees none of these keys makes no NaN.
        running.highest.fill(f32::MIN);
        running.totals.fill(0.0);
        running.sums.fill([0.0; LANES]);
        let scaled = memory.take::<Lanes>(task.queries.len() * vectors);
        let scores = memory.take::<Lanes>(TILE_ROWS * SCORE_VECTORS);
        s.run(
            #[inline(always)]
            || {
                for (query, target) in task.queries.clone().zip(scaled.chunks_mut(vectors)) {
                    for (run, target) in self.input[self.locate(task, query).1..][..head_dim]
                        .chunks(LANES)
                        .zip(target)
                    {
                        *target = s.lanes(s.mul(s.load_some(run), s.splat(self.op.scale)));
                    }
                }
            },
        );
        let head = |page: usize| {
            task.table.page(page).get()[task.head * geometry.head_vectors()..]
                .split_at(geometry.key_vectors())
        };
        for block in task.keys.clone().step_by(KEY_BLOCK) {
            for first in (0..task.queries.len()).step_by(TILE_ROWS) {
                let rows = TILE_ROWS.min(task.queries.len() - first);
                let seen = |row: usize| self.seen(task, task.queries.start + first + row);
                let keys = block.max(seen(0).start / PAGE * PAGE)
                    ..task.keys.end.min(block + KEY_BLOCK).min(seen(rows - 1).end);
                if keys.is_empty() {
                    continue;
                }
                for key in keys.clone().step_by(PAGE) {
                    let left =
                        Strided::rows(scaled[first * vectors..].as_flattened(), vectors * LANES);
                    let right = Strided { data: head(key / PAGE).0, row: 1, column: head_dim };
                    let product = SmallProduct {
                        left,
                        right,
                        rows,
                        depth: head_dim,
                        vectors: PAGE.min(keys.end - key).div_ceil(LANES),
                        keep: 0.0,
                    };
                    product.write(s, &mut scores[(key - keys.start) / LANES..], SCORE_VECTORS);
                }
                s.run(
                    #[inline(always)]
                    || {
                        for (row, scores) in scores.chunks_mut(SCORE_VECTORS).take(rows).enumerate()
                        {
                            let [start, end] = [seen(row).start, seen(row).end]
                                .map(|edge| edge.clamp(keys.start, keys.end) - keys.start);
                            running.weigh(
                                s,
                                first + row,
                                &mut scores[..keys.len().div_ceil(LANES)],
                                start..end,
                            );
                        }
                    },
                );
                for key in keys.clone().step_by(PAGE) {
                    let left = Strided::rows(&scores.as_flattened()[key - keys.start..], KEY_BLOCK);
                    let right = Strided::rows(head(key / PAGE).1, vectors);
                    let product = SmallProduct {
                        left,
                        right,
                        rows,
                        depth: PAGE.min(keys.end - key),
                        vectors,
                        keep: 1.0,
                    };
                    product.write(s, &mut running.sums[first * vectors..], vectors);
                }
            }
        }
    }

    /// Joins the pieces of a task and the sinks, and writes the result.
    fn finish(&self, task: &Task<'_>, pieces: &mut [Running<'_>]) {
        let (s, vectors) = (self.s, self.geometry.row_vectors());
        for (index, query) in task.queries.clone().enumerate() {
            let (head, at) = self.locate(task, query);
            let sink = self.op.sinks.as_ref().map(|sinks| sinks[head]);
            let highest = pieces
                .iter()
                .map(|piece| piece.highest[index])
                .chain(sink)
                .fold(f32::MIN, f32::max);
            let weight = |score: f32| if score == highest { 1.0 } else { (score - highest).exp() };
            let mut total = sink.map_or(0.0, weight);
            for piece in pieces.iter_mut() {
                piece.highest[index] = weight(piece.highest[index]);
                total += piece.highest[index] * piece.totals[index];
            }
            // SAFETY: a query belongs to one task, which is finished once.
            let output = unsafe { self.output.part(at, self.geometry.head_dim) };
            s.run(
                #[inline(always)]
                || {
                    for (vector, target) in output.chunks_mut(LANES).enumerate() {
                        let mut sum = s.splat(0.0);
                        for piece in pieces.iter() {
                            sum = s.mul_add(
                                s.load(&piece.sums[index * vectors + vector]),
                                s.splat(piece.highest[index]),
                                sum,
                            );
                        }
                        s.store_some(target, s.mul(sum, s.splat(total.recip())));
                    }
                },
            );
        }
    }
}

impl Running<'_> {
    /// Turns the `seen` scores of a query into weights and the others into zeros, and rescales
    /// what the query has summed so far to match.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, s: S, query: usize, scores: &mut [Lanes], seen: Range<usize>) {
        scores.as_flattened_mut()[..seen.start].fill(f32::NEG_INFINITY);
        scores.as_flattened_mut()[seen.end..].fill(f32::NEG_INFINITY);
        let before = s.splat(self.highest[query]);
        let mut highest = before;
        for scores in scores.iter() {
            highest = s.max(highest, s.load(scores));
        }
        self.highest[query] = s.highest(highest);
        let (highest, mut total) = (s.splat(self.highest[query]), s.splat(0.0));
        for scores in scores {
            let weights = math::exp(s, s.sub(s.load(scores), highest));
            total = s.add(total, weights);
            *scores = s.lanes(weights);
        }
        let keep = math::exp(s, s.sub(before, highest));
        self.totals[query] = self.totals[query] * s.lanes(keep)[0] + s.sum(total);
        let vectors = self.sums.len() / self.totals.len();
        for sum in &mut self.sums[query * vectors..][..vectors] {
            *sum = s.lanes(s.mul(s.load(sum), keep));
        }
    }
}
