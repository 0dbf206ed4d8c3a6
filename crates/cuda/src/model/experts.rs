//! Mixtures of experts. Routing stays on the device.

use emelex_plan::lowering::Stage;
use emelex_plan::{Error, Expert, Experts, Linear, Result, Scoring};

use super::group::Group;
use super::product::Operand;
use super::{Builder, Step};
use crate::abi::{ADD, Combine, GATE, Product, Route, Segment, SortPicks, Tensor};
use crate::kernel;
use crate::pack::Encoding;

const MAX_EXPERTS: usize = 1024;

/// Up to this many picks rarely share an expert, so each streams its own without sorting.
const FEW_PICKS: usize = 32;

/// One projection of every expert.
fn stack(
    builder: &mut Builder<'_>,
    op: &Experts,
    output: Tensor,
    projection: impl Fn(&Expert) -> &Linear,
) -> Group {
    let linears: Vec<_> = op.experts.iter().map(projection).collect();
    let biases: Option<Vec<_>> = linears.iter().map(|linear| linear.bias.as_deref()).collect();
    let weights =
        builder.arena.stack(&linears.iter().map(|linear| &linear.weight).collect::<Vec<_>>());
    let bias = builder.arena.vector(biases.map(|biases| biases.concat()).as_deref());
    let segment = Segment { weights, bias, output, finish: ADD, ..Segment::default() };
    Group {
        encoding: Encoding::of(linears[0].weight.format()),
        segments: vec![segment],
        hardware: builder.hardware,
    }
}

/// The launches that fill `hidden`: one, unless the gate and the up matrix differ in format.
fn widening(builder: &mut Builder<'_>, op: &Experts, hidden: Tensor) -> Vec<Group> {
    let mut gate = stack(builder, op, hidden, |expert| expert.gate.as_ref().unwrap_or(&expert.up));
    let segment = &mut gate.segments[0];
    (segment.finish, segment.function) = (GATE, op.function.into());
    if op.experts[0].gate.is_none() {
        return vec![gate];
    }
    let up = stack(builder, op, hidden, |expert| &expert.up);
    if up.encoding != gate.encoding {
        segment.other = hidden;
        return vec![up, gate];
    }
    (segment.second, segment.second_bias) = (up.segments[0].weights, up.segments[0].bias);
    vec![gate]
}

pub fn mix(builder: &mut Builder<'_>, stage: &Stage<'_>, op: &Experts) -> Result<Step> {
    let (count, router, top_k) = (op.experts.len(), &op.router, op.router.top_k);
    if count > MAX_EXPERTS {
        return Err(Error::Unsupported(format!(
            "{count} experts in a layer are more than the {MAX_EXPERTS} that CUDA runs; use --device cpu"
        )));
    }
    let (input, output, max_picks) = (
        Operand::new(builder, op.input),
        builder.tensor(stage.outputs[0]),
        builder.max_rows * top_k,
    );
    let hidden =
        builder.arena.scratch_bf16("expert hidden", max_picks, op.experts[0].up.weight.rows());
    let results = builder.arena.scratch_bf16("expert results", max_picks, output.width as usize);
    let (widening, down) =
        (widening(builder, op, hidden), stack(builder, op, results, |expert| &expert.down));

    let picks = builder.arena.scratch("picks", max_picks);
    let route = Route {
        logits: builder.tensor(op.logits),
        picks,
        choice_bias: builder.arena.vector(router.choice_bias.as_deref()),
        factors: builder.arena.vector(router.factors.as_deref()),
        top_k: top_k as i32,
        softmax: (router.scoring == Scoring::Softmax).into(),
        normalize: router.normalize.into(),
        groups: router.groups.map_or(0, |groups| groups.count as i32),
        kept_groups: router.groups.map_or(0, |groups| groups.keep as i32),
    };
    let (sorted, shares) =
        (builder.arena.scratch("sorted", max_picks), builder.arena.scratch("shares", max_picks));
    let absorbed_addition =
        matches!(builder.plan.nodes()[stage.outputs[0].0].op, emelex_plan::Op::Add { .. });
    let addend =
        if absorbed_addition { builder.tensor(stage.inputs[2]) } else { Tensor::default() };

    widening.iter().try_for_each(|group| group.check(builder.tensor(op.input), 0))?;
    down.check(hidden, 0)?;
    let mut mixing = down.clone();
    (mixing.segments[0].output, mixing.segments[0].other) = (output, addend);
    // One block then holds the inputs of all a token's picks.
    let can_mix = top_k <= 32 && mixing.check(hidden, top_k).is_ok();
    let combine = move |rows| {
        let args = Combine { results, addend, output, picks, top_k: top_k as i32 };
        kernel::COMBINE.plain().over(output, rows, 128, 4, args).into()
    };

    Ok(Box::new(move |batch, commands| {
        let (rows, all) = (batch.rows.len, batch.rows.len * top_k);
        commands.push(
            kernel::ROUTE.with("EXPERTS", count).launch([rows, 1, 1], [32, 1, 1], route).into(),
        );
        let from_input = Product { picks_a_row: top_k as i32, ..input.ready(rows, commands) };
        let from_hidden = Operand::of(hidden).ready(all, commands);
        if rows == 1 || all <= FEW_PICKS {
            let picked = |rows: usize, args| Product { picks, rows: rows as i32, ..args };
            commands.extend(widening.iter().map(|group| group.single(picked(all, from_input), 0)));
            if can_mix {
                return commands.push(mixing.single(picked(rows, from_hidden), top_k));
            }
            return commands.extend([down.single(picked(all, from_hidden), 0), combine(rows)]);
        }
        let products =
            widening.iter().map(|group| (group, from_input)).chain([(&down, from_hidden)]);
        let tiles = products.clone().map(|(group, _)| group.tile_for(3 * all / (2 * count)));
        let tokens = tiles.fold(usize::MAX, usize::min);
        let share_count = all.min(all / tokens + count);
        let sort = SortPicks {
            picks,
            sorted,
            shares,
            count: all as i32,
            share_count: share_count as i32,
            share_size: tokens as i32,
        };
        commands.push(
            kernel::SORT_PICKS.with("EXPERTS", count).launch([1, 1, 1], [1024, 1, 1], sort).into(),
        );
        commands.extend(products.map(|(group, args)| {
            group.tiled(Product { shares, sorted, ..args }, tokens, share_count)
        }));
        commands.push(combine(rows));
    }))
}
