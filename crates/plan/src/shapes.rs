//! The shape rules of each operation.

use crate::{
    Attention, Cache, CacheId, Error, Experts, Gating, Linear, Node, Op, Result, Value, Vector,
};

/// Checks `op` against the nodes before it, and returns the width of its result.
pub(crate) fn check(op: &Op, nodes: &[Node], caches: &[Cache]) -> Result<usize> {
    require(
        op.inputs().iter().all(|input| input.0 < nodes.len()),
        "an operation reads a later value",
    )?;
    let width = |value: &Value| nodes[value.0].width;
    let result = match op {
        Op::Embed { table } => table.cols(),
        Op::Input { width } => {
            require(nodes.is_empty(), "fed rows are not the first operation")?;
            *width
        }
        Op::Linear { input, linear } => project(linear, width(input))?,
        Op::Norm { input, group, weight, .. } => {
            divides("a norm's group", *group, width(input))?;
            if let Some(weight) = weight {
                divides("a norm's group", *group, weight.len())?;
                divides("a norm's weight", weight.len(), width(input))?;
            }
            width(input)
        }
        Op::Rope { input, rope } => {
            divides("a rotary head", rope.head_dim, width(input))?;
            require(
                2 * rope.frequencies.len() <= rope.head_dim,
                "more columns rotate than a head has",
            )?;
            width(input)
        }
        Op::PositionScale { input, period, .. } => {
            require(*period > 0, "a position scale has no period")?;
            width(input)
        }
        Op::Attention(op) => attend(op, nodes, caches)?,
        Op::Add { left, right } | Op::Gated { gate: left, up: right, .. } => {
            equal("an operand", width(right), width(left))?
        }
        Op::Multiply { left, right } => divides("a factor", width(right), width(left))?,
        Op::Scale { input, .. } | Op::Activate { input, .. } => width(input),
        Op::Slice { input, start, width: taken } => {
            require(start + taken <= width(input), "a slice passes the end of its input")?;
            *taken
        }
        Op::Convolution(op) => {
            require(op.taps > 1, "a convolution needs at least two taps")?;
            equal("a convolution's weight", op.weight.len(), width(&op.input) * op.taps)?;
            optional("a convolution's bias", &op.bias, width(&op.input))?
        }
        Op::GatedDelta(op) => {
            let heads = divides("the key head count", op.key_heads, op.value_heads())?;
            require(op.key_dim > 0, "key heads have no columns")?;
            for len in [width(&op.step), width(&op.strength), op.step_bias.len()] {
                equal("a gated delta's gate", len, heads)?;
            }
            equal(
                "a gated delta's input",
                width(&op.input),
                2 * op.key_heads * op.key_dim + heads * op.value_dim,
            )?;
            heads * op.value_dim
        }
        Op::Scan(op) => {
            let heads = divides("the scan's group count", op.groups, op.heads())?;
            require(op.state_dim > 0, "a scan has no state")?;
            require(op.step_limits.0 <= op.step_limits.1, "a scan's step limits are out of order")?;
            for len in [width(&op.step), op.step_bias.len(), op.skip.len()] {
                equal("a scan's gate", len, heads)?;
            }
            equal(
                "a scan's input",
                width(&op.input),
                heads * op.head_dim + 2 * op.groups * op.state_dim,
            )?;
            heads * op.head_dim
        }
        Op::Experts(op) => mix(op, width(&op.input), width(&op.logits))?,
    };
    require(result > 0, "an operation has no columns")?;
    Ok(result)
}

/// Whether one of `nodes` appends to the cache.
pub(crate) fn is_filled(cache: CacheId, nodes: &[Node]) -> bool {
    nodes.iter().any(
        |node| matches!(&node.op, Op::Attention(op) if op.cache == cache && op.append.is_some()),
    )
}

fn project(linear: &Linear, input: usize) -> Result<usize> {
    equal("a projection's input", input, linear.weight.cols())?;
    optional("a projection's bias", &linear.bias, linear.weight.rows())
}

fn attend(op: &Attention, nodes: &[Node], caches: &[Cache]) -> Result<usize> {
    require(op.cache.0 < caches.len(), "attention names an undeclared cache")?;
    let cache = caches[op.cache.0];
    require(cache.window != Some(0), "an attention window is empty")?;
    require(
        op.append.is_some() != is_filled(op.cache, nodes),
        "a cache must be appended to once, before it is read",
    )?;
    let stored = cache.heads * cache.head_dim;
    let width = divides("the key width", stored, nodes[op.query.0].width)?;
    if let Some((key, value)) = op.append {
        equal("a key", nodes[key.0].width, stored)?;
        equal("a value", nodes[value.0].width, stored)?;
    }
    optional("the attention sinks", &op.sinks, width / cache.head_dim)?;
    Ok(width)
}

fn mix(op: &Experts, input: usize, logits: usize) -> Result<usize> {
    let count = equal("a router's output", logits, op.experts.len())?;
    optional("a router's bias", &op.router.choice_bias, count)?;
    optional("a router's factors", &op.router.factors, count)?;
    let mut eligible = count;
    if let Some(groups) = op.router.groups {
        divides("the expert group count", groups.count, count)?;
        require(
            groups.keep <= groups.count && count >= 2 * groups.count,
            "the expert groups are too few or too small",
        )?;
        eligible = count / groups.count * groups.keep;
    }
    require(
        (1..=eligible).contains(&op.router.top_k),
        "a router picks no expert, or more than there are",
    )?;
    let first = &op.experts[0];
    require(
        first.gate.is_some() || matches!(op.function, Gating::Plain(_)),
        "clamped experts need a gate",
    )?;
    let kind =
        |linear: &Linear| (linear.weight.format(), linear.weight.rows(), linear.bias.is_some());
    for expert in &op.experts {
        require(
            expert.projections().map(kind).eq(first.projections().map(kind)),
            "the experts of one layer differ in shape or format",
        )?;
        let hidden = project(&expert.up, input)?;
        if let Some(gate) = &expert.gate {
            equal("an expert's gate", project(gate, input)?, hidden)?;
        }
        project(&expert.down, hidden)?;
    }
    Ok(first.down.weight.rows())
}

fn require(holds: bool, otherwise: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Inconsistent(otherwise.into())) }
}

fn equal(what: &str, found: usize, expected: usize) -> Result<usize> {
    if found == expected {
        return Ok(expected);
    }
    Err(Error::Inconsistent(format!("{what} has {found} values where {expected} are expected")))
}

fn optional(what: &str, vector: &Option<Vector>, expected: usize) -> Result<usize> {
    equal(what, vector.as_ref().map_or(expected, |vector| vector.len()), expected)
}

fn divides(what: &str, part: usize, whole: usize) -> Result<usize> {
    if part > 0 && whole.is_multiple_of(part) {
        return Ok(whole);
    }
    Err(Error::Inconsistent(format!("{what} of {part} does not divide {whole}")))
}
