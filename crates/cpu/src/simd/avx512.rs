//! AVX-512 with VNNI, and BF16 where the processor has it.
#![expect(unsafe_code, reason = "intrinsics, guarded by the token")]

use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use super::{LANES, Simd, intrinsics};

#[derive(Clone, Copy, Debug)]
pub struct Avx512 {
    bf16: bool,
}

impl Avx512 {
    pub fn detect(bf16: bool) -> Option<Self> {
        let present = super::Avx2::detect().is_some()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        (present && (!bf16 || is_x86_feature_detected!("avx512bf16"))).then_some(Self { bf16 })
    }
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
fn enabled<T>(kernel: impl FnOnce() -> T) -> T {
    super::align_stack();
    kernel()
}

/// Assembly, because the intrinsic would need every kernel compiled a second time with BF16 on.
///
/// # Safety
///
/// The processor must have AVX-512 BF16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn dot_bf16(mut sums: __m512, a: __m512i, b: __m512i) -> __m512 {
    // SAFETY: the caller vouches for the instruction, which touches registers alone.
    unsafe {
        std::arch::asm!(
            "vdpbf16ps {sums}, {a}, {b}",
            sums = inout(zmm_reg) sums, a = in(zmm_reg) a, b = in(zmm_reg) b,
            options(nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Simd for Avx512 {
    type Floats = __m512;
    type Ints = __m512i;

    const ACCUMULATORS: usize = 24;

    #[inline(always)]
    fn run<T>(self, kernel: impl FnOnce() -> T) -> T {
        // SAFETY: `detect` found every feature that `enabled` names.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn has_bf16(self) -> bool {
        self.bf16
    }

    #[inline(always)]
    fn dot_bf16(self, sums: __m512, a: __m512i, b: __m512i) -> __m512 {
        assert!(self.bf16);
        // SAFETY: `detect` sets `bf16` only if the processor has it.
        unsafe { dot_bf16(sums, a, b) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn recip(a: __m512) -> __m512 {
            let estimate = _mm512_rcp14_ps(a);
            _mm512_mul_ps(estimate, _mm512_fnmadd_ps(a, estimate, _mm512_set1_ps(2.0)))
        }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn sum(a: __m512) -> f32 { _mm512_reduce_add_ps(a) }
        fn highest(a: __m512) -> f32 { _mm512_reduce_max_ps(a) }
        fn load_f16(from: &[f16; LANES]) -> __m512 { _mm512_cvtph_ps(cast(*from)) }
        fn to_f16(a: __m512) -> [f16; LANES] { cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)) }
        fn load_i8(from: &[i8; LANES]) -> __m512 { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.as_ptr().cast()))) }

        fn splat_int(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        fn load_u16(from: &[u16; LANES]) -> __m512i { _mm512_cvtepu16_epi32(cast(*from)) }
        fn load_nibbles(from: &[u8; 32]) -> __m512i {
            let twice = _mm512_broadcast_i64x4(cast(*from));
            _mm512_mask_srli_epi32::<4>(twice, 0xff00, twice)
        }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn add_int(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn max_int(a: __m512i, b: __m512i) -> __m512i { _mm512_max_epi32(a, b) }
        fn shift_left(a: __m512i, bits: u32) -> __m512i { _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn shift_right(a: __m512i, bits: u32) -> __m512i { _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn sum_int(a: __m512i) -> i32 { _mm512_reduce_add_epi32(a) }
        fn highest_int(a: __m512i) -> i32 { _mm512_reduce_max_epi32(a) }
        fn low_bytes(a: __m512i) -> [u8; LANES] { cast(_mm512_cvtepi32_epi8(a)) }
        fn lookup(table: &[u8; 16], bytes: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(*table)), bytes)
        }
        fn dot<const NARROW: bool>(sums: __m512i, codes: __m512i, inputs: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sums, codes, inputs)
        }
    }
}
