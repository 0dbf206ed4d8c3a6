//! Runs a plan on every backend, and measures it against an oracle.

use std::sync::LazyLock;

use emelex_cpu::{Cpu, Isa};
use emelex_cuda::Cuda;
use emelex_plan::conformance::relative_error;
use emelex_plan::{Backend, Entry, Feed, Limits, Output, Plan, Program, Reference, StateId, Want};

/// The most that the reference backend may be off at any position, in relative L2 norm.
pub const EXACT: f32 = 1e-4;

/// The mean KL divergence that a tuned backend may have with 16-bit weights, and with quantized.
const DIVERGENCE: [f32; 2] = [0.002, 0.01];

const STEP_TOKENS: usize = 256;

/// Every backend that is held to the oracles beside the reference. A new one joins here.
///
/// `.ci/gpu` sets `EMELEX_TEST_CUDA` to hold the card to them instead.
pub fn tuned_backends() -> Vec<Box<dyn Backend>> {
    static CARD: LazyLock<Cuda> = LazyLock::new(|| {
        Cuda::new(0, std::env::var_os("EMELEX_TEST_KERNEL_CACHE").map(Into::into)).unwrap()
    });
    if std::env::var_os("EMELEX_TEST_CUDA").is_some() {
        return vec![Box::new(CARD.clone())];
    }
    if std::env::var_os("EMELEX_TEST_MLX").is_some() {
        return vec![emelex_mlx::open().unwrap()];
    }
    Isa::available()
        .into_iter()
        .map(|isa| Box::new(Cpu::with_isa(isa, Some(2)).unwrap()) as _)
        .collect()
}

/// A way to feed a prompt. All must give the same logits.
#[derive(Clone, Copy, Debug)]
pub enum Feeding {
    /// In steps of this many tokens.
    Steps(usize),
    /// As drafts with a wrong ending that is taken back, each on a fork of the state before it.
    RolledBack,
}

pub const WHOLE: Feeding = Feeding::Steps(STEP_TOKENS);
pub const EVERY_FEEDING: [Feeding; 4] =
    [WHOLE, Feeding::Steps(13), Feeding::Steps(1), Feeding::RolledBack];

pub fn compile(backend: &dyn Backend, plan: &Plan, tokens: usize) -> Box<dyn Program> {
    let limits = Limits {
        step_tokens: STEP_TOKENS,
        step_outputs: STEP_TOKENS,
        context: tokens + 8,
        paranoid: false,
    };
    backend.compile(plan, &limits).unwrap()
}

fn step(program: &mut dyn Program, state: StateId, tokens: &[u32], tentative: bool) -> Vec<f32> {
    let want = Want::Logits { rows: tokens.len() };
    program.submit(&[Entry { state, feed: Feed::Tokens(tokens), want, tentative }]).unwrap();
    let Output::Logits(logits) = program.collect().unwrap().remove(0) else {
        panic!("no logits came back")
    };
    logits
}

/// The logits of every position.
pub fn logits(program: &mut dyn Program, tokens: &[u32], feeding: Feeding) -> Vec<f32> {
    let mut state = program.create().unwrap();
    let mut all = Vec::new();
    match feeding {
        Feeding::Steps(size) => {
            tokens.chunks(size).for_each(|chunk| all.extend(step(program, state, chunk, false)))
        }
        Feeding::RolledBack => {
            for chunk in tokens.chunks(5) {
                let (abandoned, length) = (state, program.length(state).unwrap());
                state = program.fork(abandoned).unwrap();
                step(program, abandoned, &[7, 7], false);
                program.release(abandoned);
                let draft = step(program, state, &[chunk, &[1, 2, 3]].concat(), true);
                program.truncate(state, length + chunk.len()).unwrap();
                all.extend(&draft[..draft.len() / (chunk.len() + 3) * chunk.len()]);
            }
        }
    }
    program.release(state);
    all
}

pub fn reference_logits(plan: &Plan, tokens: &[u32]) -> Vec<f32> {
    logits(compile(&Reference, plan, tokens.len()).as_mut(), tokens, WHOLE)
}

/// The largest relative error of any of `positions` rows.
pub fn worst_error(found: &[f32], expected: &[f32], positions: usize) -> f32 {
    assert_eq!(found.len(), expected.len());
    let width = expected.len() / positions;
    let errors = found
        .chunks(width)
        .zip(expected.chunks(width))
        .map(|(found, expected)| relative_error(found, expected));
    errors.max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap()
}

pub fn log_softmax(logits: &[f32]) -> impl Iterator<Item = f64> {
    let top = logits.iter().copied().fold(f32::MIN, f32::max);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - top).exp())).sum();
    let shift = f64::from(top) + total.ln();
    logits.iter().map(move |&logit| f64::from(logit) - shift)
}

pub fn mean_divergence(found: &[f32], expected: &[f32], positions: usize) -> f32 {
    assert_eq!(found.len(), expected.len());
    let width = expected.len() / positions;
    let pairs = found
        .chunks(width)
        .zip(expected.chunks(width))
        .flat_map(|(found, expected)| log_softmax(found).zip(log_softmax(expected)));
    (pairs.map(|(found, expected)| expected.exp() * (expected - found)).sum::<f64>()
        / positions as f64) as f32
}

/// Prints how far each backend is from `expected`, and returns the lines of those too far off.
pub fn disagreements(
    name: &str,
    plan: &Plan,
    tokens: &[u32],
    expected: &[f32],
    feedings: &[Feeding],
) -> Vec<String> {
    let quantized = plan
        .nodes()
        .iter()
        .flat_map(|node| node.op.matrices())
        .any(|matrix| matrix.format().scheme().is_some());
    let mut failures = Vec::new();
    let mut hold =
        |backend: &dyn Backend, measure: fn(&[f32], &[f32], usize) -> f32, limit: f32| {
            let mut program = compile(backend, plan, tokens.len());
            for &feeding in feedings {
                let distance =
                    measure(&logits(program.as_mut(), tokens, feeding), expected, tokens.len());
                let line = format!(
                    "{name} on {}, {feeding:?}: {distance:.1e} of at most {limit:.0e}",
                    backend.describe()
                );
                println!("{line}");
                failures.extend((distance.is_nan() || distance > limit).then_some(line));
            }
        };
    hold(&Reference, worst_error, EXACT);
    for backend in tuned_backends() {
        hold(backend.as_ref(), mean_divergence, DIVERGENCE[usize::from(quantized)]);
    }
    failures
}

pub fn assert_none(failures: impl IntoIterator<Item = String>) {
    let failures: Vec<_> = failures.into_iter().collect();
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}
