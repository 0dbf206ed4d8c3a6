//! AVX2 with FMA and F16C. A vector is two registers.
#![expect(unsafe_code, reason = "intrinsics, guarded by the token")]

use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use super::{LANES, Simd, intrinsics};

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

type Floats = [__m256; 2];
type Ints = [__m256i; 2];

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn enabled<T>(kernel: impl FnOnce() -> T) -> T {
    super::align_stack();
    kernel()
}

/// Evaluates an expression on the first halves of the named vectors, then on the second.
macro_rules! halves {
    ($($vector:ident),+ => $body:expr) => {
        [{ $(let $vector = $vector[0];)+ $body }, { $(let $vector = $vector[1];)+ $body }]
    };
}

/// Folds all lanes with a lanewise operation, and gives the result's bits.
macro_rules! fold {
    ($vector:expr, $operation:ident) => {{
        let eight: __m256i = cast($operation($vector[0], $vector[1]));
        let four: __m256i =
            cast($operation(cast(eight), cast(_mm256_permute2x128_si256::<1>(eight, eight))));
        let two: __m256i = cast($operation(cast(four), cast(_mm256_shuffle_epi32::<0b1110>(four))));
        _mm256_cvtsi256_si32(cast($operation(cast(two), cast(_mm256_shuffle_epi32::<1>(two)))))
    }};
}

impl Simd for Avx2 {
    type Floats = Floats;
    type Ints = Ints;

    const ACCUMULATORS: usize = 4;
    /// Narrow chains add up in 16 bits: 8 × 2 × 15 × 127 just fits.
    const NARROW_SPAN: usize = 32;
    /// Products of whole unsigned bytes would saturate, so wide codes are made signed first.
    const WIDE_SHIFT: i32 = 128;

    #[inline(always)]
    fn run<T>(self, kernel: impl FnOnce() -> T) -> T {
        // SAFETY: `detect` found every feature that `enabled` names.
        unsafe { enabled(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { [_mm256_set1_ps(value); 2] }
        fn add(a: Floats, b: Floats) -> Floats { halves!(a, b => _mm256_add_ps(a, b)) }
        fn sub(a: Floats, b: Floats) -> Floats { halves!(a, b => _mm256_sub_ps(a, b)) }
        fn mul(a: Floats, b: Floats) -> Floats { halves!(a, b => _mm256_mul_ps(a, b)) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { halves!(a, b, c => _mm256_fmadd_ps(a, b, c)) }
        fn recip(a: Floats) -> Floats { halves!(a => _mm256_div_ps(_mm256_set1_ps(1.0), a)) }
        fn max(a: Floats, b: Floats) -> Floats { halves!(a, b => _mm256_max_ps(a, b)) }
        fn min(a: Floats, b: Floats) -> Floats { halves!(a, b => _mm256_min_ps(a, b)) }
        fn sum(a: Floats) -> f32 { cast(fold!(a, _mm256_add_ps)) }
        fn highest(a: Floats) -> f32 { cast(fold!(a, _mm256_max_ps)) }
        fn load_f16(from: &[f16; LANES]) -> Floats {
            let from: [__m128i; 2] = cast(*from);
            halves!(from => _mm256_cvtph_ps(from))
        }
        fn to_f16(a: Floats) -> [f16; LANES] { cast(halves!(a => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a))) }
        fn load_i8(from: &[i8; LANES]) -> Floats {
            let from: [i64; 2] = cast(*from);
            halves!(from => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(from))))
        }

        fn splat_int(value: i32) -> Ints { [_mm256_set1_epi32(value); 2] }
        fn load_u16(from: &[u16; LANES]) -> Ints {
            let from: [__m128i; 2] = cast(*from);
            halves!(from => _mm256_cvtepu16_epi32(from))
        }
        fn load_nibbles(from: &[u8; 32]) -> Ints { [cast(*from), _mm256_srli_epi32::<4>(cast(*from))] }
        fn and(a: Ints, b: Ints) -> Ints { halves!(a, b => _mm256_and_si256(a, b)) }
        fn add_int(a: Ints, b: Ints) -> Ints { halves!(a, b => _mm256_add_epi32(a, b)) }
        fn max_int(a: Ints, b: Ints) -> Ints { halves!(a, b => _mm256_max_epi32(a, b)) }
        fn shift_left(a: Ints, bits: u32) -> Ints { halves!(a => _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits as i32))) }
        fn shift_right(a: Ints, bits: u32) -> Ints { halves!(a => _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits as i32))) }
        fn sum_int(a: Ints) -> i32 { fold!(a, _mm256_add_epi32) }
        fn highest_int(a: Ints) -> i32 { fold!(a, _mm256_max_epi32) }
        fn low_bytes(a: Ints) -> [u8; LANES] {
            let a = halves!(a => _mm256_and_si256(a, _mm256_set1_epi32(0xff)));
            let words = _mm256_permute4x64_epi64::<0b1101_1000>(_mm256_packus_epi32(a[0], a[1]));
            cast(_mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words)))
        }
        fn lookup(table: &[u8; 16], bytes: Ints) -> Ints {
            halves!(bytes => _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*table)), bytes))
        }
        fn dot_start<const NARROW: bool>(start: i32) -> Ints { [_mm256_set1_epi32(if NARROW { 0 } else { start }); 2] }
        fn dot<const NARROW: bool>(sums: Ints, codes: Ints, inputs: Ints) -> Ints {
            halves!(sums, codes, inputs => if NARROW {
                _mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, inputs))
            } else {
                let signed = _mm256_xor_si256(codes, _mm256_set1_epi8(i8::MIN));
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(signed), _mm256_sign_epi8(inputs, signed));
                _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
            })
        }
        fn dot_finish<const NARROW: bool>(sums: Ints, start: i32) -> Ints {
            if !NARROW {
                return sums;
            }
            halves!(sums => _mm256_add_epi32(_mm256_madd_epi16(sums, _mm256_set1_epi16(1)), _mm256_set1_epi32(start)))
        }
    }
}
