//! Operations that treat each token alone.

use emelex_plan::lowering::Stage;
use emelex_plan::{Gating, Op};

use super::{Builder, Step, attention};
use crate::abi::{ADD, Elementwise, Embed, GATE, MULTIPLY, Norm, Rotate, Tensor};
use crate::kernel::{self, Command};
use crate::pack::Encoding;

/// The arguments that copy `input` to `output`.
pub fn copy(input: Tensor, output: Tensor) -> Elementwise {
    Elementwise { left: input, output, operation: MULTIPLY, factor: 1.0, ..Elementwise::default() }
}

pub fn elementwise(args: Elementwise, rows: usize) -> Command {
    kernel::ELEMENTWISE.plain().over(args.output, rows, 256, 4, args).into()
}

pub fn transform(builder: &mut Builder<'_>, stage: &Stage<'_>, op: &Op) -> Step {
    let output = builder.tensor(stage.outputs[0]);
    let [input, right] = [0, 1].map(|index| {
        stage.inputs.get(index).map(|&value| builder.tensor(value)).unwrap_or_default()
    });
    let product = Elementwise { right, ..copy(input, output) };
    let args = match *op {
        Op::Embed { ref table } => {
            let kernel = Encoding::of(table.format()).kernel(kernel::EMBED);
            let args = Embed {
                table: builder.arena.matrix(table),
                output,
                vocabulary: table.rows() as u32,
                ..Embed::default()
            };
            return Box::new(move |batch, commands| {
                commands.push(
                    kernel
                        .clone()
                        .over(
                            output,
                            batch.rows.len,
                            128,
                            16,
                            Embed { rows: batch.rows.start, ..args },
                        )
                        .into(),
                );
            });
        }
        Op::Norm { group, ref weight, eps, .. } => {
            let weight_len = weight.as_ref().map_or(0, |weight| weight.len() as i32);
            let args = Norm {
                input,
                output,
                weight: builder.arena.vector(weight.as_deref()),
                weight_len,
                group: group as i32,
                eps,
            };
            let is_folded = builder.fusion.foldable.contains_key(&stage.outputs[0]);
            return Box::new(move |batch, commands| {
                let rows = batch.rows.len;
                // Few rows wait for memory's latency, and many for its bandwidth.
                let threads =
                    group.div_ceil(if rows > 256 { 16 } else { 4 }).next_multiple_of(32).min(1024);
                if rows > 1 || !is_folded {
                    commands.push(
                        kernel::NORM
                            .plain()
                            .launch([output.width as usize / group, rows, 1], [threads, 1, 1], args)
                            .into(),
                    );
                }
            });
        }
        Op::Rope { ref rope, .. } => {
            let (heads, head_dim) = (attention::heads(builder.arena, input, [op]), rope.head_dim);
            return Box::new(move |batch, commands| {
                let (grid, args) = (
                    [output.width as usize / head_dim, batch.rows.len, 1],
                    Rotate { heads, output, rows: batch.rows.start },
                );
                commands.push(
                    kernel::ROPE.with("HEAD_DIM", head_dim).launch(grid, [32, 1, 1], args).into(),
                );
            });
        }
        Op::PositionScale { beta, period, .. } => {
            Elementwise { factor: beta, period: period.min(i32::MAX as usize) as i32, ..product }
        }
        Op::Input { .. } => copy(builder.input, output),
        Op::Scale { factor, .. } => Elementwise { factor, ..product },
        Op::Slice { start, .. } => Elementwise { start: start as i32, ..product },
        Op::Multiply { .. } => product,
        Op::Add { .. } => Elementwise { operation: ADD, ..product },
        Op::Activate { function, .. } => {
            Elementwise { operation: GATE, function: Gating::Plain(function).into(), ..product }
        }
        Op::Gated { function, .. } => {
            Elementwise { operation: GATE, function: function.into(), ..product }
        }
        _ => unreachable!("other operations have steps of their own"),
    };
    Box::new(move |batch, commands| {
        commands.push(elementwise(Elementwise { rows: batch.rows.start, ..args }, batch.rows.len))
    })
}
