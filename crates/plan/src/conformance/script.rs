//! The life that every case's sequences go through.

use super::fixture::VOCABULARY;
use crate::{Entry, Error, Feed, Output, Program, Result, Sampling, StateId, Want};

struct Player<'a> {
    program: &'a mut dyn Program,
    random: fastrand::Rng,
    logits: Vec<f32>,
}

pub(super) fn violation(what: String) -> Error {
    Error::Device(format!("the backend broke its contract: {what}"))
}

/// Plays the script and returns all the logits that it saw.
pub(super) fn play(program: &mut dyn Program) -> Result<Vec<f32>> {
    let (long, short) = (program.create()?, program.create()?);
    let mut player = Player { program, random: fastrand::Rng::with_seed(7), logits: Vec::new() };
    // Each part is a sequence, its new tokens, and the rows wanted.
    player.step(&[(long, 1, 1)], false)?;
    player.step(&[(long, 150, 150), (short, 13, 2)], false)?;
    player.step(&[(long, 37, 0)], false)?;
    player.step(&[(short, 1, 1), (long, 1, 1)], false)?;
    player.step(&[(long, 3, 3)], false)?;
    player.step(&[(long, 24, 24)], false)?;
    player.step(&[(long, 50, 50)], false)?;

    for accepted in [2, 0] {
        let before = player.program.length(long)?;
        player.step(&[(short, 2, 0), (long, 5, 5)], true)?;
        player.program.truncate(long, before + accepted)?;
        player.step(&[(long, 1, 1)], false)?;
    }

    let fork = player.program.fork(long)?;
    player.step(&[(long, 7, 1)], false)?;
    player.step(&[(fork, 2, 2), (long, 1, 1), (short, 60, 1)], false)?;

    let mut saved = Vec::new();
    player.program.export(fork, &mut saved)?;
    player.program.release(fork);
    let restored = player.program.import(&mut saved.as_slice())?;
    player.step(&[(restored, 9, 9)], false)?;
    if player.program.import(&mut &saved[..saved.len() - 1]).is_ok() {
        return Err(violation("it imported a state that was cut short".into()));
    }

    for length in [70, 0] {
        match player.program.truncate(restored, length) {
            Ok(()) | Err(Error::CannotRewind { .. }) => player.step(&[(restored, 2, 2)], false)?,
            Err(error) => return Err(error),
        }
    }
    player.sample(short)?;
    Ok(player.logits)
}

fn entry(state: StateId, feed: Feed<'_>, want: Want) -> [Entry<'_>; 1] {
    [Entry { state, feed, want, tentative: false }]
}

impl Player<'_> {
    fn step(&mut self, parts: &[(StateId, usize, usize)], tentative: bool) -> Result<()> {
        let mut draw =
            |count: usize| (0..count).map(|_| self.random.u32(..VOCABULARY as u32)).collect();
        let tokens: Vec<Vec<u32>> = parts.iter().map(|part| draw(part.1)).collect();
        let entries = parts.iter().zip(&tokens).map(|(&(state, _, rows), tokens)| {
            let want = if rows == 0 { Want::Nothing } else { Want::Logits { rows } };
            Entry { state, feed: Feed::Tokens(tokens), want, tentative }
        });
        self.program.submit(&entries.collect::<Vec<_>>())?;
        for output in self.program.collect()? {
            if let Output::Logits(rows) = output {
                self.logits.extend(rows);
            }
        }
        Ok(())
    }

    /// Checks that the backend draws what the host would from the backend's own logits, and that a
    /// token fed from an uncollected step is the one that was drawn.
    fn sample(&mut self, state: StateId) -> Result<()> {
        let warm = Sampling { temperature: 0.9, seed: 3, ..Sampling::GREEDY };
        let filtered = [
            Sampling { top_k: 5, ..warm },
            Sampling { top_p: 0.6, ..warm },
            Sampling { min_p: 0.3, ..warm },
        ];
        let twin = self.program.fork(state)?;
        for sampling in [Sampling::GREEDY, warm].into_iter().chain(filtered) {
            self.program.submit(&entry(
                state,
                Feed::Tokens(&[1]),
                Want::Tokens { rows: 1, sampling },
            ))?;
            self.program.submit(&entry(
                state,
                Feed::Sampled,
                Want::Tokens { rows: 1, sampling },
            ))?;
            let mut fed = 1;
            for drawn in [self.program.collect()?, self.program.collect()?] {
                self.program.submit(&entry(
                    twin,
                    Feed::Tokens(&[fed]),
                    Want::Logits { rows: 1 },
                ))?;
                let Some(Output::Logits(logits)) = self.program.collect()?.pop() else {
                    return Err(violation("it gave no logits".into()));
                };
                fed = sampling.sample(&logits, self.program.length(twin)?);
                if drawn != [Output::Tokens(vec![fed])] {
                    return Err(violation(format!(
                        "it drew {drawn:?} instead of {fed} with {sampling:?}"
                    )));
                }
            }
        }
        Ok(())
    }
}
