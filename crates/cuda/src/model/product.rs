//! Projections: one token streams the weights, a few share them in tiles, and many go to cuBLASLt.

use emelex_plan::lowering::{Finish, Projection, Stage};
use emelex_plan::{Linear, Result, Value};

use super::group::Group;
use super::rows::{copy, elementwise};
use super::{Builder, Step};
use crate::abi::{
    ADD, AHEAD_PIECE, Ahead, Elementwise, GATE, Product, Ptr, SEGMENTS, Segment, Tensor, Widen,
};
use crate::kernel::{self, Command, GEMM_WORKSPACE, Gemm};
use crate::pack::{BLOCK_COLUMNS, Encoding, TILE_ROWS, packed_bytes};

/// From this many tokens on, widening a matrix for cuBLASLt costs less than its kernels gain.
const MANY_TOKENS: usize = 384;
const MANY_TOKENS_FOR_WARPGROUPS: usize = 1280;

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

/// The product after attention has its weights by the time that it has its input, which leaves memory
/// idle. So it asks for some of those of `next`.
fn ahead(builder: &mut Builder<'_>, next: &Projection<'_>) -> Ahead {
    const BYTES: usize = 6 << 20;
    let (matrix, weights) = (&next.linear.weight, builder.arena.matrix(&next.linear.weight));
    let (second, share) = match next.finish {
        Finish::Gate(_, up) => (builder.arena.matrix(&up.weight), BYTES / 2),
        _ => (Ptr::NULL, BYTES),
    };
    let pieces = share.min(packed_bytes(matrix)) / AHEAD_PIECE as usize;
    let stride = packed_bytes(matrix) / pieces.max(1) / 128 * 128;
    Ahead { weights, second, pieces: pieces as u32, stride: stride as u32 }
}

pub fn project(
    builder: &mut Builder<'_>,
    stage: &Stage<'_>,
    projections: &[Projection<'_>],
    next: Option<&Projection<'_>>,
) -> Result<Step> {
    let mut operand = Operand::new(builder, stage.inputs[0]);
    operand.single.ahead = next.map_or_else(Ahead::default, |next| ahead(builder, next));
    // Paranoid steps are small, and must reach this path too.
    let many_tokens = if builder.limits.paranoid {
        100
    } else {
        if builder.hardware.is_hopper { MANY_TOKENS_FOR_WARPGROUPS } else { MANY_TOKENS }
    };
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
    groups.iter().try_for_each(|group| group.check(operand.stored, 0))?;
    Ok(Box::new(move |batch, commands| {
        let rows = batch.rows.len;
        let args = operand.ready(rows, commands);
        if widens && rows >= many_tokens {
            widened.iter().for_each(|(widened, encoding, segment)| {
                widened.multiply(*encoding, segment, args.input, rows, commands)
            });
        } else {
            commands.extend(groups.iter().map(|group| {
                if rows == 1 {
                    group.single(args, 0)
                } else {
                    let tokens = group.tile_for(rows);
                    group.tiled(args, tokens, rows.div_ceil(tokens))
                }
            }));
        }
    }))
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
