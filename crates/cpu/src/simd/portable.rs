//! Plain arrays, for the compiler to vectorise as it can.

use std::array::from_fn;

use bytemuck::cast;
use half::f16;

use super::{LANES, Lanes, MAGIC, Simd};

#[derive(Clone, Copy, Debug, Default)]
pub struct Portable {
    /// Takes the BF16 kernels, so that they can be tested on any processor.
    pub bf16: bool,
}

type Ints = [i32; LANES];

/// Defines methods by what each lane of their result is.
macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = |$lane:pat_param| $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            from_fn(|$lane| $body)
        }
    )*};
}

impl Simd for Portable {
    type Floats = Lanes;
    type Ints = Ints;

    const ACCUMULATORS: usize = 2;

    #[inline(never)]
    fn run<T>(self, kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    fn has_bf16(self) -> bool {
        self.bf16
    }

    lanewise! {
        fn splat(value: f32) -> Lanes = |_| value;
        fn add(a: Lanes, b: Lanes) -> Lanes = |i| a[i] + b[i];
        fn sub(a: Lanes, b: Lanes) -> Lanes = |i| a[i] - b[i];
        fn mul(a: Lanes, b: Lanes) -> Lanes = |i| a[i] * b[i];
        fn mul_add(a: Lanes, b: Lanes, c: Lanes) -> Lanes = |i| a[i] * b[i] + c[i];
        fn scale_dot(dot: Ints, scale: f32, _unmagic: f32) -> Lanes = |i| dot[i].wrapping_sub(MAGIC) as f32 * scale;
        fn recip(a: Lanes) -> Lanes = |i| a[i].recip();
        fn max(a: Lanes, b: Lanes) -> Lanes = |i| if a[i] > b[i] { a[i] } else { b[i] };
        fn min(a: Lanes, b: Lanes) -> Lanes = |i| if a[i] < b[i] { a[i] } else { b[i] };
        fn load_f16(from: &[f16; LANES]) -> Lanes = |i| widen(from[i]);
        fn to_f16(a: Lanes) -> [f16; LANES] = |i| f16::from_f32(a[i]);
        fn load_i8(from: &[i8; LANES]) -> Lanes = |i| f32::from(from[i]);
        fn splat_int(value: i32) -> Ints = |_| value;
        fn load_u16(from: &[u16; LANES]) -> Ints = |i| i32::from(from[i]);
        fn and(a: Ints, b: Ints) -> Ints = |i| a[i] & b[i];
        fn add_int(a: Ints, b: Ints) -> Ints = |i| a[i].wrapping_add(b[i]);
        fn max_int(a: Ints, b: Ints) -> Ints = |i| a[i].max(b[i]);
        fn shift_left(a: Ints, bits: u32) -> Ints = |i| a[i] << bits;
        fn shift_right(a: Ints, bits: u32) -> Ints = |i| (a[i] as u32 >> bits) as i32;
        fn low_bytes(a: Ints) -> [u8; LANES] = |i| a[i] as u8;
    }

    #[inline(always)]
    fn sum(self, a: Lanes) -> f32 {
        a.iter().sum()
    }

    #[inline(always)]
    fn highest(self, a: Lanes) -> f32 {
        a.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn sum_int(self, a: Ints) -> i32 {
        a.into_iter().fold(0, i32::wrapping_add)
    }

    #[inline(always)]
    fn highest_int(self, a: Ints) -> i32 {
        a.into_iter().fold(i32::MIN, i32::max)
    }

    #[inline(always)]
    fn load_nibbles(self, from: &[u8; 32]) -> Ints {
        cast([*from, from.map(|byte| byte >> 4)])
    }

    #[inline(always)]
    fn lookup(self, table: &[u8; 16], bytes: Ints) -> Ints {
        cast(cast::<_, [u8; 64]>(bytes).map(|byte| table[usize::from(byte & 15)]))
    }

    #[inline(always)]
    fn dot<const NARROW: bool>(self, sums: Ints, codes: Ints, inputs: Ints) -> Ints {
        let mut sums = sums;
        for shift in [0, 8, 16, 24] {
            for lane in 0..LANES {
                let product =
                    (codes[lane] >> shift & 0xff).wrapping_mul(inputs[lane] << (24 - shift) >> 24);
                sums[lane] = sums[lane].wrapping_add(product);
            }
        }
        sums
    }
}

/// `f16::to_f32` without its branches, which would keep a loop from being vectorised.
#[inline(always)]
fn widen(half: f16) -> f32 {
    let bits = u32::from(half.to_bits());
    let magnitude = f32::from_bits((bits & 0x7fff) << 13) * f32::from_bits((127 + 112) << 23);
    let not_finite = if bits & 0x7c00 == 0x7c00 { 0xff << 23 } else { 0 };
    f32::from_bits(magnitude.to_bits() | not_finite | (bits & 0x8000) << 16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_half_widens_exactly() {
        for half in (0..=u16::MAX).map(f16::from_bits) {
            assert!(
                widen(half).to_bits() == half.to_f32().to_bits()
                    || half.is_nan() && widen(half).is_nan()
            );
        }
    }
}
