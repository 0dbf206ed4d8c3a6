//! Times a feed-forward layer on 512 tokens in every weight format, against 4-bit weights.

use std::time::{Duration, Instant};

use emelex_cpu::Cpu;
use emelex_plan::format::random_matrix;
use emelex_plan::{
    Activation, Backend, Entry, Feed, Float, Format, Gating, Limits, Linear, Op, PlanBuilder,
    Program, Result, Want,
};

const TOKENS: usize = 512;
const ROUNDS: usize = 7;

fn layer(format: Format) -> Result<Box<dyn Program>> {
    let linear = |input, rows, cols| -> Result<Op> {
        let weight = random_matrix(rows, cols, format, 1, 0.02)?;
        Ok(Op::Linear { input, linear: Linear { weight, bias: None } })
    };
    let mut builder = PlanBuilder::default();
    let table = random_matrix(TOKENS, 2048, Format::Dense(Float::F32), 0, 1.0)?;
    let input = builder.push(Op::Embed { table })?;
    let gate = builder.push(linear(input, 4096, 2048)?)?;
    let up = builder.push(linear(input, 4096, 2048)?)?;
    let hidden = builder.push(Op::Gated { gate, up, function: Gating::Plain(Activation::Silu) })?;
    let input = builder.push(linear(hidden, 2048, 4096)?)?;
    builder.push(Op::Slice { input, start: 0, width: 1 })?;
    let limits =
        Limits { step_tokens: TOKENS, step_outputs: TOKENS, context: TOKENS, paranoid: false };
    Cpu::new(None)?.compile(&builder.finish()?, &limits)
}

fn time(program: &mut dyn Program) -> Result<Duration> {
    let (state, tokens): (_, Vec<u32>) = (program.create()?, (0..TOKENS as u32).collect());
    let (start, want) = (Instant::now(), Want::Logits { rows: TOKENS });
    program.submit(&[Entry { state, feed: Feed::Tokens(&tokens), want, tentative: false }])?;
    program.collect()?;
    program.release(state);
    Ok(start.elapsed())
}

fn main() -> Result<()> {
    let mut four_bits = layer(Format::Affine { bits: 4, group: 64, scales: Float::Bf16 })?;
    for format in Format::examples() {
        let mut program = layer(format)?;
        let shares = (0..ROUNDS)
            .map(|_| Ok(time(four_bits.as_mut())?.div_duration_f64(time(program.as_mut())?)));
        let mut shares = shares.collect::<Result<Vec<_>>>()?;
        shares.sort_by(f64::total_cmp);
        println!("{format}: {:.0}%", 100.0 * shares[ROUNDS / 2]);
    }
    Ok(())
}
