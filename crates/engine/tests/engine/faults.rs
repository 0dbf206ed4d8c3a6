//! Bad requests, failing programs and callers that go away.

use emelex_engine::{Engine, Error, Event, FinishReason, Options};
use emelex_plan::Feed;

use crate::rig::*;

/// Counts upwards, except that token 13 leads to NaN.
fn counter() -> Rig {
    Rig::scripted(Kind::Dense, |history| match history[history.len() - 1] {
        13 => vec![f32::NAN; VOCABULARY],
        last => only((last + 1) % 256),
    })
}

fn assert_counts(engine: &Engine) {
    assert_eq!(run(engine, tokens(&[20], up_to(3))).completion.tokens, [21, 22, 23]);
}

/// An engine whose program does `fault` for each step that feeds token 99.
fn faulty(ahead: bool, fault: fn() -> emelex_plan::Error) -> Rig {
    let mut rig = counter().ahead(ahead);
    rig.hook = Box::new(move |step| {
        let is_hit = step
            .iter()
            .any(|entry| matches!(entry.feed, Feed::Tokens(tokens) if tokens.contains(&99)));
        if is_hit { Err(fault()) } else { Ok(()) }
    });
    rig
}

#[test]
fn bad_requests_are_refused_at_once_by_name() {
    let (engine, _) = counter().start();
    let refusal =
        |prompt: &[u32], options| engine.submit(tokens(prompt, options)).unwrap_err().to_string();
    assert!(refusal(&[1; 450], up_to(1)).contains("450 tokens, and the context holds 400"));
    assert!(refusal(&[1; 400], up_to(1)).contains("400 tokens"));
    assert!(refusal(&[], up_to(1)).contains("empty"));
    assert!(refusal(&[262], up_to(1)).contains("token 262"));
    assert!(
        refusal(&[1], Options { temperature: Some(f32::NAN), ..up_to(1) }).contains("temperature")
    );
    assert!(refusal(&[1], Options { top_p: Some(1.5), ..up_to(1) }).contains("top_p"));
    assert!(refusal(&[1], Options { stop: vec![String::new()], ..up_to(1) }).contains("stop"));
    assert!(refusal(&[1], Options { logprobs: Some(usize::MAX), ..up_to(1) }).contains("limit"));
}

#[test]
fn the_budget_bounds_the_context_and_the_context_bounds_the_reply() {
    let mut rig = counter().ahead(true);
    rig.settings.state_budget = plan(Kind::Dense).footprint().state(30);
    let (engine, _) = rig.start();
    assert_eq!(engine.context(), 30);
    let completion = run(&engine, tokens(&[20; 25], up_to(usize::MAX))).completion;
    assert_eq!((completion.tokens.len(), completion.finish_reason), (5, FinishReason::Length));
}

#[test]
fn invalid_logits_fail_only_their_request() {
    for (ahead, logprobs) in [(false, None), (true, None), (true, Some(1))] {
        let mut rig = counter().ahead(ahead);
        let gate = rig.gate();
        let (engine, _) = rig.start();
        let [bad, good] = [10, 20].map(|first| {
            engine.submit(tokens(&[first], Options { logprobs, ..up_to(9) })).unwrap()
        });
        drop(gate);
        assert!(matches!(bad.blocking_reply(), Err(Error::InvalidLogits { position: 4 })));
        assert_eq!(good.blocking_reply().unwrap().completion.tokens, Vec::from_iter(21..30));
    }
}

#[test]
fn the_engine_outlives_a_panic_and_leaks_no_state() {
    for ahead in [false, true] {
        let (engine, seen) = faulty(ahead, || panic!("a scripted panic")).start();
        assert_counts(&engine);
        let prompt: Vec<u32> = (60..100).collect();
        let error = engine.submit(tokens(&prompt, up_to(3))).unwrap().blocking_reply().unwrap_err();
        assert!(error.to_string().contains("a scripted panic"));
        assert_counts(&engine);
        drop(engine);
        assert_eq!(seen.lock().unwrap().live.len(), 1);
    }
}

#[test]
fn lack_of_memory_fails_only_the_newest_request() {
    let mut rig = faulty(true, || emelex_plan::Error::OutOfMemory { bytes: 1 });
    let gate = rig.gate();
    let (engine, _) = rig.start();
    let [old, new] = [20, 99].map(|first| engine.submit(tokens(&[first], up_to(9))).unwrap());
    drop(gate);
    assert!(new.blocking_reply().unwrap_err().to_string().contains("out of memory"));
    assert_eq!(old.blocking_reply().unwrap().completion.tokens, Vec::from_iter(21..30));
}

#[test]
fn a_failed_device_fails_every_later_request_with_its_cause() {
    let (engine, _) =
        faulty(false, || emelex_plan::Error::Device("the card is gone".into())).start();
    for first in [99, 20] {
        let error =
            engine.submit(tokens(&[first], up_to(3))).unwrap().blocking_reply().unwrap_err();
        assert_eq!(error.to_string(), "the card is gone");
    }
}

#[test]
fn cancelling_or_dropping_a_request_stops_its_work() {
    let mut rig = counter();
    let gate = rig.gate();
    let (engine, seen) = rig.start();
    let [mut cancelled, dropped] =
        [20, 30].map(|first| engine.submit(tokens(&[first], up_to(200))).unwrap());
    (0..3).for_each(|_| gate.send(()).unwrap());
    assert!(matches!(cancelled.blocking_next(), Some(Ok(Event::Progress { .. }))));
    cancelled.canceller().cancel();
    drop((dropped, gate));
    let completion = cancelled.blocking_reply().unwrap().completion;
    assert_eq!(
        (completion.finish_reason, &completion.tokens[..3]),
        (FinishReason::Cancelled, &[21, 22, 23][..])
    );
    assert_counts(&engine);
    assert!(seen.lock().unwrap().tokens_fed <= 2 * 4 + 3);
}

#[test]
fn a_reader_that_does_not_read_holds_up_nobody() {
    let mut rig = counter();
    rig.settings.limits.step_outputs = 1;
    let (engine, _) = rig.start();
    let unread = engine.submit(tokens(&[20], up_to(200))).unwrap();
    assert_counts(&engine);
    drop(engine);
    assert_eq!(unread.blocking_reply().unwrap().completion.tokens.len(), 200);
}

#[test]
fn a_full_queue_refuses_a_request_until_there_is_room() {
    let mut rig = counter();
    (rig.settings.queue, rig.settings.limits.step_outputs) = (2, 1);
    let gate = rig.gate();
    let (engine, _) = rig.start();
    let submit = || engine.submit(tokens(&[20], up_to(3)));
    let mut running = submit().unwrap();
    running.blocking_next();
    assert!(engine.submit(tokens(&[], up_to(3))).is_err());
    let waiting = [submit().unwrap(), submit().unwrap()];
    assert!(matches!(submit(), Err(Error::QueueFull { limit: 2 })));
    drop(gate);
    assert!(waiting.map(|generation| generation.blocking_reply()).iter().all(Result::is_ok));
    assert_counts(&engine);
}
