//! Each family against `transformers` and `mlx-lm`.

use std::sync::Arc;

use emelex_architectures::{Model, Result};
use emelex_plan::{Cache, Op, Plan, PlanBuilder, Rope};

use crate::compare::{
    EVERY_FEEDING, EXACT, assert_none, disagreements, reference_logits, worst_error,
};
use crate::fixture::{Draft, cases_with, expected, folder, load, tokens};

fn hold_to(
    oracle: &str,
    cases: Vec<String>,
    at_least: usize,
    open: impl Fn(&str) -> Result<Model>,
) {
    assert!(cases.len() >= at_least, "fixtures are missing");
    assert_none(cases.iter().flat_map(|case| match open(case) {
        Ok(model) => {
            disagreements(case, &model.plan, &tokens(), &expected(case, oracle), &EVERY_FEEDING)
        }
        Err(error) => vec![format!("{case}: {error}")],
    }));
}

#[test]
fn published_checkpoints_agree_with_transformers() {
    hold_to("transformers", cases_with("tensors.jsonl"), 24, |case| Draft::published(case).load());
}

#[test]
fn mlx_checkpoints_agree_with_mlx_lm() {
    hold_to("mlx", cases_with("mlx"), 17, |case| load(&folder(case).join("mlx")));
}

/// The seeded weights are exact in Q4_0, so conversion must change nothing.
#[test]
fn gguf_files_agree_with_transformers() {
    hold_to("transformers", cases_with("gguf"), 12, |case| load(&folder(case).join("gguf")));
}

fn altered(plan: &Plan, change_cache: fn(&mut Cache), change_op: fn(&mut Op)) -> Plan {
    let mut builder = PlanBuilder::default();
    for mut cache in plan.caches().iter().copied() {
        change_cache(&mut cache);
        builder.cache(cache);
    }
    for mut op in plan.nodes().iter().map(|node| node.op.clone()) {
        change_op(&mut op);
        builder.push(op).unwrap();
    }
    builder.finish().unwrap()
}

/// Requires that parity fails, by a wide margin, for each of the cases that the fault touches.
fn assert_caught(at_least: usize, change_cache: fn(&mut Cache), change_op: fn(&mut Op)) {
    let mut touched = 0;
    for case in cases_with("tensors.jsonl") {
        let plan = Draft::published(&case).load().unwrap().plan;
        let broken = altered(&plan, change_cache, change_op);
        if format!("{broken:?}") != format!("{plan:?}") {
            touched += 1;
            let error = worst_error(
                &reference_logits(&broken, &tokens()),
                &expected(&case, "transformers"),
                tokens().len(),
            );
            assert!(error > 10.0 * EXACT, "{case} is only {error} off");
        }
    }
    assert!(touched >= at_least, "the fault touched {touched} cases");
}

#[test]
fn parity_fails_when_rope_is_one_percent_fast() {
    assert_caught(
        22,
        |_| {},
        |op| {
            if let Op::Rope { rope, .. } = op {
                let frequencies =
                    rope.frequencies.iter().map(|frequency| frequency * 1.01).collect();
                *rope = Arc::new(Rope { frequencies, ..**rope });
            }
        },
    );
}

#[test]
fn parity_fails_when_the_window_is_one_too_wide() {
    assert_caught(11, |cache| cache.window = cache.window.map(|window| window + 1), |_| {});
}

#[test]
fn parity_fails_when_norms_gain_an_offset() {
    assert_caught(
        24,
        |_| {},
        |op| {
            if let Op::Norm { weight: Some(weight), .. } = op {
                *weight = weight.iter().map(|weight| weight + 1.0).collect();
            }
        },
    );
}
