//! Chooses how a launch of our own product kernels is spread over the card.

use emelex_plan::{Error, Result};

use crate::abi::{Pick, Product, Ptr, SEGMENTS, Segment, Tensor};
use crate::kernel::{self, Command, Hardware, Launch};
use crate::pack::{BLOCK_COLUMNS, Encoding, TILE_ROWS};

/// The floats that the tiled kernel keeps for one warp's results for one token.
const RESULT_PITCH: usize = 36;

/// Bounds the items of a block of the single kernel, unless one tile has more.
const MAX_ITEMS: usize = 256;

/// The partial results of one item.
const PART_BYTES: usize = TILE_ROWS * size_of::<f32>();

/// The sizes of the single kernel's `Shared`.
struct Staging {
    chunk: usize,
    items_a_tile: usize,
    /// The blocks of input.
    staged: usize,
    input_bytes: usize,
    item_bytes: usize,
}

/// Projections that one launch can do.
#[derive(Clone)]
pub struct Group {
    pub encoding: Encoding,
    pub segments: Vec<Segment>,
    pub hardware: Hardware,
}

impl Group {
    pub fn is_gated(&self) -> bool {
        self.segments[0].second != Ptr::NULL
    }

    /// Deals out blocks of `rows` matrix rows each, and returns how many there are.
    fn deal(&self, args: &mut Product, rows: usize) -> usize {
        args.segments =
            [Segment { first_block: u32::MAX, ..Segment::default() }; SEGMENTS as usize];
        self.segments.iter().zip(&mut args.segments).fold(0, |first_block, (segment, dealt)| {
            *dealt = Segment { first_block: first_block as u32, ..*segment };
            first_block + (segment.output.width as usize).div_ceil(rows)
        })
    }

    fn staging(&self, blocks: usize, mixed: usize) -> Staging {
        // An item's blocks pass through registers, and each of its groups takes one of eight columns.
        let (sets, inputs) = (BLOCK_COLUMNS / self.encoding.group, mixed.max(1));
        let chunk = (32 / self.encoding.bits).min(8 / sets).min(4);
        let staged = inputs * blocks.next_multiple_of(chunk);
        Staging {
            chunk,
            items_a_tile: (1 + usize::from(self.is_gated())) * staged / chunk,
            staged,
            input_bytes: staged * (2 * BLOCK_COLUMNS + 4 * sets) + 128 + inputs * size_of::<Pick>(),
            item_bytes: chunk * self.encoding.block_bytes() + size_of::<u64>(),
        }
    }

    /// Refuses an input that [`Self::single`] has no room for.
    pub fn check(&self, input: Tensor, mixed: usize) -> Result<()> {
        let staging = self.staging(input.stride as usize / BLOCK_COLUMNS, mixed);
        let parts = staging.items_a_tile.max(MAX_ITEMS) * PART_BYTES;
        if staging.input_bytes + parts + staging.item_bytes > self.hardware.shared_bytes {
            return Err(Error::Unsupported(format!(
                "a matrix of {} columns is too wide for this card's shared memory; use --device cpu",
                input.width
            )));
        }
        Ok(())
    }

    /// Computes each of `args.rows` rows on its own. Unless `mixed` is zero, a row is the weighted sum
    /// of that many picks.
    pub fn single(&self, mut args: Product, mixed: usize) -> Command {
        let Hardware { multiprocessors, shared_bytes, .. } = self.hardware;
        let (blocks, rows) = (args.blocks as usize, args.rows as usize);
        let Staging { chunk, items_a_tile, staged, input_bytes, item_bytes } =
            self.staging(blocks, mixed);
        let most_tiles = (MAX_ITEMS / items_a_tile).clamp(1, 16);
        let mut blocks_with = |tiles: usize| self.deal(&mut args, tiles * TILE_ROWS);
        let tiles = (1..most_tiles)
            .find(|&tiles| rows * blocks_with(tiles) <= multiprocessors)
            .unwrap_or(most_tiles);
        let (grid, items) = ([blocks_with(tiles), rows, 1], tiles * items_a_tile);
        let fixed_bytes = input_bytes + items * PART_BYTES;
        let warps = items.max(staged / 4).min((shared_bytes - fixed_bytes) / item_bytes).min(16);
        // In a single wave, two blocks on one multiprocessor would end long after the rest, so each
        // takes more than half of its memory. With several waves, two hide each other's start.
        let (least, room) = match grid[0] * rows <= multiprocessors {
            true => (shared_bytes / 2 + 1024, shared_bytes * 7 / 10),
            false => (0, shared_bytes / 2 - 1024),
        };
        let depth = (room.saturating_sub(fixed_bytes) / (warps * item_bytes))
            .clamp(1, items.div_ceil(warps));
        let kernel = self
            .encoding
            .kernel(kernel::PRODUCT_SINGLE)
            .with("BLOCKS", blocks)
            .with("CHUNK", chunk)
            .with("TILES", tiles)
            .with("HALVES", 1 + usize::from(self.is_gated()))
            .with("WARPS", warps)
            .with("DEPTH", depth)
            .with("NORMALIZES", args.norm_weight != Ptr::NULL)
            .with("ROUTED", args.picks != Ptr::NULL && mixed == 0)
            .with("MIXED", mixed)
            .with("IS_BF16", args.input.is_bf16);
        let shared_bytes = least.max(fixed_bytes + depth * warps * item_bytes);
        Launch { shared_bytes, ..kernel.launch(grid, [32 * warps, 1, 1], args) }.into()
    }

    /// The tokens of a tile that suits about `tokens` of them.
    pub fn tile_for(&self, tokens: usize) -> usize {
        let is_wide = self.hardware.is_hopper && self.encoding.bits <= 16;
        tokens.next_power_of_two().clamp(8, if is_wide { 128 } else { 64 })
    }

    /// Computes `shares` tiles of `tokens` tokens.
    pub fn tiled(&self, mut args: Product, tokens: usize, shares: usize) -> Command {
        let warp_rows = if self.is_gated() { TILE_ROWS } else { 2 * TILE_ROWS };
        let (is_routed, depth) = (args.shares != Ptr::NULL, args.blocks as usize);
        let most_splits = if self.hardware.is_hopper && !is_routed { 4 } else { 1 };
        let splits = (1..=most_splits).filter(|&splits| depth.is_multiple_of(splits));
        let choices = splits.flat_map(|splits| (1..=8).map(move |row_warps| (splits, row_warps)));
        let tilings = choices.filter_map(|(splits, row_warps)| {
            let blocks = self.deal(&mut args, row_warps * warp_rows) * shares * splits;
            self.tiling(tokens, row_warps, splits, depth / splits, blocks)
        });
        let Some(tiling) = tilings.min_by_key(|tiling| tiling.clocks) else {
            unreachable!("one warp, or one warpgroup, always fits")
        };
        let Tiling { row_warps, depth_warps, splits, stages, shared_bytes, .. } = tiling;
        let kernel = self
            .encoding
            .kernel(kernel::PRODUCT_TILED)
            .with("TOKENS", tokens)
            .with("HALVES", 1 + usize::from(self.is_gated()))
            .with("ROUTED", is_routed)
            .with("ROW_WARPS", row_warps)
            .with("DEPTH_WARPS", depth_warps)
            .with("CLUSTER", splits)
            .with("WARPGROUPS", tiling.in_warpgroups)
            .with("STAGES", stages);
        let grid = [self.deal(&mut args, row_warps * warp_rows), shares, splits];
        Launch { shared_bytes, ..kernel.launch(grid, [32 * row_warps * depth_warps, 1, 1], args) }
            .into()
    }

    /// The rest of a tiling, if there is one, for `blocks` blocks of `depth` matrix blocks each.
    fn tiling(
        &self,
        tokens: usize,
        row_warps: usize,
        splits: usize,
        depth: usize,
        blocks: usize,
    ) -> Option<Tiling> {
        let Hardware { multiprocessors, shared_bytes, .. } = self.hardware;
        let in_warpgroups = self.hardware.is_hopper
            && tokens >= 32
            && row_warps.is_multiple_of(4)
            && self.encoding.bits <= 16;
        if tokens > 64 && !in_warpgroups {
            return None;
        }
        // Clusters of more than two cannot fill every group of multiprocessors.
        let usable = if splits > 2 { multiprocessors * 9 / 10 } else { multiprocessors };
        // A multiprocessor holds sixteen warps, of one block or of two, or eight with wide tiles.
        let (warps, room) = match (tokens > 64, blocks > usable) {
            (true, _) => (8, shared_bytes),
            (false, true) => (8, shared_bytes / 2 - 1024),
            (false, false) => (16, shared_bytes),
        };
        let slice_bytes = tokens * 2 * BLOCK_COLUMNS + row_warps * 2 * self.encoding.block_bytes();
        let stage_bytes = |depth_warps: usize| (depth_warps * slice_bytes).next_multiple_of(1024);
        let results_bytes =
            |depth_warps: usize| row_warps * depth_warps * tokens * RESULT_PITCH * size_of::<f32>();
        let least_stages = if in_warpgroups { 4 } else { 2 };
        let fits = |&depth_warps: &usize| {
            (least_stages * stage_bytes(depth_warps)).max(results_bytes(depth_warps)) <= room
                && (!in_warpgroups || depth.is_multiple_of(depth_warps))
        };
        let depth_warps = (1..=(warps / row_warps).min(depth)).rev().find(fits)?;
        // The first inputs wait behind every stage's weights, which only long blocks make up for.
        let most_stages = if tokens > 64 { 6 } else { 3 + usize::from(in_warpgroups) };
        let stages = (room / stage_bytes(depth_warps)).min(most_stages);

        // A step along the rows takes as long as its loads from the cache, or as its arithmetic. The
        // numbers are clocks, measured on an H100 with 4-bit weights.
        let arithmetic = row_warps * if in_warpgroups { 70 + tokens } else { 60 + 3 * tokens / 2 };
        let overhead = 2000 + row_warps * tokens + if splits > 1 { 2000 } else { 0 };
        Some(Tiling {
            row_warps,
            depth_warps,
            splits,
            stages,
            in_warpgroups,
            shared_bytes: results_bytes(depth_warps).max(stages * stage_bytes(depth_warps)),
            clocks: blocks.div_ceil(usable) * (depth * arithmetic.max(slice_bytes / 36) + overhead),
        })
    }
}

/// One way to run the tiled kernel.
struct Tiling {
    row_warps: usize,
    depth_warps: usize,
    /// The blocks of a cluster, which share out the columns.
    splits: usize,
    stages: usize,
    in_warpgroups: bool,
    shared_bytes: usize,
    /// A rough estimate of the launch's time.
    clocks: usize,
}
