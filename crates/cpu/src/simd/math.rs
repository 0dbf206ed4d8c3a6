//! Functions of vectors. All of them keep NaN.

use emelex_plan::{Activation, Gating};

use super::{LANES, MAGIC, Simd};

/// `eˣ` within 2e-6. It is zero from -88 down and stops growing at 80.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    let x = s.min(s.splat(80.0), s.max(s.splat(-88.0), x));
    let magic = s.as_floats(s.splat_int(MAGIC + 127));
    let exponent = s.mul_add(x, s.splat(std::f32::consts::LOG2_E), magic);
    let rest = s.mul_add(s.sub(exponent, magic), s.splat(-std::f32::consts::LN_2), x);
    let mut series = s.splat(8.289_291e-3);
    for coefficient in [4.189_782e-2, 0.166_676_52, 0.499_991_5, 0.999_999_7, 1.0] {
        series = s.mul_add(series, rest, s.splat(coefficient));
    }
    s.mul(series, s.as_floats(s.shift_left(s.as_ints(exponent), 23)))
}

/// `sigmoid(slope × x)`.
#[inline(always)]
fn sigmoid<S: Simd>(s: S, slope: f32, x: S::Floats) -> S::Floats {
    s.recip(s.add(s.splat(1.0), exp(s, s.mul(x, s.splat(-slope)))))
}

#[inline(always)]
pub fn activate<S: Simd>(s: S, function: Activation, x: S::Floats) -> S::Floats {
    match function {
        Activation::Silu => s.mul(x, sigmoid(s, 1.0, x)),
        Activation::Sigmoid => sigmoid(s, 1.0, x),
        Activation::GeluTanh => {
            let cubic = s.mul_add(s.mul(x, x), s.mul(x, s.splat(0.044_715)), x);
            s.mul(x, sigmoid(s, 2.0 * 0.797_884_6, cubic))
        }
        Activation::ReluSquared => {
            let positive = s.max(s.splat(0.0), x);
            s.mul(positive, positive)
        }
        Activation::Softcap(cap) => {
            // Hoisted out of a loop, this arithmetic would run on other variants' padding, slowly.
            let cap = std::hint::black_box(cap);
            s.mul_add(sigmoid(s, 2.0 / cap, x), s.splat(2.0 * cap), s.splat(-cap))
        }
        Activation::Softplus => s.load(&softplus(s.lanes(x))),
    }
}

/// Only a few gates a token use it.
#[cold]
fn softplus(x: super::Lanes) -> super::Lanes {
    x.map(|x| Activation::Softplus.apply(x))
}

#[inline(always)]
pub fn gate<S: Simd>(s: S, function: Gating, gate: S::Floats, up: S::Floats) -> S::Floats {
    match function {
        Gating::Plain(activation) => s.mul(activate(s, activation, gate), up),
        Gating::Clamped { alpha, limit } => {
            let gate = s.min(s.splat(limit), gate);
            let up = s.min(s.splat(limit), s.max(s.splat(-limit), up));
            s.mul(s.mul(gate, sigmoid(s, alpha, gate)), s.add(up, s.splat(1.0)))
        }
    }
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(s: S, values: &[f32]) -> f32 {
    let mut sums = s.splat(0.0);
    for run in values.chunks(LANES) {
        let x = s.load_some(run);
        sums = s.mul_add(x, x, sums);
    }
    s.sum(sums)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::Portable;

    #[test]
    fn exp_is_accurate_and_keeps_its_edges() {
        let at = |x: f32| exp(Portable::default(), [x; LANES])[0];
        for x in (-3000..3000).map(|step| step as f32 / 100.0) {
            assert!((f64::from(at(x)) / f64::from(x).exp() - 1.0).abs() < 2e-6, "{x}");
        }
        assert_eq!([at(f32::NEG_INFINITY), at(0.0)], [0.0, 1.0]);
        assert!(at(f32::NAN).is_nan());
    }
}
