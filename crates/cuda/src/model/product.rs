//! Projections: one token streams the weights, a few share them in tiles, and many go to cuBLASLt.

use emelex_plan::lowering::{Finish, Projection, Stage};
use emelex_plan::{Linear, Value};

use super::rows::{copy, elementwise};
use super::{Builder, Step};
use crate::abi::{ADD, Elementwise, GATE, Product, Ptr, SEGMENTS, Segment, Tensor, Widen};
use crate::kernel::{self, Command, GEMM_WORKSPACE, Gemm, Hardware, Launch};
use crate::pack::{BLOCK_COLUMNS, Encoding, TILE_ROWS};

/// From this many tokens on, widening a matrix for cuBLASLt costs less than its kernels gain.
const MANY_TOKENS: usize = 384;

/// A single token's input must fit shared memory.
pub const MAX_COLUMNS: usize = 32_768;

/// The most tokens of a tile.
pub const MAX_TILE: usize = 64;

/// The rows that a stage's products read.
#[derive(Clone, Copy)]
pub struct Operand {
    /// As a single token reads them.
    single: Product,
    stored: Tensor,
    rounded: Tensor,
}

impl Operand {
    pub fn new(builder: &mut Builder<'_>, value: Value) -> Self {
        let mut operand = Self::of(builder.tensor(value));
        if let Some(&(input, weight, eps)) = builder.fusion.foldable.get(&value) {
            operand.single = Product {
                input: builder.tensor(input),
                norm_weight: builder.arena.vector(Some(weight)),
                eps,
                ..operand.single
            };
        }
        if operand.stored.is_bf16 == 0 {
            operand.rounded = builder.arena.scratch_bf16(
                "operand",
                builder.max_rows,
                operand.stored.width as usize,
            );
        }
        operand
    }

    pub fn of(input: Tensor) -> Self {
        let single = Product {
            input,
            blocks: input.stride / BLOCK_COLUMNS as i32,
            picks_a_row: 1,
            ..Product::default()
        };
        Self { single, stored: input, rounded: input }
    }

    /// The arguments for reading `rows` rows, once the commands that this adds have run.
    pub fn ready(&self, rows: usize, commands: &mut Vec<Command>) -> Product {
        if rows == 1 {
            return Product { rows: 1, ..self.single };
        }
        if self.stored.is_bf16 == 0 {
            commands.push(elementwise(copy(self.stored, self.rounded), rows));
        }
        Product { rows: rows as i32, ..Self::of(self.rounded).single }
    }
}

/// Projections that one launch can do.
#[derive(Clone)]
pub struct Group {
    pub encoding: Encoding,
    pub segments: Vec<Segment>,
    pub hardware: Hardware,
}

impl Group {
    fn is_gated(&self) -> bool {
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

    /// Computes each of `args.rows` rows on its own.
    pub fn single(&self, mut args: Product) -> Command {
        /// Bounds a block's partial results.
        const MAX_ITEMS: usize = 256;
        let Hardware { multiprocessors, shared_bytes, .. } = self.hardware;
        let (halves, blocks, rows) =
            (1 + usize::from(self.is_gated()), args.blocks as usize, args.rows as usize);
        // An item's blocks pass through registers, and each of its groups takes one of eight columns.
        let sets = BLOCK_COLUMNS / self.encoding.group;
        let chunk = (32 / self.encoding.bits).min(8 / sets).min(if blocks < 32 { 4 } else { 8 });
        let items_a_tile = halves * blocks.div_ceil(chunk);
        let most_tiles = (MAX_ITEMS / items_a_tile).clamp(1, 16);
        let mut blocks_with = |tiles: usize| self.deal(&mut args, tiles * TILE_ROWS);
        let tiles = (1..most_tiles)
            .find(|&tiles| rows * blocks_with(tiles) <= multiprocessors)
            .unwrap_or(most_tiles);
        let (grid, items, staged) =
            ([blocks_with(tiles), rows, 1], tiles * items_a_tile, blocks.next_multiple_of(chunk));

        // The sizes of the kernel's `Shared`.
        let fixed_bytes = staged * (2 * BLOCK_COLUMNS + 4 * sets) + 4 * (items * TILE_ROWS + 32);
        let item_bytes = chunk * self.encoding.block_bytes() + size_of::<u64>();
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
            .with("HALVES", halves)
            .with("WARPS", warps)
            .with("DEPTH", depth)
            .with("NORMALIZES", args.norm_weight != Ptr::NULL)
            .with("ROUTED", args.picks != Ptr::NULL)
            .with("IS_BF16", args.input.is_bf16);
        let shared_bytes = least.max(fixed_bytes + depth * warps * item_bytes);
        Launch { shared_bytes, ..kernel.launch(grid, [32 * warps, 1, 1], args) }.into()
    }

    /// Computes `shares` tiles of `tokens` tokens.
    pub fn tiled(&self, mut args: Product, tokens: usize, shares: usize) -> Command {
        let Hardware { multiprocessors, shared_bytes, .. } = self.hardware;
        let warp_rows = if self.is_gated() { TILE_ROWS } else { 2 * TILE_ROWS };
        // Warps along the rows share their inputs, so there are as many as leave one wave of blocks.
        let mut blocks_with = |row_warps: usize| self.deal(&mut args, row_warps * warp_rows);
        let (input_bytes, warp_bytes) =
            (tokens * 2 * BLOCK_COLUMNS, 2 * self.encoding.block_bytes());
        let most = ((shared_bytes / 2 - input_bytes) / warp_bytes).min(8);
        let row_warps = (1..most)
            .find(|&row_warps| shares * blocks_with(row_warps) <= multiprocessors)
            .unwrap_or(most);
        let blocks = blocks_with(row_warps);
        // A multiprocessor holds sixteen warps, of one block or of two.
        let (warps, room) = if blocks * shares > multiprocessors {
            (8, shared_bytes / 2 - 1024)
        } else {
            (16, shared_bytes)
        };
        let stage_bytes = |depth_warps: usize| depth_warps * (input_bytes + row_warps * warp_bytes);
        let fits = |&depth_warps: &usize| {
            2 * stage_bytes(depth_warps) <= room
                && row_warps * depth_warps * tokens * 33 * 4 <= shared_bytes
        };
        let depth_warps =
            (1..=(warps / row_warps).min(args.blocks as usize)).rev().find(fits).unwrap_or(1);
        let stages = (room / stage_bytes(depth_warps)).clamp(2, 4);
        let results_bytes = row_warps * depth_warps * tokens * 33 * size_of::<f32>();
        let kernel = self
            .encoding
            .kernel(kernel::PRODUCT_TILED)
            .with("TOKENS", tokens)
            .with("ROW_WARPS", row_warps)
            .with("DEPTH_WARPS", depth_warps)
            .with("STAGES", stages);
        let launch = kernel.launch([blocks, shares, 1], [32 * row_warps * depth_warps, 1, 1], args);
        Launch { shared_bytes: results_bytes.max(stages * stage_bytes(depth_warps)), ..launch }
            .into()
    }
}

/// The working memory of one projection's way through cuBLASLt.
struct Widened {
    weights: Tensor,
    /// For a gated projection, the results of the gate and of the up matrix.
    halves: Option<[Tensor; 2]>,
    workspace: Ptr<u8>,
}

impl Widened {
    fn new(builder: &mut Builder<'_>, projection: &Projection<'_>) -> Self {
        let (rows, cols) = (projection.linear.weight.rows(), projection.linear.weight.cols());
        let is_gated = matches!(projection.finish, Finish::Gate(..));
        Self {
            weights: builder.arena.scratch_bf16("widened", rows, cols),
            halves: is_gated.then(|| {
                ["gate", "up"].map(|name| builder.arena.scratch_bf16(name, builder.max_rows, rows))
            }),
            workspace: builder.arena.scratch("workspace", GEMM_WORKSPACE),
        }
    }

    fn multiply(
        &self,
        encoding: Encoding,
        segment: &Segment,
        input: Tensor,
        rows: usize,
        commands: &mut Vec<Command>,
    ) {
        let Segment { output, bias, second_bias, function, .. } = *segment;
        let mut product = |weights: Ptr<u8>, addend: Tensor, output: Tensor| {
            let blocks = (output.width as usize).div_ceil(TILE_ROWS)
                * (input.stride as usize / BLOCK_COLUMNS);
            let args = Widen { weights, output: self.weights, rows: output.width };
            commands.push(
                encoding
                    .kernel(kernel::WIDEN)
                    .launch([blocks.div_ceil(8), 1, 1], [256, 1, 1], args)
                    .into(),
            );
            commands.push(Command::Gemm(Gemm {
                weights: self.weights,
                input,
                addend,
                output,
                rows,
                workspace: self.workspace,
            }));
        };
        if let Some([gate, up]) = self.halves {
            product(segment.weights, Tensor::default(), gate);
            product(segment.second, Tensor::default(), up);
            let args = Elementwise {
                right: up,
                left_bias: bias,
                right_bias: second_bias,
                operation: GATE,
                function,
                ..copy(gate, output)
            };
            return commands.push(elementwise(args, rows));
        }
        product(segment.weights, segment.other, output);
        if bias != Ptr::NULL {
            commands
                .push(elementwise(Elementwise { left_bias: bias, ..copy(output, output) }, rows));
        }
    }
}

pub fn project(
    builder: &mut Builder<'_>,
    stage: &Stage<'_>,
    projections: &[Projection<'_>],
) -> Step {
    let operand = Operand::new(builder, stage.inputs[0]);
    // Paranoid steps are small, and must reach this path too.
    let many_tokens = if builder.limits.paranoid { 100 } else { MANY_TOKENS };
    // The output head is too large to widen.
    let widens = builder.hardware.has_blas
        && builder.max_rows >= many_tokens
        && !stage.outputs.contains(&builder.plan.output());
    let (mut groups, mut widened) = (Vec::<Group>::new(), Vec::new());
    for (projection, &output) in projections.iter().zip(&stage.outputs) {
        let (encoding, segment) =
            (Encoding::of(projection.linear.weight.format()), segment(builder, projection, output));
        let has_room = |group: &&mut Group| {
            group.encoding == encoding
                && group.is_gated() == (segment.second != Ptr::NULL)
                && group.segments.len() < SEGMENTS as usize
        };
        match groups.iter_mut().find(has_room) {
            Some(group) => group.segments.push(segment),
            None => {
                groups.push(Group { encoding, segments: vec![segment], hardware: builder.hardware })
            }
        }
        widened.extend(widens.then(|| (Widened::new(builder, projection), encoding, segment)));
    }
    Box::new(move |batch, commands| {
        let rows = batch.rows.len;
        let (args, tokens) =
            (operand.ready(rows, commands), rows.next_power_of_two().clamp(8, MAX_TILE));
        if widens && rows >= many_tokens {
            widened.iter().for_each(|(widened, encoding, segment)| {
                widened.multiply(*encoding, segment, args.input, rows, commands)
            });
        } else {
            commands.extend(groups.iter().map(|group| {
                if rows == 1 {
                    group.single(args)
                } else {
                    group.tiled(args, tokens, rows.div_ceil(tokens))
                }
            }));
        }
    })
}

fn segment(builder: &mut Builder<'_>, projection: &Projection<'_>, output: Value) -> Segment {
    let (output, finish) =
        (builder.tensor(output), projection.finish.map(|up| *up, |addend| builder.tensor(*addend)));
    let mut place = |linear: &Linear| {
        (builder.arena.matrix(&linear.weight), builder.arena.vector(linear.bias.as_deref()))
    };
    let (weights, bias) = place(projection.linear);
    let stored = Segment { weights, bias, output, finish: ADD, ..Segment::default() };
    match finish {
        Finish::Store => stored,
        Finish::Add(other) => Segment { other, ..stored },
        Finish::Gate(function, up) => {
            let (second, second_bias) = place(up);
            Segment { second, second_bias, function: function.into(), finish: GATE, ..stored }
        }
    }
}
