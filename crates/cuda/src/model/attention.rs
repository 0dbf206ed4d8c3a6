//! Attention. When every sequence brings one token, a single kernel does all of it.

use emelex_plan::lowering::Stage;
use emelex_plan::{Attention, Cache, Error, Op, Result};

use super::fusion::head_chain;
use super::{Arena, Builder, Step};
use crate::abi::{Attend, Heads, Ptr, Tensor};
use crate::batch::Batch;
use crate::kernel::{self, Command, Launch};

const MAX_HEAD_DIM: usize = 512;
const MAX_TILE_QUERIES: usize = 128;

/// The columns that a head takes in a page.
pub fn padded(head_dim: usize) -> usize {
    head_dim.next_multiple_of(32)
}

/// Heads that go through `ops`, which are a norm, a rotation or both.
pub fn heads<'a>(arena: &mut Arena, input: Tensor, ops: impl IntoIterator<Item = &'a Op>) -> Heads {
    ops.into_iter().fold(Heads { input, ..Heads::default() }, |heads, op| match op {
        Op::Norm { weight, eps, .. } => {
            let weight_len = weight.as_ref().map_or(0, |weight| weight.len() as i32);
            Heads {
                weight: arena.vector(weight.as_deref()),
                weight_len,
                normalize: 1,
                eps: *eps,
                ..heads
            }
        }
        Op::Rope { rope, .. } => Heads {
            frequencies: arena.vector(Some(&rope.frequencies)),
            pairs: rope.frequencies.len() as i32,
            magnitude: rope.magnitude,
            ..heads
        },
        _ => heads,
    })
}

#[derive(Clone, Copy)]
struct Geometry {
    cache: Cache,
    /// Query heads for each key head.
    sharing: usize,
    /// Enough blocks to fill the card: two for each multiprocessor.
    wanted_blocks: usize,
}

pub fn attend(builder: &mut Builder<'_>, stage: &Stage<'_>, op: &Attention) -> Result<Step> {
    let (cache, output) = (builder.plan.caches()[op.cache.0], builder.tensor(stage.outputs[0]));
    if cache.head_dim > MAX_HEAD_DIM {
        return Err(Error::Unsupported(format!(
            "heads of {} columns are wider than the {MAX_HEAD_DIM} that CUDA runs; use --device cpu",
            cache.head_dim
        )));
    }
    let query_heads = output.width as usize / cache.head_dim;
    let geometry = Geometry {
        cache,
        sharing: query_heads / cache.heads,
        wanted_blocks: 2 * builder.hardware.multiprocessors,
    };
    let [query, key, value] =
        [Some(op.query), op.append.map(|(key, _)| key), op.append.map(|(_, value)| value)].map(
            |value| {
                value.map_or_else(Heads::default, |value| {
                    let (input, absorbed) = head_chain(
                        builder.plan,
                        &builder.fusion.stages.readers,
                        cache.head_dim,
                        value,
                    );
                    let input = builder.tensor(input);
                    heads(builder.arena, input, absorbed.into_iter().map(|(_, op)| op))
                })
            },
        );
    let (table, page_offset) = builder.cache_places[op.cache.0];
    let args = Attend {
        query,
        key,
        value,
        output,
        page_offset: page_offset as u64,
        sinks: builder.arena.vector(op.sinks.as_deref()),
        queries: builder
            .arena
            .scratch("queries", builder.max_rows * query_heads * padded(cache.head_dim)),
        partials: builder.arena.scratch(
            "partials",
            geometry.wanted_blocks * MAX_TILE_QUERIES * (padded(cache.head_dim) + 4),
        ),
        arrivals: builder.arena.scratch("arrivals", geometry.wanted_blocks),
        table: table as i32,
        heads: cache.heads as i32,
        sharing: geometry.sharing as i32,
        window: cache.window.and_then(|window| window.try_into().ok()).unwrap_or(i32::MAX),
        appends: op.append.is_some().into(),
        scale: op.scale,
        ..Attend::default()
    };
    Ok(Box::new(move |batch, commands| {
        let mut args = Attend {
            rows: batch.rows.start,
            spans: batch.tiled.start,
            singles: if batch.tiled.len == 0 { Ptr::NULL } else { batch.singles.start },
            tables: batch.tables,
            ..args
        };
        if batch.longest > 1 {
            let grid = [(query_heads + 2 * cache.heads).div_ceil(8), batch.rows.len, 1];
            commands.push(
                kernel::ATTENTION_PREPARE
                    .with("HEAD_DIM", cache.head_dim)
                    .launch(grid, [256, 1, 1], args)
                    .into(),
            );
            args.appends = 0;
        }
        commands.extend((batch.singles.len > 0).then(|| geometry.single(batch, args)));
        if batch.tiled.len > 0 {
            geometry.tiled(batch, args, commands);
        }
    }))
}

impl Geometry {
    fn single(&self, batch: &Batch, args: Attend) -> Command {
        let Cache { heads, head_dim, window } = self.cache;
        // While blocks are few, each has a warp for every head that it must ready.
        let is_small =
            heads * self.sharing * batch.singles.len <= self.wanted_blocks && batch.depth <= 1024;
        let queries = self.sharing.min(if is_small { 4 } else { 8 });
        // The warps' partial results must fit static shared memory.
        let warps = (8192 / (queries * padded(head_dim))).min(8);
        let groups = heads * self.sharing.div_ceil(queries);
        // Joining splits costs about as much as a block's second round of keys.
        let rounds = batch.depth.min(window.unwrap_or(usize::MAX)).div_ceil(16 * warps);
        let splits = if rounds <= 2 {
            1
        } else {
            (self.wanted_blocks / (groups * batch.singles.len)).clamp(1, rounds)
        };
        let kernel = kernel::ATTENTION_SINGLE
            .with("HEAD_DIM", head_dim)
            .with("QUERIES", queries)
            .with("WARPS", warps);
        kernel.launch([splits, groups, batch.singles.len], [32 * warps, 1, 1], args).into()
    }

    fn tiled(&self, batch: &Batch, args: Attend, commands: &mut Vec<Command>) {
        let Cache { heads, head_dim, window } = self.cache;
        let (padded, most_queries) = (padded(head_dim), batch.longest * self.sharing);
        // Wider heads leave fewer registers and less shared memory for each tile.
        let (warps, bands, keys, slice) = match padded {
            ..=128 => (4, if most_queries <= 64 { 1 } else { 2 }, 64, padded),
            129..=256 => (4, 1, 32, padded),
            _ => (2, 1, 32, padded / 2),
        };
        let queries = 16 * bands * warps;
        let kernel = kernel::ATTENTION_TILED
            .with("HEAD_DIM", head_dim)
            .with("WARPS", warps)
            .with("BANDS", bands)
            .with("KEYS", keys)
            .with("SLICE", slice);
        let (across, down, spans) =
            (heads * padded / slice, most_queries.div_ceil(queries), batch.tiled.len);
        // Joining costs about as much as two tiles of keys.
        let most_splits = batch.depth.min(window.unwrap_or(usize::MAX)).div_ceil(4 * keys);
        let splits = (self.wanted_blocks / (across * down * spans)).clamp(1, most_splits);
        let args = Attend { splits: splits as i32, most_queries: most_queries as i32, ..args };
        let shared_bytes =
            ((queries + keys) * (padded + 8) + keys * (slice + 8)) * size_of::<u16>();
        let launch = kernel.launch([across, down, spans * splits], [32 * warps, 1, 1], args);
        commands.push(Launch { shared_bytes, ..launch }.into());
        if splits > 1 {
            let (grid, block) = ([most_queries, heads, spans], [padded.div_ceil(128) * 32, 1, 1]);
            let join = kernel::ATTENTION_JOIN.with("HEAD_DIM", head_dim);
            commands.push(join.launch(grid, block, args).into());
        }
    }
}
