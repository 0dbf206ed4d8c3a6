//! Drafts change how many steps a reply takes, and nothing else.

use emelex_engine::{Drafts, Options};
use emelex_plan::Limits;

use crate::agreement::{KINDS, cold};
use crate::rig::*;

#[test]
fn speculative_runs_agree_with_a_cold_one() {
    for (case, kind) in KINDS.into_iter().cycle().take(6).enumerate() {
        let limits = Limits { step_outputs: 12, ..LIMITS };
        let (engine, _) = Rig::reference(kind, limits).ahead(case % 2 == 0).start();
        let (cold, mut drafts) = (cold(kind), Drafts::default());
        // Each repeats an earlier reply until its temperature or its penalty leads it elsewhere.
        for turn in 0..8 {
            let options = Options {
                temperature: Some(1.0 + 0.08 * turn as f32),
                seed: Some(1),
                presence_penalty: [0.0, 0.01][turn % 2],
                ignore_stop_tokens: true,
                ..up_to(60)
            };
            let request = tokens(&[5, 6, 7, 8], options);
            let together = (0..=turn % 3).map(|_| engine.submit(request.clone()).unwrap());
            let expected = run(&cold, request.clone()).completion.tokens;
            for generation in together.collect::<Vec<_>>() {
                let found = generation.blocking_reply().unwrap().completion;
                assert_eq!(found.tokens, expected, "{kind:?}");
                drafts.proposed += found.drafts.proposed;
                drafts.accepted += found.drafts.accepted;
            }
        }
        assert!((50..drafts.proposed).contains(&drafts.accepted), "{kind:?}: {drafts:?}");
    }
}

/// Runs a model that recites `reply` after `prompt`.
fn recite(prompt: &[u32], reply: &[u32], ahead: bool) -> (Drafts, usize, usize) {
    let text = [prompt, reply, &[0; 20]].concat();
    let (engine, seen) =
        Rig::scripted(Kind::Hybrid, move |history| only(text[history.len()])).ahead(ahead).start();
    let completion = run(&engine, tokens(prompt, up_to(reply.len()))).completion;
    assert_eq!(completion.tokens, reply);
    let seen = seen.lock().unwrap();
    (completion.drafts, seen.steps - prompt.len().div_ceil(LIMITS.step_tokens), seen.fed_unseen)
}

#[test]
fn an_edited_copy_takes_few_steps() {
    let file: Vec<u32> = (0..180).collect();
    let edited = [&file[..90], &[200, 201], &file[95..]].concat();
    for ahead in [false, true] {
        let (_, steps, _) = recite(&file, &edited, ahead);
        assert!(steps < 65, "{steps} steps of at most four tokens");
    }
}

#[test]
fn guesses_that_keep_missing_are_given_up_and_steps_stay_queued() {
    // Every phrase recurs, and never goes on in the same way.
    let phrases = (20..80).flat_map(|end| [1, 2, 3, end]).collect();
    let mut rng = fastrand::Rng::with_seed(1);
    let noise: Vec<u32> = (0..300).map(|_| rng.u32(..6)).collect();
    for reply in [noise, phrases] {
        let drafts = recite(&[9], &reply, false).0;
        assert!(drafts.proposed < reply.len() / 10, "{drafts:?}");
        let (drafts, _, fed_unseen) = recite(&[9], &reply, true);
        assert!(drafts.proposed == 0 && fed_unseen > reply.len() - 4, "{drafts:?} {fed_unseen}");
    }
}

#[test]
fn sampled_speculation_is_unbiased() {
    // A cycle of four that is left one time in ten: drafts are frequent, and often wrong.
    const SHARES: [f64; 4] = [0.02, 0.9, 0.05, 0.03];
    let logits = |history: &[u32]| {
        let last = history[history.len() - 1] as usize;
        let share = |token: usize| if token < 4 { SHARES[(token + 4 - last) % 4] } else { 0.0 };
        (0..VOCABULARY).map(|token| share(token).ln() as f32).collect()
    };
    let (engine, _) = Rig::scripted(Kind::Hybrid, logits).start();
    let (mut counts, mut proposed, mut accepted) = ([0.0; 4], 0, 0);
    for seed in 0..40 {
        let options = Options { temperature: Some(1.0), seed: Some(seed), ..up_to(301) };
        let completion = run(&engine, tokens(&[0], options)).completion;
        completion
            .tokens
            .windows(2)
            .for_each(|pair| counts[(pair[1] + 4 - pair[0]) as usize % 4] += 1.0);
        proposed += completion.drafts.proposed;
        accepted += completion.drafts.accepted;
    }
    assert!(accepted > 4000 && proposed > accepted + 1000, "{accepted} of {proposed}");
    let cells = counts.iter().zip(SHARES.map(|share| share * 12_000.0));
    let chi_square: f64 = cells.map(|(seen, expected)| (seen - expected).powi(2) / expected).sum();
    assert!(chi_square < 16.3, "{counts:?} is outside the 99.9% bound");
}
