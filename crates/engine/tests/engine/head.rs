//! A model's own head drafts what its definition says, and only while that pays.

use std::sync::{Arc, Mutex};

use emelex_engine::{Drafts, Engine, Head, Options, Request};
use emelex_plan::format::random_matrix;
use emelex_plan::*;

use crate::agreement::{KINDS, cold};
use crate::rig::*;

const ROOMY: Limits = Limits { step_outputs: 12, ..LIMITS };
const WHOLE: Limits = Limits { step_tokens: 400, step_outputs: 400, ..LIMITS };

/// The dense model again, reading a little of the features too. It is a good head with the model's
/// own `logits`, which are seed 2, and a useless one with others.
fn draft_head(kind: Kind, logits: u64) -> DraftHead {
    let matrix =
        |seed| random_matrix(VOCABULARY, 16, Format::Dense(Float::F32), seed, 0.5).unwrap();
    let mut builder = PlanBuilder::default();
    let cache = builder.cache(Cache { heads: 1, head_dim: 16, window: None });
    let mut push = |op| builder.push(op).unwrap();
    let input = push(Op::Input { width: 32 });
    let [left, features] = [0, 16].map(|start| push(Op::Slice { input, start, width: 16 }));
    let right = push(Op::Scale { input: features, factor: 0.03 });
    let input = push(Op::Add { left, right });
    attend_and_predict(builder, input, cache, matrix(logits))
        .and_then(|head| DraftHead::new(&plan(kind), &head, matrix(1)))
        .unwrap()
}

fn rigs(head: &DraftHead) -> (Rig, Rig) {
    let rig = |plan, limits| Rig::new(Reference.compile(plan, &limits).unwrap(), plan, limits);
    (rig(&head.trunk, ROOMY), rig(&head.plan, Head::limits(&ROOMY)))
}

fn start(head: &DraftHead, (trunk, own): (Rig, Rig)) -> (Engine, Arc<Mutex<Seen>>) {
    let seen = own.seen.clone();
    let mut head = Head::new(Box::new(own), head, &Head::limits(&ROOMY)).unwrap();
    head.cost = 0.05;
    (trunk.start_with(Some(head)).0, seen)
}

/// At this temperature no text repeats, so all drafts are the head's.
fn hot(prompt: &[u32], seed: u64, length: usize) -> Request {
    let options = Options {
        temperature: Some(2.0),
        seed: Some(seed),
        ignore_stop_tokens: true,
        ..up_to(length)
    };
    tokens(prompt, options)
}

/// What the head guesses after `text`, worked out from nothing and without an engine.
fn defined_draft(head: &DraftHead, text: &[u32], length: usize, sampling: Sampling) -> Vec<u32> {
    let last_logits = |plan, feed: Feed<'_>| {
        let mut program = Reference.compile(plan, &WHOLE).unwrap();
        let (state, want) = (program.create().unwrap(), Want::Logits { rows: 1 });
        program.submit(&[Entry { state, feed, want, tentative: false }]).unwrap();
        let Output::Logits(logits) = program.collect().unwrap().remove(0) else {
            panic!("no logits")
        };
        (program, logits)
    };
    let row = |token: u32, features: &[f32]| {
        let mut embedding = [0.0; 16];
        head.embedding.open().unwrap().decode(token as usize, &mut embedding);
        [&embedding, features].concat()
    };
    let (trunk, _) = last_logits(&head.trunk, Feed::Tokens(text));
    let mut values: Vec<f32> =
        (1..text.len()).flat_map(|at| row(text[at], trunk.features(at - 1))).collect();
    let guess = |position| {
        let (program, logits) =
            last_logits(&head.plan, Feed::Rows { count: position - 1, values: &values });
        let token = sampling.sample(&logits, position);
        values.extend(row(token, program.features(0)));
        token
    };
    (text.len()..text.len() + length).map(guess).collect()
}

#[test]
fn drafts_are_what_the_head_defines() {
    for ahead in [false, true] {
        let (head, prompt) = (draft_head(Kind::Dense, 2), Vec::from_iter(0..40));
        let ((mut trunk, own), (sender, fed)) = (rigs(&head), flume::unbounded());
        trunk.hook = Box::new(move |step| {
            if let [
                Entry {
                    feed: Feed::Tokens(tokens),
                    want: Want::Tokens { rows: 2.., sampling },
                    ..
                },
            ] = step
            {
                sender.send((tokens.to_vec(), *sampling)).unwrap();
            }
            Ok(())
        });
        let (engine, _) = start(&head, (trunk.ahead(ahead), own));
        let completion = run(&engine, hot(&prompt, 1, 60)).completion;
        let Drafts { proposed, accepted } = completion.drafts;
        assert!((30..proposed).contains(&accepted), "{accepted} of {proposed}");

        let (text, mut known) = ([prompt, completion.tokens].concat(), 41);
        for (tokens, sampling) in fed.try_iter() {
            assert_eq!(
                tokens[1..],
                defined_draft(&head, &text[..known], tokens.len() - 1, sampling)
            );
            known += tokens.iter().zip(&text[known - 1..]).take_while(|(a, b)| a == b).count();
        }
        assert!(known + 1 >= text.len());
    }
}

#[test]
fn runs_with_a_head_agree_with_a_cold_one() {
    for (case, kind) in KINDS.into_iter().cycle().take(6).enumerate() {
        let (head, cold) = (draft_head(kind, 2), cold(kind));
        let (trunk, own) = rigs(&head);
        let (engine, seen) = start(&head, (trunk.ahead(case % 2 == 0), own));
        let mut drafted = 0;
        for streams in [1, 3, 2] {
            let requests = (0..streams).map(|stream| {
                hot(&Vec::from_iter(0..30 + stream), (streams * 3 + stream).into(), 30)
            });
            let running: Vec<_> = requests
                .map(|request| (engine.submit(request.clone()).unwrap(), request))
                .collect();
            for (generation, request) in running {
                let found = generation.blocking_reply().unwrap().completion;
                assert_eq!(found.tokens, run(&cold, request).completion.tokens, "{kind:?}");
                drafted += found.drafts.accepted;
            }
        }
        drop(engine);
        assert!(drafted > 10 && seen.lock().unwrap().live.is_empty(), "{kind:?}: {drafted}");
    }
}

#[test]
fn a_head_whose_drafts_keep_missing_is_switched_off() {
    let head = draft_head(Kind::Dense, 3);
    let (trunk, own) = rigs(&head);
    let trunk_seen = trunk.seen.clone();
    let (engine, seen) = start(&head, (trunk.ahead(true), own));
    let steps = [0, 1, 2, 3, 4, 5].map(|seed| {
        let mut request = hot(&[seed as u32], seed, 200);
        request.options.temperature = Some(0.8);
        run(&engine, request);
        std::mem::take(&mut seen.lock().unwrap().steps)
    });
    // It gets a second try after 256 tokens, and none for the next 1,024.
    assert!((1..60).contains(&steps[0]) && steps[1] < 60 && steps[3..] == [0; 3], "{steps:?}");
    assert!(trunk_seen.lock().unwrap().fed_unseen > 600);
}

#[test]
fn a_head_that_fails_costs_no_reply() {
    let head = draft_head(Kind::Dense, 2);
    let (trunk, mut own) = rigs(&head);
    own.hook = Box::new(|_| Err(Error::OutOfMemory { bytes: 1 }));
    let [found, expected] = [start(&head, (trunk, own)).0, cold(Kind::Dense)]
        .map(|engine| run(&engine, hot(&[1, 2], 1, 20)));
    assert_eq!(found.completion.tokens, expected.completion.tokens);
}
