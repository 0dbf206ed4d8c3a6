//! Finds where the end of a text has occurred before.

/// The shortest match.
pub(super) const SHORTEST: usize = 3;
/// A longer match is no surer.
pub(super) const LONGEST: usize = 64;
const CANDIDATES: usize = 48;
const HASH_BITS: u32 = 14;

/// Chains the places of a text that follow equal runs of [`SHORTEST`] tokens, newest first.
pub(super) struct Index {
    /// Place zero follows nothing, so it ends a chain. A request that waits has none yet.
    heads: Vec<u32>,
    links: Vec<u32>,
}

/// `length` tokens before `place` are the end of the pattern, and the text goes on at `place`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Match {
    pub place: usize,
    pub length: usize,
}

impl Index {
    pub fn new() -> Self {
        Self { heads: Vec::new(), links: vec![0; SHORTEST] }
    }

    /// Catches up with a text that only grows.
    pub fn extend(&mut self, text: &[u32]) {
        self.heads.resize(1 << HASH_BITS, 0);
        for place in self.links.len()..text.len() {
            let head = &mut self.heads[hash(&text[place - SHORTEST..place])];
            self.links.push(std::mem::replace(head, place as u32));
        }
    }

    /// The longest match of `pattern`'s end among the newest candidates. `hint` wins a tie.
    pub fn find(&self, text: &[u32], pattern: &[u32], hint: Option<usize>) -> Option<Match> {
        let newest = *self.heads.get(hash(pattern.last_chunk::<SHORTEST>()?))? as usize;
        let chain = std::iter::successors(Some(newest), |&place| Some(self.links[place] as usize));
        let places = chain.take_while(|&place| place > 0).take(CANDIDATES);
        let matches =
            hint.filter(|&place| place < text.len()).into_iter().chain(places).map(|place| {
                let pairs = text[..place].iter().rev().zip(pattern.iter().rev()).take(LONGEST);
                Match { place, length: pairs.take_while(|(a, b)| a == b).count() }
            });
        matches.min_by_key(|found| LONGEST - found.length).filter(|found| found.length >= SHORTEST)
    }
}

fn hash(run: &[u32]) -> usize {
    let mixed = run
        .iter()
        .fold(0u32, |hash, &token| (hash.rotate_left(11) ^ token).wrapping_mul(0x9e37_79b9));
    (mixed >> (32 - HASH_BITS)) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_what_a_full_search_finds() {
        let mut rng = fastrand::Rng::with_seed(3);
        let (mut index, mut text) = (Index::new(), Vec::new());
        for _ in 0..600 {
            text.push(rng.u32(..4));
            index.extend(&text);
            let matches = (0..text.len()).map(|place| {
                let length =
                    (0..=place).rfind(|&length| text.ends_with(&text[place - length..place]));
                Match { place, length: length.unwrap() }
            });
            let longest = matches.max_by_key(|found| found.length);
            assert_eq!(
                index.find(&text, &text, None),
                longest.filter(|found| found.length >= SHORTEST)
            );
        }
    }
}
