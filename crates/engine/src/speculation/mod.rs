//! Guesses that a reply goes on as text that it repeats did, and sizes the guess by what it pays.
//!
//! Every token tests a guess, drafted or not, so the odds are learnt for free. No clock is read: the
//! same requests give the same steps.

mod head;
mod index;

pub use self::head::Head;
pub(crate) use self::head::{Client, Trail};
use self::index::{Index, LONGEST, Match, SHORTEST};

/// The odds that a match goes on, before a reply shows its own, by [`bucket`].
const PRIOR_ODDS: [f32; 7] = [0.3, 0.4, 0.55, 0.7, 0.85, 0.93, 0.96];
/// How many observations the prior is worth, and how many are remembered.
const PRIOR_WEIGHT: f32 = 3.0;
const MEMORY: f32 = 32.0;
const EARLIER_TOKENS: usize = 1 << 17;

/// The replies of earlier requests.
pub(crate) struct Earlier {
    tokens: Vec<u32>,
    index: Index,
}

/// Follows one sequence.
pub(crate) struct Drafter {
    index: Index,
    guess: Option<Guess>,
    odds: [Odds; PRIOR_ODDS.len()],
}

#[derive(Clone, Copy)]
struct Guess {
    found: Match,
    is_own: bool,
    token: u32,
}

#[derive(Clone, Copy)]
struct Odds {
    chance: f32,
    weight: f32,
}

/// What a draft costs in the next step.
#[derive(Clone, Copy)]
pub(crate) struct Prices {
    /// One more token, where a step of one token costs 1.
    pub token: f32,
    /// The replies that share the step.
    pub streams: usize,
    pub runs_ahead: bool,
}

impl Earlier {
    pub fn new() -> Self {
        Self { tokens: Vec::new(), index: Index::new() }
    }

    pub fn add(&mut self, reply: &[u32]) {
        self.tokens.extend(reply);
        if self.tokens.len() > EARLIER_TOKENS {
            self.tokens.drain(..self.tokens.len() - EARLIER_TOKENS / 2);
            self.index = Index::new();
        }
        self.index.extend(&self.tokens);
    }
}

impl Drafter {
    pub fn new() -> Self {
        let odds = PRIOR_ODDS.map(Odds::new);
        Self { index: Index::new(), guess: None, odds }
    }

    /// Judges the last guess by the token that has just joined `tokens`, and makes the next.
    pub fn follow(&mut self, tokens: &[u32], earlier: &Earlier) {
        if let Some(guess) = self.guess {
            self.odds[bucket(guess.found.length)].observe(tokens.last() == Some(&guess.token));
        }
        self.index.extend(tokens);
        let sources = [(&earlier.index, &earlier.tokens[..], false), (&self.index, tokens, true)];
        let guesses = sources.into_iter().filter_map(|(index, text, is_own)| {
            let hint =
                self.guess.filter(|last| last.is_own == is_own).map(|last| last.found.place + 1);
            index.find(text, tokens, hint).map(|found| Guess {
                found,
                is_own,
                token: text[found.place],
            })
        });
        self.guess = guesses.max_by_key(|guess| guess.found.length);
    }

    /// The draft of at most `limit` tokens that gives most tokens for the time, which may be none.
    pub fn draft(
        &self,
        tokens: &[u32],
        earlier: &Earlier,
        prices: Prices,
        limit: usize,
    ) -> Vec<u32> {
        let Some(Guess { found, is_own, .. }) = self.guess else { return Vec::new() };
        let text = if is_own { tokens } else { &earlier.tokens };
        let rest = text.get(found.place..).unwrap_or_default();
        // A text that runs into its own copy repeats.
        let limit = if is_own { limit } else { limit.min(rest.len()) };
        let streams = prices.streams.max(1) as f32;
        let (mut gained, mut cost) = (streams, 1.0 + prices.token * (streams - 1.0));
        let plain_rate = gained / cost;
        let mut chance = 1.0;
        let draft =
            rest.iter().cycle().zip(found.length..).take(limit).map_while(|(&token, length)| {
                chance *= self.odds[bucket(length)].chance;
                (chance > prices.token * gained / cost).then(|| {
                    (gained, cost) = (gained + chance, cost + prices.token);
                    token
                })
            });
        let draft = draft.collect();
        if gained - plain_rate * cost >= prices.least_surplus() { draft } else { Vec::new() }
    }
}

impl Odds {
    fn new(chance: f32) -> Self {
        Self { chance, weight: PRIOR_WEIGHT }
    }

    fn observe(&mut self, is_hit: bool) {
        self.weight = MEMORY.min(self.weight + 1.0);
        self.chance += (f32::from(is_hit) - self.chance) / self.weight;
    }
}

impl Prices {
    /// The tokens that a draft must be expected to win. A reply that checks a draft cannot queue its
    /// next step: alone it idles the device, and among others it misses a turn.
    fn least_surplus(self) -> f32 {
        match (self.runs_ahead, self.streams) {
            (false, _) => 0.3,
            (true, ..=1) => 0.8,
            (true, _) => 1.8,
        }
    }
}

fn bucket(length: usize) -> usize {
    [SHORTEST + 1, 6, 9, 16, 32, LONGEST].partition_point(|&start| start <= length)
}
