use emelex_plan::Sampling;
use emelex_plan::conformance::{self, Outcome};
use mlx_rs::Array;

use super::*;

#[test]
fn mlx_conforms() {
    let outcomes = conformance::run(&Mlx::new().unwrap());
    let failures: Vec<_> =
        outcomes.iter().filter(|outcome| !outcome.passed()).map(Outcome::to_string).collect();
    assert!(failures.is_empty() && !outcomes.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn draws_are_the_hosts_with_ties_and_without_a_distribution() {
    Mlx::new().unwrap();
    let mut random = fastrand::Rng::with_seed(3);
    for seed in 0..300 {
        let mut logits: Vec<_> = (0..500).map(|_| random.i32(-40..12) as f32 / 4.0).collect();
        let odd = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, 0.0, 0.0];
        logits[random.usize(..500)] = random.choice(odd).unwrap();
        let sampling = Sampling {
            temperature: random.choice([0.0, 0.4, 1.3]).unwrap(),
            top_k: random.choice([0, 1, 30, 900]).unwrap(),
            top_p: random.choice([0.0, 0.31, 0.93, 1.0]).unwrap(),
            min_p: random.choice([0.0, 0.07]).unwrap(),
            seed,
        };
        let drawn = sampling::draw(&Array::from_slice(&logits, &[1, 500]), sampling, 9..10);
        let drawn = arrays::read::<u32>(&drawn.unwrap()).unwrap();
        assert_eq!(drawn, [sampling.sample(&logits, 9)], "{sampling:?}");
    }
}

#[test]
fn a_failure_inside_mlx_is_an_error() {
    Mlx::new().unwrap();
    let cause = arrays::vector(&[1.0, 2.0]).add(arrays::vector(&[1.0, 2.0, 3.0])).unwrap_err();
    assert!(matches!(failed(cause), Error::Device(text) if text.contains("broadcast")));
}
