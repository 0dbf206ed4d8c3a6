//! Batched, chunked, cached and run-ahead requests give what a cold single run gives.

use emelex_engine::{Engine, Options, Prompt, Request};
use emelex_plan::{Backend, Entry, Feed, Limits, Output, Reference, Sampling, Want};
use emelex_prompt::{Chat, Message, Thinking};

use crate::rig::*;

pub const KINDS: [Kind; 3] = [Kind::Dense, Kind::Windowed, Kind::Hybrid];
const WHOLE: Limits = Limits { step_tokens: 400, step_outputs: 400, ..LIMITS };

pub fn cold(kind: Kind) -> Engine {
    let mut rig = Rig::reference(kind, WHOLE);
    (rig.settings.prompt_cache, rig.settings.speculation) = (false, false);
    rig.start().0
}

/// The logits after each token, without an engine.
fn logits(kind: Kind, tokens: &[u32]) -> Vec<Vec<f32>> {
    let mut program = Reference.compile(&plan(kind), &WHOLE).unwrap();
    let (state, want) = (program.create().unwrap(), Want::Logits { rows: tokens.len() });
    program.submit(&[Entry { state, feed: Feed::Tokens(tokens), want, tentative: false }]).unwrap();
    let [Output::Logits(rows)] = &program.collect().unwrap()[..] else { panic!("no logits") };
    rows.chunks(VOCABULARY).map(Vec::from).collect()
}

fn log_softmax(row: &[f32], token: u32) -> f32 {
    row[token as usize] - row.iter().map(|logit| logit.exp()).sum::<f32>().ln()
}

#[test]
fn a_cold_run_draws_from_the_logits_at_each_position() {
    let options = Options {
        temperature: Some(1.5),
        top_k: Some(30),
        top_p: Some(0.9),
        min_p: Some(0.02),
        seed: Some(9),
        ..up_to(12)
    };
    let sampling = Sampling { temperature: 1.5, top_k: 30, top_p: 0.9, min_p: 0.02, seed: 9 };
    let reply =
        run(&cold(Kind::Dense), tokens(&[1, 2, 3], Options { logprobs: Some(2), ..options }));
    let rows = logits(Kind::Dense, &[&[1, 2, 3], &reply.completion.tokens[..]].concat());
    assert_eq!(reply.logprobs.len(), 12);
    for ((position, entry), &token) in (3..).zip(&reply.logprobs).zip(&reply.completion.tokens) {
        let row = &rows[position - 1];
        assert_eq!([token, entry.chosen.token], [sampling.sample(row, position); 2]);
        assert!((entry.chosen.logprob - log_softmax(row, token)).abs() < 1e-4);
        let mut ranked: Vec<u32> = (0..VOCABULARY as u32).collect();
        ranked.sort_by(|&a, &b| row[b as usize].total_cmp(&row[a as usize]));
        assert_eq!(
            entry.top.iter().map(|candidate| candidate.token).collect::<Vec<_>>(),
            ranked[..2]
        );
    }
}

#[test]
fn busy_engines_agree_with_a_cold_one_within_their_budget() {
    let mut rng = fastrand::Rng::with_seed(2);
    let (mut cached, mut widest) = (0, 0);
    for case in 0..24 {
        let kind = KINDS[case % 3];
        let limits =
            Limits { step_tokens: rng.usize(1..20), step_outputs: rng.usize(1..5), ..LIMITS };
        let mut rig = Rig::reference(kind, limits).ahead(case % 2 == 0);
        let budget = plan(kind).footprint().state(90) * rng.choice([1, 3, 50]).unwrap();
        rig.settings.state_budget = budget;
        let gate = rig.gate();
        let ((engine, seen), cold) = (rig.start(), cold(kind));
        let mut gate = Some(gate);
        let mut histories = vec![vec![7]];
        for _ in 0..3 {
            let request = |_| {
                let mut prompt = rng.choice(&histories).unwrap().clone();
                if rng.bool() {
                    prompt.truncate(rng.usize(1..=prompt.len()));
                }
                prompt.extend((0..rng.usize(..20)).map(|_| rng.u32(..256)));
                let options = Options {
                    temperature: Some(rng.choice([0.0, 1.0]).unwrap()),
                    seed: Some(rng.u64(..)),
                    presence_penalty: rng.choice([0.0, 0.0, 1.0]).unwrap(),
                    stop_tokens: (0..20).collect(),
                    ..up_to(rng.usize(..10))
                };
                let request = tokens(&prompt, options);
                (prompt, engine.submit(request.clone()).unwrap(), request, rng.u8(..6) == 0)
            };
            let requests: Vec<_> = (0..6).map(request).collect();
            gate.take();
            for (prompt, generation, request, _) in
                requests.into_iter().filter(|(.., is_dropped)| !is_dropped)
            {
                let (found, expected) = (generation.blocking_reply().unwrap(), run(&cold, request));
                assert_eq!(found.completion.tokens, expected.completion.tokens, "case {case}");
                assert_eq!(
                    (found.text, found.completion.finish_reason),
                    (expected.text, expected.completion.finish_reason)
                );
                cached += found.completion.usage.cached_tokens;
                histories.push([prompt, found.completion.tokens].concat());
            }
        }
        let seen = seen.lock().unwrap();
        assert!(seen.peak_bytes <= budget, "case {case}: {} of {budget}", seen.peak_bytes);
        assert_eq!(seen.fed_unseen > 0, case % 2 == 0);
        widest = widest.max(seen.widest_step);
    }
    assert!(cached > 500 && widest == 4, "{cached} {widest}");
}

#[test]
fn a_chat_does_not_read_its_history_again_though_the_template_rewrites_the_last_turn() {
    for kind in KINDS {
        let ((engine, seen), cold) = (Rig::reference(kind, LIMITS).start(), cold(kind));
        let mut chat = Chat { thinking: Thinking::On, ..Chat::default() };
        let mut history = 0;
        for turn in 0..3 {
            chat.messages.push(Message::user(format!("question {turn}")));
            let request = Request { prompt: Prompt::Chat(chat.clone()), options: up_to(6) };
            let fed_before = seen.lock().unwrap().tokens_fed;
            let found = run(&engine, request.clone()).completion;
            let expected = run(&cold, request).completion;
            assert_eq!((found.tokens, expected.usage.cached_tokens), (expected.tokens, 0));
            assert!(found.usage.cached_tokens >= history, "{kind:?}: {:?}", found.usage);
            let fed = seen.lock().unwrap().tokens_fed - fed_before;
            let missed = found.drafts.proposed - found.drafts.accepted;
            assert_eq!(fed, found.usage.prompt_tokens - found.usage.cached_tokens + 5 + missed);
            history = CODEC.encode_chat(&chat, &[]).unwrap().history;
            chat.messages.push(Message::assistant("an answer"));
        }
    }
}

#[test]
fn a_request_for_no_tokens_fills_the_cache() {
    let prompt: Vec<u32> = (0..50).collect();
    for kind in KINDS {
        let (engine, _) = Rig::reference(kind, LIMITS).start();
        assert_eq!(
            run(&engine, tokens(&prompt[..40], up_to(0))).completion.usage.completion_tokens,
            0
        );
        assert_eq!(run(&engine, tokens(&prompt, up_to(1))).completion.usage.cached_tokens, 40);
    }
}

#[test]
fn scores_are_the_log_probabilities_of_the_prompt() {
    let prompt: Vec<u32> = (0..45).map(|index| index * 37 % 256).collect();
    for kind in KINDS {
        let (engine, _) = Rig::reference(kind, LIMITS).ahead(true).start();
        let rows = logits(kind, &prompt);
        for from in [1, 20, 44] {
            let found = engine
                .score(prompt.clone(), from)
                .unwrap()
                .blocking_reply()
                .unwrap()
                .completion
                .prompt_logprobs;
            assert_eq!(found.len(), 45 - from);
            for (position, found) in (from..).zip(found) {
                assert!((found - log_softmax(&rows[position - 1], prompt[position])).abs() < 1e-4);
            }
        }
        assert!(
            engine.score(prompt.clone(), 0).is_err() && engine.score(prompt.clone(), 45).is_err()
        );
    }
}

#[test]
fn a_side_request_leaves_a_long_conversation_in_a_tight_cache() {
    let mut rig = Rig::reference(Kind::Dense, LIMITS);
    rig.settings.state_budget = plan(Kind::Dense).footprint().state(60);
    let (engine, _) = rig.start();
    let prompt: Vec<u32> = (0..50).collect();
    run(&engine, tokens(&prompt[..45], up_to(0)));
    run(&engine, tokens(&[0, 1, 99], up_to(3)));
    assert_eq!(run(&engine, tokens(&prompt, up_to(1))).completion.usage.cached_tokens, 45);
}

#[test]
fn replies_without_a_limit_share_steps_and_take_turns_when_memory_runs_out() {
    for (kind, ahead) in [(Kind::Dense, false), (Kind::Dense, true), (Kind::Hybrid, true)] {
        let mut rig = Rig::reference(kind, LIMITS).ahead(ahead);
        let budget = plan(kind).footprint().state(100);
        rig.settings.state_budget = budget;
        let gate = rig.gate();
        let (engine, seen) = rig.start();
        let options = Options {
            temperature: Some(1.0),
            seed: Some(3),
            ignore_stop_tokens: true,
            ..Options::default()
        };
        let generations =
            [1, 2, 3].map(|first| engine.submit(tokens(&[first], options.clone())).unwrap());
        drop(gate);
        for (first, generation) in (1..).zip(generations) {
            let expected = run(
                &cold(kind),
                tokens(&[first], Options { max_tokens: Some(99), ..options.clone() }),
            );
            let found = generation.blocking_reply().unwrap();
            assert_eq!(
                (found.completion.tokens, found.text),
                (expected.completion.tokens, expected.text)
            );
        }
        let seen = seen.lock().unwrap();
        assert!(seen.widest_step == 3 && seen.peak_bytes <= budget, "{seen:?}");
    }
}

#[test]
fn many_side_requests_leave_a_long_conversation_in_the_cache() {
    let prompt: Vec<u32> = (0..250).collect();
    for kind in KINDS {
        let (engine, _) = Rig::reference(kind, LIMITS).start();
        run(&engine, tokens(&prompt[..240], up_to(0)));
        (1..60).for_each(|first| drop(run(&engine, tokens(&[first; 8], up_to(1)))));
        assert_eq!(run(&engine, tokens(&prompt, up_to(1))).completion.usage.cached_tokens, 240);
    }
}

#[test]
fn a_state_that_cannot_rewind_is_kept_where_prompts_branch() {
    for kind in [Kind::Windowed, Kind::Hybrid] {
        let (engine, _) = Rig::reference(kind, LIMITS).start();
        let ask = |prompt| {
            let request = Request { prompt, options: up_to(3) };
            let found = run(&engine, request.clone()).completion;
            assert_eq!(found.tokens, run(&cold(kind), request).completion.tokens);
            (found.usage.cached_tokens, found.diverged_at)
        };
        let [a, b, c] = ["a", "b", "c"].map(|letter| letter.repeat(40));
        let chat = |texts: &[&String]| {
            Prompt::Chat(Chat::new(texts.iter().copied().map(Message::user).collect()))
        };
        assert_eq!(ask(chat(&[&a, &b, &b, &b, &b])), (0, None));
        // A message has 48 tokens, of which 6 come before its text.
        assert_eq!(ask(chat(&[&a, &b, &b, &b, &c])), (192, Some(198)));
        assert_eq!(ask(chat(&[&a, &c])), (48, Some(54)));
        let text = |end: &str| Prompt::Text(format!("{a}{end}"));
        assert_eq!([&b, &c, &a].map(|end| ask(text(end)).0), [0, 0, 40]);
    }
}
