//! Drawing a token from logits.

/// Logits are visited in blocks, so that a block's maximum can rule all of it out.
const BLOCK: usize = 128;
/// Independent accumulators, which let the compiler use vector instructions.
const LANES: usize = 16;
/// No noise is greater than this.
const MAX_NOISE: f32 = 23.0;

/// How to draw a token. The filters apply in the order of the fields, and each keeps or drops equal
/// logits together.
///
/// The draw is the token with the highest `logit / temperature` plus Gumbel noise that depends only
/// on the seed, the position and the token. So it does not depend on batching, on drafts or on the
/// backend, up to rounding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the logits. Zero takes the highest logit.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. Zero keeps all.
    pub top_k: usize,
    /// Keeps the fewest likeliest tokens that hold this share of the probability.
    pub top_p: f32,
    /// Keeps tokens at least this likely, relative to the likeliest.
    pub min_p: f32,
    /// Fixes the noise.
    pub seed: u64,
}

impl Sampling {
    /// Always takes the likeliest token.
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 };

    /// What [`Sampling::sample`] gives for logits that are no distribution: one is NaN or `+∞`, or
    /// all are `-∞`. A program that is fed this through [`Feed::Sampled`](crate::Feed::Sampled) may
    /// compute anything for that state, but must not fail.
    pub const NO_TOKEN: u32 = u32::MAX;

    /// Draws the token that will take `position` in its sequence. The lower id wins a tie.
    pub fn sample(&self, logits: &[f32], position: usize) -> u32 {
        let Some(row) = Row::new(logits) else { return Self::NO_TOKEN };
        let sharpness = self.temperature.recip();
        if !(sharpness.is_finite() && sharpness > 0.0) {
            return row.likeliest();
        }
        let noise = Noise::new(self.seed, position);
        let top_k_floor = row.kth_highest(self.top_k);
        let min_p_floor = row.max + self.temperature * self.min_p.clamp(0.0, 1.0).ln();
        let mut floor = top_k_floor.max(min_p_floor);
        let mut nucleus = None;
        // The winner of a wider set also wins every subset that holds it, so the nucleus is never
        // built: a winner outside it only raises the floor.
        loop {
            let token = row.draw(floor, sharpness, noise);
            let logit = logits[token as usize];
            if self.top_p >= 1.0 || logit == row.max {
                return token;
            }
            floor = logit.next_up();
            let nucleus = *nucleus
                .get_or_insert_with(|| f64::from(self.top_p) * row.mass(top_k_floor, sharpness));
            if row.mass(floor, sharpness) < nucleus {
                return token;
            }
        }
    }

    /// What the noise at `position` is made from, for backends that draw on a device.
    pub fn noise_key(&self, position: usize) -> u64 {
        Noise::new(self.seed, position).0
    }

    /// What to subtract from each logit to get its log-probability, before any temperature or
    /// filter. `None` if the logits are no distribution.
    pub fn log_normalizer(logits: &[f32]) -> Option<f32> {
        Row::new(logits).map(|row| row.max + row.mass(f32::MIN, 1.0).ln() as f32)
    }
}

/// Logits that form a distribution.
struct Row<'a> {
    logits: &'a [f32],
    block_maxima: Vec<f32>,
    max: f32,
}

impl<'a> Row<'a> {
    fn new(logits: &'a [f32]) -> Option<Self> {
        let higher = |a: f32, b: f32| if b > a { b } else { a };
        let mut has_nan = false;
        let block_maxima = logits.chunks(BLOCK).map(|block| {
            has_nan |= block.iter().fold(false, |found, logit| found | logit.is_nan());
            reduce(block, f32::NEG_INFINITY, |logit| logit, higher)
        });
        let block_maxima: Vec<f32> = block_maxima.collect();
        let max = reduce(&block_maxima, f32::NEG_INFINITY, |logit| logit, higher);
        (!has_nan && max.is_finite()).then_some(Self { logits, block_maxima, max })
    }

    /// The first token, the logits and the maximum of each block that reaches `floor`.
    fn blocks(&self, floor: f32) -> impl Iterator<Item = (u32, &'a [f32], f32)> {
        let blocks = self.logits.chunks(BLOCK).zip(&self.block_maxima).enumerate();
        blocks
            .filter(move |(_, (_, max))| **max >= floor)
            .map(|(index, (block, max))| ((index * BLOCK) as u32, block, *max))
    }

    fn likeliest(&self) -> u32 {
        let mut tokens = self.blocks(self.max).flat_map(|(first, block, _)| (first..).zip(block));
        tokens.find(|(_, logit)| **logit == self.max).map_or(Sampling::NO_TOKEN, |(token, _)| token)
    }

    /// The floor that keeps `k` tokens, or all possible ones if `k` is zero.
    fn kth_highest(&self, k: usize) -> f32 {
        if k == 0 {
            return f32::MIN;
        }
        let select = |mut values: Vec<f32>| match values.len().checked_sub(k) {
            Some(index) => values.select_nth_unstable_by(index, f32::total_cmp).1.max(f32::MIN),
            None => f32::MIN,
        };
        let bound = select(self.block_maxima.clone());
        select(
            self.blocks(bound)
                .flat_map(|(_, block, _)| block)
                .copied()
                .filter(|&logit| logit >= bound)
                .collect(),
        )
    }

    /// The probability of the tokens that reach `floor`, relative to the likeliest token's.
    fn mass(&self, floor: f32, sharpness: f32) -> f64 {
        let max = self.max;
        let weight = |logit: f32| {
            if logit >= floor { exp_of_negative((logit - max) * sharpness) } else { 0.0 }
        };
        let relevant = self.blocks(floor.max(max - MAX_NOISE / sharpness));
        relevant.map(|(_, block, _)| f64::from(reduce(block, 0.0, weight, |a, b| a + b))).sum()
    }

    /// The token with the highest noisy score among those that reach `floor`.
    fn draw(&self, floor: f32, sharpness: f32, noise: Noise) -> u32 {
        let mut winner = self.likeliest();
        let mut best = gumbel(noise.bits(winner));
        for (first, block, max) in self.blocks(floor.max(self.max + (best - MAX_NOISE) / sharpness))
        {
            // Noise falls as its bits rise, and `gumbel(bits) <= -ln(bits / 2³²)`.
            let most_bits = (exp_of_negative(((max - self.max) * sharpness - best).min(0.0))
                * 1.001
                * 2f32.powi(32)) as u32;
            if !(first..first + block.len() as u32)
                .fold(false, |found, token| found | (noise.bits(token) <= most_bits))
            {
                continue;
            }
            for (token, &logit) in (first..).zip(block) {
                if logit >= floor && noise.bits(token) <= most_bits {
                    let score = (logit - self.max) * sharpness + gumbel(noise.bits(token));
                    if score > best || (score == best && token < winner) {
                        (winner, best) = (token, score);
                    }
                }
            }
        }
        winner
    }
}

/// A counter-based generator, in integer arithmetic that a device kernel can repeat exactly.
#[derive(Clone, Copy)]
struct Noise(u64);

impl Noise {
    fn new(seed: u64, position: usize) -> Self {
        let split_mix = |x: u64| {
            let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
            let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            x ^ (x >> 31)
        };
        Self(split_mix(split_mix(seed) ^ position as u64))
    }

    #[inline]
    fn bits(self, token: u32) -> u32 {
        let x = token.wrapping_mul(0x9e37_79b9).wrapping_add(self.0 as u32);
        let x = (x ^ (x >> 16)).wrapping_mul(0x21f0_aaad) ^ (self.0 >> 32) as u32;
        let x = (x ^ (x >> 15)).wrapping_mul(0x735a_2d97);
        x ^ (x >> 15)
    }
}

/// Small `bits` give the large values, where `f32` is dense enough for the rarest tokens.
fn gumbel(bits: u32) -> f32 {
    let uniform = ((bits as f32 + 0.5) * 2f32.powi(-32)).min(1f32.next_down());
    -(-(-uniform).ln_1p()).ln()
}

/// `exp(x)` for `x <= 0`, within a few parts in ten million near zero, without a library call.
#[inline]
fn exp_of_negative(x: f32) -> f32 {
    // Adding this leaves the nearest integer, already biased as an exponent, in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    let x = if x > -80.0 { x } else { -80.0 };
    let rounded = x * std::f32::consts::LOG2_E + ROUNDER;
    let r = x - (rounded - ROUNDER) * std::f32::consts::LN_2;
    let series = 1.0
        + r * (1.0
            + r * (0.5
                + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    series * f32::from_bits(rounded.to_bits() << 23)
}

#[inline]
fn reduce(
    values: &[f32],
    identity: f32,
    map: impl Fn(f32) -> f32,
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (groups, rest) = values.as_chunks::<LANES>();
    let mut lanes = [identity; LANES];
    for group in groups {
        lanes = std::array::from_fn(|lane| combine(lanes[lane], map(group[lane])));
    }
    let quarters: [f32; 4] = std::array::from_fn(|i| {
        combine(combine(lanes[i], lanes[i + 4]), combine(lanes[i + 8], lanes[i + 12]))
    });
    quarters.into_iter().chain(rest.iter().map(|&value| map(value))).fold(identity, combine)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Sampling = Sampling { temperature: 1.0, ..Sampling::GREEDY };

    /// The tokens that pass the filters and their probabilities, by sorting.
    fn kept(sampling: &Sampling, logits: &[f32]) -> Vec<(u32, f64)> {
        let max = logits.iter().copied().fold(f32::MIN, f32::max);
        let weights =
            logits.iter().map(|logit| f64::from((logit - max) / sampling.temperature).exp());
        let mut tokens: Vec<(u32, f64)> = (0..).zip(weights).collect();
        tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
        let total = |tokens: &[(u32, f64)]| tokens.iter().map(|token| token.1).sum::<f64>();
        if let Some(&(_, least)) = sampling.top_k.checked_sub(1).and_then(|index| tokens.get(index))
        {
            tokens.retain(|token| token.1 >= least);
        }
        let mut missing = f64::from(sampling.top_p) * total(&tokens);
        let last = tokens.iter().find(|token| {
            missing -= token.1;
            missing <= 0.0
        });
        let least = last.map_or(0.0, |token| token.1).max(f64::from(sampling.min_p));
        tokens.retain(|token| token.1 >= least);
        let total = total(&tokens);
        tokens.into_iter().map(|(token, weight)| (token, weight / total)).collect()
    }

    #[test]
    fn agrees_with_sorting() {
        let mut rng = fastrand::Rng::with_seed(1);
        for case in 0..3000 {
            let spread = [1.0, 8.0, 60.0][rng.usize(..3)];
            let coarse = rng.bool();
            let logit = |_| match rng.f32() * spread {
                value if value < 0.02 => f32::NEG_INFINITY,
                value if coarse => value.round(),
                value => value - 20.0,
            };
            let logits: Vec<f32> =
                (0..[1, 7, 128, 1000][case % 4]).map(logit).chain([0.5]).collect();
            let sampling = Sampling {
                temperature: 0.1 + 2.0 * rng.f32(),
                top_k: [0, 0, 1, 5, 40, 5000][rng.usize(..6)],
                top_p: [1.0, 0.0, rng.f32(), 0.95][rng.usize(..4)],
                min_p: [0.0, 0.0, 1.0, rng.f32() * 0.2][rng.usize(..4)],
                seed: rng.u64(..),
            };
            let noise = Noise::new(sampling.seed, case);
            let score =
                |&(token, share): &(u32, f64)| share.ln() + f64::from(gumbel(noise.bits(token)));
            let expected = kept(&sampling, &logits)
                .into_iter()
                .max_by(|a, b| score(a).total_cmp(&score(b)))
                .unwrap()
                .0;
            assert_eq!(sampling.sample(&logits, case), expected, "case {case}: {sampling:?}");
        }
    }

    #[test]
    fn draws_follow_the_distribution_over_positions_and_over_seeds() {
        let logits: Vec<f32> = (0..200).map(|token| (token as f32 * 0.7).sin() * 1.5).collect();
        let draws = 40_000;
        for sampling in
            [PLAIN, Sampling { temperature: 0.7, top_k: 90, top_p: 0.8, min_p: 0.05, seed: 0 }]
        {
            for by_seed in [false, true] {
                let mut counts = [0.0; 200];
                for draw in 0..draws {
                    let (seed, position) = if by_seed { (draw as u64, 3) } else { (3, draw) };
                    counts[Sampling { seed, ..sampling }.sample(&logits, position) as usize] += 1.0;
                }
                let kept = kept(&sampling, &logits);
                let cells = kept
                    .iter()
                    .map(|&(token, share)| (counts[token as usize], share * draws as f64));
                assert_eq!(cells.clone().map(|cell| cell.0).sum::<f64>(), draws as f64);
                let chi_square: f64 =
                    cells.map(|(seen, expected)| (seen - expected).powi(2) / expected).sum();
                let freedom = kept.len() as f64 - 1.0;
                assert!(
                    (chi_square - freedom).abs() < 4.0 * (2.0 * freedom).sqrt(),
                    "{chi_square} for {freedom}"
                );
            }
        }
    }

    #[test]
    fn a_long_thin_tail_gets_its_share() {
        let mut logits = vec![(0.25f32 / 49_999.0).ln(); 50_000];
        logits[777] = 0.75f32.ln();
        let tail = (0..2000).filter(|&position| PLAIN.sample(&logits, position) != 777).count();
        assert!((430..570).contains(&tail), "{tail}");
    }

    #[test]
    fn greedy_takes_the_first_of_the_highest() {
        let mut logits = vec![-1.0; 700];
        (logits[300], logits[600]) = (2.0, 2.0);
        assert_eq!(Sampling::GREEDY.sample(&logits, 0), 300);
    }

    #[test]
    fn broken_logits_give_no_token() {
        let with = |value| [vec![0.0; 200], vec![value], vec![1.0; 99]].concat();
        for logits in [vec![], vec![f32::NEG_INFINITY; 3], with(f32::NAN), with(f32::INFINITY)] {
            assert_eq!(Sampling::GREEDY.sample(&logits, 0), Sampling::NO_TOKEN);
            assert_eq!(PLAIN.sample(&logits, 0), Sampling::NO_TOKEN);
            assert_eq!(Sampling::log_normalizer(&logits), None);
        }
    }

    #[test]
    fn absurd_settings_still_give_a_possible_token() {
        let odd = [f32::NAN, f32::INFINITY, f32::MAX, -1.0, 0.0, 1e-38, 0.5];
        for (temperature, top_p, min_p) in
            odd.into_iter().flat_map(|a| odd.into_iter().flat_map(move |b| odd.map(|c| (a, b, c))))
        {
            let sampling = Sampling { temperature, top_p, min_p, ..PLAIN };
            assert!(
                sampling.sample(&[f32::MIN, f32::MAX, 0.0, f32::NEG_INFINITY], 0) < 3,
                "{sampling:?}"
            );
        }
    }

    #[test]
    fn the_normalizer_is_the_log_of_the_sum() {
        let logits: Vec<f32> = (0..5000).map(|token| (token as f32).sin() * 15.0).collect();
        let expected = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        assert!((f64::from(Sampling::log_normalizer(&logits).unwrap()) - expected).abs() < 4e-6);
    }
}
