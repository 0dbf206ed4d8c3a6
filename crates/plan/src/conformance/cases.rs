//! The rows of the table.

use std::sync::Arc;

use super::fixture::{F32, Fixture, VOCABULARY};
use crate::{
    Activation, Attention, Cache, Convolution, Expert, ExpertGroups, Experts, Float, Format,
    GatedDelta, Gating, Op, Plan, Result, Rope, Router, Scan, Scoring, Value,
};

/// Float32 arithmetic in another order.
const EXACT: f32 = 1e-4;
/// Operands rounded to 16 bits.
const HALF: f32 = 8e-3;
/// Activations rounded to 8 bits, once.
const BYTE: f32 = 1.5e-2;
/// Several such roundings in a row.
const LAYER: f32 = 5e-2;

const Q4: Format = Format::Affine { bits: 4, group: 64, scales: Float::Bf16 };
const BF16: Format = Format::Dense(Float::Bf16);
const SWIGLU: Gating = Gating::Plain(Activation::Silu);
const CLAMPED: Gating = Gating::Clamped { alpha: 1.702, limit: 1.2 };

type Build = Box<dyn Fn(&mut Fixture) -> Result<Value>>;

pub(super) struct Case {
    pub name: String,
    pub tolerance: f32,
    build: Build,
}

impl Case {
    pub fn plan(&self) -> Result<Plan> {
        let mut fixture = Fixture::new();
        (self.build)(&mut fixture)?;
        fixture.builder.finish()
    }
}

fn case(
    name: impl Into<String>,
    tolerance: f32,
    build: impl Fn(&mut Fixture) -> Result<Value> + 'static,
) -> Case {
    Case { name: name.into(), tolerance, build: Box::new(build) }
}

pub(super) fn all() -> Vec<Case> {
    [projections(), row_operations(), attentions(), recurrences(), mixtures(), layers()]
        .into_iter()
        .flatten()
        .collect()
}

fn projections() -> Vec<Case> {
    let mut cases = Vec::new();
    for format in Format::examples() {
        let (cols, tolerance) = match format.scheme() {
            None => (101, HALF),
            Some(scheme) if format.check(3 * scheme.group).is_ok() && scheme.group > 16 => {
                (3 * scheme.group, BYTE)
            }
            Some(_) => (512, BYTE),
        };
        cases.push(case(format!("linear {format}"), tolerance, move |f| {
            let input = f.input(cols)?;
            f.project(input, 83, format, true)
        }));
        cases.push(case(
            format!("embed {format}"),
            if format.scheme().is_some() { 2.0 * BYTE } else { EXACT },
            move |f| {
                let table = f.matrix(VOCABULARY, cols, format, 1.0)?;
                let input = f.push(Op::Embed { table })?;
                f.push(Op::Slice { input, start: cols - 37, width: 37 })
            },
        ));
    }
    for (format, tolerance) in [(Q4, BYTE), (BF16, HALF)] {
        cases.push(case(
            format!("linear {format}, long rows in a picked order"),
            tolerance,
            move |f| {
                let input = f.input(4160)?;
                let mut linear = f.linear(150, 4160, format, false)?;
                linear.weight = linear.weight.select((0..150).rev().step_by(2))?;
                f.push(Op::Linear { input, linear })
            },
        ));
    }
    cases
}

fn rope(head_dim: usize, pairs: usize, magnitude: f32) -> Arc<Rope> {
    let frequencies = (0..pairs).map(|pair| 1e4_f32.powf(-(pair as f32) / pairs as f32)).collect();
    Arc::new(Rope { head_dim, frequencies, magnitude })
}

fn row_operations() -> Vec<Case> {
    let unary = |name: String, width: usize, op: Box<dyn Fn(Value) -> Op>| {
        case(name, EXACT, move |f| {
            let input = f.input(width)?;
            let input = f.push(Op::Scale { input, factor: 3.0 })?;
            f.push(op(input))
        })
    };
    let binary = |name: String, right_width: usize, op: Box<dyn Fn(Value, Value) -> Op>| {
        case(name, EXACT, move |f| {
            let (left, right) = (f.input(69)?, f.input(right_width)?);
            f.push(op(left, right))
        })
    };
    let mut cases = vec![
        unary("slice".into(), 69, Box::new(|input| Op::Slice { input, start: 5, width: 41 })),
        unary(
            "position scale".into(),
            69,
            Box::new(|input| Op::PositionScale { input, beta: 0.4, period: 50 }),
        ),
        binary("add".into(), 69, Box::new(|left, right| Op::Add { left, right })),
        binary("add to itself".into(), 69, Box::new(|left, _| Op::Add { left, right: left })),
        binary("multiply".into(), 69, Box::new(|left, right| Op::Multiply { left, right })),
        binary("multiply by head".into(), 3, Box::new(|left, right| Op::Multiply { left, right })),
    ];
    use Activation::{GeluTanh, ReluSquared, Sigmoid, Silu, Softcap, Softplus};
    for function in [Silu, GeluTanh, ReluSquared, Sigmoid, Softplus, Softcap(2.5), Softcap(30.0)] {
        cases.push(unary(
            format!("activate {function:?}"),
            69,
            Box::new(move |input| Op::Activate { input, function }),
        ));
    }
    for function in [SWIGLU, Gating::Plain(GeluTanh), CLAMPED] {
        cases.push(binary(
            format!("gated {function:?}"),
            69,
            Box::new(move |gate, up| Op::Gated { gate, up, function }),
        ));
    }
    for (head_dim, pairs, magnitude) in [(64, 32, 1.0), (26, 13, 1.0), (80, 10, 1.3)] {
        let op = move |input| Op::Rope { input, rope: rope(head_dim, pairs, magnitude) };
        cases.push(unary(format!("rope {pairs} pairs of {head_dim}"), 3 * head_dim, Box::new(op)));
    }
    for (group, weights) in [(138, Some(138)), (23, Some(23)), (46, Some(138)), (46, None)] {
        cases.push(case(format!("norm over {group}, weights {weights:?}"), EXACT, move |f| {
            let input = f.input(138)?;
            f.norm(input, group, weights)
        }));
    }
    cases
}

fn attend(
    f: &mut Fixture,
    [query, key, value]: [Value; 3],
    cache: Cache,
    sinks: bool,
) -> Result<Attention> {
    let sinks = sinks.then(|| f.vector(f.builder.width(query) / cache.head_dim, -1.0, 4.0));
    let scale = 1.5 / (cache.head_dim as f32).sqrt();
    Ok(Attention { query, append: Some((key, value)), cache: f.builder.cache(cache), scale, sinks })
}

fn attentions() -> Vec<Case> {
    let shapes = [
        (2, 2, 64, None, false),
        (9, 3, 32, None, true),
        (2, 1, 128, None, false),
        (14, 1, 20, None, false),
        (1, 1, 256, Some(100), false),
        (4, 2, 80, Some(17), true),
        (2, 2, 16, Some(1), false),
        (1, 1, 512, None, false),
    ];
    let build = |f: &mut Fixture, queries: usize, cache: Cache, sinks: bool| {
        let stored = cache.heads * cache.head_dim;
        let inputs = [f.input(queries * cache.head_dim)?, f.input(stored)?, f.input(stored)?];
        attend(f, inputs, cache, sinks)
    };
    let shape_case = |(queries, heads, head_dim, window, sinks)| {
        let name = format!(
            "attention {queries}/{heads} heads of {head_dim}, window {window:?}, sinks {sinks}"
        );
        case(name, HALF, move |f| {
            let op = build(f, queries, Cache { heads, head_dim, window }, sinks)?;
            f.push(Op::Attention(op))
        })
    };
    let shared = case("attention over a shared cache", 2.0 * HALF, move |f| {
        let first = build(f, 4, Cache { heads: 2, head_dim: 32, window: Some(40) }, false)?;
        let query = f.push(Op::Attention(first.clone()))?;
        f.push(Op::Attention(Attention { query, append: None, ..first }))
    });
    shapes.into_iter().map(shape_case).chain([shared]).collect()
}

fn convolve(f: &mut Fixture, input: Value, taps: usize, biased: bool) -> Result<Value> {
    let width = f.builder.width(input);
    let (weight, bias) =
        (f.vector(width * taps, -1.0, 1.0), biased.then(|| f.vector(width, -1.0, 1.0)));
    f.push(Op::Convolution(Convolution { input, taps, weight, bias }))
}

fn recurrences() -> Vec<Case> {
    let mut cases = Vec::new();
    for (taps, biased) in [(4, false), (2, true), (7, true)] {
        cases.push(case(format!("convolution of {taps} taps"), EXACT, move |f| {
            let input = f.input(203)?;
            convolve(f, input, taps, biased)
        }));
    }
    for (key_heads, heads, key_dim, value_dim, cycle_keys) in
        [(1, 2, 128, 128, false), (2, 4, 24, 21, false), (2, 6, 32, 48, true)]
    {
        cases.push(case(
            format!("gated delta {heads}/{key_heads} heads of {key_dim} by {value_dim}"),
            HALF,
            move |f| {
                let input = f.input(2 * key_heads * key_dim + heads * value_dim)?;
                let (input, step, strength) =
                    (convolve(f, input, 4, false)?, f.input(heads)?, f.input(heads)?);
                let (mut rate, step_bias) =
                    (f.vector(heads, -0.3, -0.01).to_vec(), f.vector(heads, -2.0, 1.0));
                // Published models have heads that forget at once, which overflows careless chunking.
                rate[0] = -40.0;
                f.push(Op::GatedDelta(GatedDelta {
                    input,
                    step,
                    strength,
                    rate: rate.into(),
                    step_bias,
                    key_heads,
                    key_dim,
                    value_dim,
                    cycle_keys,
                }))
            },
        ));
    }
    for (heads, head_dim, groups, state_dim) in [(2, 64, 1, 128), (6, 21, 3, 13)] {
        cases.push(case(
            format!("scan {heads}/{groups} heads of {state_dim} by {head_dim}"),
            HALF,
            move |f| {
                let (input, step) =
                    (f.input(heads * head_dim + 2 * groups * state_dim)?, f.input(heads)?);
                let (rate, step_bias, skip) = (
                    f.vector(heads, -2.0, -0.05),
                    f.vector(heads, -2.0, 0.0),
                    f.vector(heads, 0.5, 1.5),
                );
                f.push(Op::Scan(Scan {
                    input,
                    step,
                    rate,
                    step_bias,
                    skip,
                    step_limits: (0.1, 1.0),
                    head_dim,
                    groups,
                    state_dim,
                }))
            },
        ));
    }
    cases
}

fn mixtures() -> Vec<Case> {
    let shapes = [
        (Q4, 128, SWIGLU, Scoring::Softmax, true, false),
        (BF16, 45, Gating::Plain(Activation::ReluSquared), Scoring::Sigmoid, false, false),
        (Format::Mxfp4, 96, CLAMPED, Scoring::Softmax, true, true),
        (F32, 45, Gating::Plain(Activation::GeluTanh), Scoring::Sigmoid, true, true),
    ];
    let shape_case = |(format, hidden, function, scoring, gated, biased): (
        Format,
        usize,
        Gating,
        Scoring,
        bool,
        bool,
    )| {
        case(
            format!("experts {format}, {scoring:?}"),
            if format.scheme().is_some() { LAYER } else { 2.0 * HALF },
            move |f| {
                // The logits come from a table, so that no rounding can change which experts are picked.
                let (input, logits) = (f.input(64)?, f.input(12)?);
                let mut experts = Vec::new();
                for _ in 0..12 {
                    let gate = gated.then(|| f.linear(hidden, 64, format, biased)).transpose()?;
                    experts.push(Expert {
                        gate,
                        up: f.linear(hidden, 64, format, biased)?,
                        down: f.linear(70, hidden, format, biased)?,
                    });
                }
                let sigmoid = scoring == Scoring::Sigmoid;
                let router = Router {
                    scoring,
                    choice_bias: sigmoid.then(|| f.vector(12, -0.2, 0.2)),
                    groups: (!gated).then_some(ExpertGroups { count: 4, keep: 2 }),
                    top_k: 3,
                    normalize: format != F32,
                    factors: sigmoid.then(|| f.vector(12, 0.5, 2.5)),
                };
                f.push(Op::Experts(Experts { input, logits, router, function, experts }))
            },
        )
    };
    shapes.into_iter().map(shape_case).collect()
}

/// Whole layers, in the patterns that backends fuse and in patterns that must stop them.
fn layers() -> Vec<Case> {
    let eight_bit = Format::Affine { bits: 8, group: 32, scales: Float::F16 };
    let mut cases = Vec::new();
    for (format, other) in [(Q4, Q4), (BF16, BF16), (Q4, eight_bit), (eight_bit, BF16)] {
        cases.push(case(format!("two layers of {format} and {other}"), LAYER, move |f| {
            let table = f.matrix(VOCABULARY, 128, format, 1.0)?;
            let mut x = f.push(Op::Embed { table: table.clone() })?;
            for window in [Some(33), None] {
                x = layer(f, x, window, format, other)?;
            }
            let input = f.norm(x, 128, Some(128))?;
            f.push(Op::Linear { input, linear: crate::Linear { weight: table, bias: None } })
        }));
    }
    cases.push(case("projections that are read twice", LAYER, |f| {
        let input = f.input(64)?;
        let (gate, up) = (f.project(input, 64, Q4, true)?, f.project(input, 64, Q4, true)?);
        let hidden = f.push(Op::Gated { gate, up, function: SWIGLU })?;
        let down = f.project(hidden, 64, Q4, false)?;
        let mut left = f.push(Op::Add { left: input, right: down })?;
        for right in [input, gate, down] {
            left = f.push(Op::Add { left, right })?;
        }
        Ok(left)
    }));
    cases.push(case("a projection added to its own input", BYTE, |f| {
        let left = f.input(192)?;
        let right = f.project(left, 192, Q4, true)?;
        f.push(Op::Add { left, right })
    }));
    cases
}

fn layer(
    f: &mut Fixture,
    x: Value,
    window: Option<usize>,
    format: Format,
    other: Format,
) -> Result<Value> {
    let normed = f.norm(x, 128, Some(128))?;
    let mut heads = [
        f.project(normed, 128, format, true)?,
        f.project(normed, 64, format, true)?,
        f.project(normed, 64, other, true)?,
    ];
    for head in &mut heads[..2] {
        let input = f.norm(*head, 32, Some(32))?;
        *head = f.push(Op::Rope { input, rope: rope(32, 16, 1.0) })?;
    }
    let attention = attend(f, heads, Cache { heads: 2, head_dim: 32, window }, false)?;
    let attended = f.push(Op::Attention(attention))?;
    let right = f.project(attended, 128, format, false)?;
    let x = f.push(Op::Add { left: x, right })?;

    let normed = f.norm(x, 128, Some(128))?;
    let (gate, up) =
        (f.project(normed, 192, format, false)?, f.project(normed, 192, other, false)?);
    let hidden = f.push(Op::Gated { gate, up, function: SWIGLU })?;
    let right = f.project(hidden, 128, other, false)?;
    f.push(Op::Add { left: x, right })
}
