//! Operations that carry a fixed amount of state from token to token.

use emelex_plan::lowering::Stage;
use emelex_plan::{Convolution, Error, Op, Result};

use super::{Builder, Step};
use crate::abi::{Convolve, Recur};
use crate::kernel;

/// A head's keys must fit its threads' registers.
const MAX_KEY_DIM: usize = 256;

impl Builder<'_> {
    /// Takes room in every sequence's recurrent state, and returns its offset.
    fn take_state(&mut self, floats: usize) -> u64 {
        let offset = self.state.recurrent_floats;
        self.state.recurrent_floats += floats.next_multiple_of(32);
        offset as u64
    }
}

pub fn recur(builder: &mut Builder<'_>, stage: &Stage<'_>, op: &Op) -> Result<Step> {
    let output = builder.tensor(stage.outputs[0]);
    let (heads, key_dim, args) = match op {
        Op::Convolution(convolution) => {
            return Ok(convolve(builder, stage, convolution, op.recurrent_len()));
        }
        Op::GatedDelta(op) => {
            let keys = (op.key_heads * op.key_dim) as i32;
            let args = Recur {
                strength: builder.tensor(op.strength),
                rate: builder.arena.vector(Some(&op.rate)),
                step_bias: builder.arena.vector(Some(&op.step_bias)),
                key_start: keys,
                value_start: 2 * keys,
                key_heads: op.key_heads as i32,
                cycle_keys: op.cycle_keys.into(),
                ..Recur::default()
            };
            (op.value_heads(), op.key_dim, args)
        }
        Op::Scan(op) => {
            let args = Recur {
                rate: builder.arena.vector(Some(&op.rate)),
                step_bias: builder.arena.vector(Some(&op.step_bias)),
                skip: builder.arena.vector(Some(&op.skip)),
                key_start: output.width,
                query_start: output.width + (op.groups * op.state_dim) as i32,
                key_heads: op.groups as i32,
                least_step: op.step_limits.0,
                most_step: op.step_limits.1,
                ..Recur::default()
            };
            (op.heads(), op.state_dim, args)
        }
        _ => unreachable!("no other operation is recurrent"),
    };
    if key_dim > MAX_KEY_DIM {
        return Err(Error::Unsupported(format!(
            "recurrent keys of {key_dim} columns are wider than the {MAX_KEY_DIM} that CUDA runs; use --device cpu"
        )));
    }
    let value_dim = output.width as usize / heads;
    let state_offset = builder.take_state(heads * value_dim * key_dim.next_multiple_of(32));
    let args = Recur {
        input: builder.tensor(stage.inputs[0]),
        step: builder.tensor(stage.inputs[1]),
        output,
        state_offset,
        value_dim: value_dim as i32,
        ..args
    };
    let kernel =
        kernel::RECURRENCE.with("KEY_DIM", key_dim).with("DELTA", matches!(op, Op::GatedDelta(_)));
    Ok(Box::new(move |batch, commands| {
        let args = Recur { rows: batch.rows.start, spans: batch.spans.start, ..args };
        commands.push(
            kernel
                .clone()
                .launch([value_dim.div_ceil(32), heads, batch.spans.len], [256, 1, 1], args)
                .into(),
        );
    }))
}

fn convolve(
    builder: &mut Builder<'_>,
    stage: &Stage<'_>,
    op: &Convolution,
    state_floats: usize,
) -> Step {
    let args = Convolve {
        input: builder.tensor(op.input),
        output: builder.tensor(stage.outputs[0]),
        weight: builder.arena.vector(Some(&op.weight)),
        bias: builder.arena.vector(op.bias.as_deref()),
        state_offset: builder.take_state(state_floats),
        ..Convolve::default()
    };
    // Only the first run of rows may reach back into the state.
    let run = op.taps.max(16);
    let kernel = kernel::CONVOLUTION.with("TAPS", op.taps).with("RUN", run);
    Box::new(move |batch, commands| {
        let grid = [
            (args.output.width as usize).div_ceil(128),
            batch.longest.div_ceil(run),
            batch.spans.len,
        ];
        commands.push(
            kernel
                .clone()
                .launch(
                    grid,
                    [128, 1, 1],
                    Convolve { rows: batch.rows.start, spans: batch.spans.start, ..args },
                )
                .into(),
        );
    })
}
