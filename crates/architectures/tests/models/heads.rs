//! Draft heads give the logits of `transformers`' layers for multi-token prediction.

use emelex_architectures::Model;
use emelex_plan::{Backend, DraftHead, Entry, Feed, Output, Program, Reference, StateId, Want};

use crate::compare::*;
use crate::fixture::*;

const CASES: [&str; 2] = ["qwen3_5", "qwen3_5_moe"];
/// The last tokens, for which the head reads its own features.
const CHAINED: usize = 3;

fn with_head(case: &str) -> Draft {
    Draft::of_recipes(case, &folder("heads").join(format!("{case}.jsonl")))
}

fn step(program: &mut dyn Program, state: StateId, feed: Feed<'_>, rows: usize) -> Vec<f32> {
    program
        .submit(&[Entry { state, feed, want: Want::Logits { rows }, tentative: false }])
        .unwrap();
    let Output::Logits(logits) = program.collect().unwrap().remove(0) else { panic!("no logits") };
    logits
}

/// The head's logits after each token but the first.
fn guesses(backend: &dyn Backend, head: &DraftHead) -> Vec<f32> {
    let (tokens, table) = (tokens(), head.embedding.open().unwrap());
    let [mut trunk, mut program] =
        [&head.trunk, &head.plan].map(|plan| compile(backend, plan, tokens.len()));
    let row = |token: u32, features: &[f32]| {
        let mut embedding = vec![0.0; head.embedding.cols()];
        table.decode(token as usize, &mut embedding);
        [&embedding, features].concat()
    };
    let (known, chained) = tokens.split_at(tokens.len() - CHAINED);
    let state = trunk.create().unwrap();
    step(&mut *trunk, state, Feed::Tokens(known), 1);
    let rows =
        known[1..].iter().enumerate().flat_map(|(at, &token)| row(token, trunk.features(at)));
    let (values, count) = (&rows.collect::<Vec<_>>(), known.len() - 1);

    let state = program.create().unwrap();
    let mut logits = step(&mut *program, state, Feed::Rows { count, values }, count);
    // Features are counted among the wanted rows.
    program.truncate(state, count - 5).unwrap();
    let values = &values[values.len() / count * (count - 5)..];
    step(&mut *program, state, Feed::Rows { count: 5, values }, 1);
    for &token in chained {
        let values = &row(token, program.features(0));
        logits.extend(step(&mut *program, state, Feed::Rows { count: 1, values }, 1));
    }
    logits
}

fn assert_head_agrees(case: &str, model: Model) {
    let (head, positions) = (model.head.unwrap(), tokens().len() - 1);
    let expected = read_floats(&folder("heads").join(format!("{case}.f32")));
    let error = worst_error(&guesses(&Reference, &head), &expected, positions);
    assert!(error < EXACT, "{case}: {error}");
    for backend in tuned_backends() {
        let divergence = mean_divergence(&guesses(&*backend, &head), &expected, positions);
        assert!(divergence < 0.01, "{case} on {}: {divergence}", backend.describe());
    }
    let plain = reference_logits(&model.plan, &tokens());
    assert_none(disagreements(case, &head.trunk, &tokens(), &plain, &EVERY_FEEDING));
}

#[test]
fn published_heads_agree_with_transformers() {
    CASES.into_iter().for_each(|case| assert_head_agrees(case, with_head(case).load().unwrap()));
}

#[test]
fn a_head_in_a_gguf_file_agrees_too() {
    assert_head_agrees("qwen3_5", load(&folder("heads").join("qwen3_5.gguf")).unwrap());
}

#[test]
fn a_model_with_part_of_a_head_loads_without_it() {
    let mut draft = with_head("qwen3_5");
    draft.tensors.remove("mtp.layers.0.mlp.up_proj.weight").unwrap();
    assert!(draft.load().unwrap().head.is_none());
}
