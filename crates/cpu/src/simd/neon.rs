//! NEON with dot products, and with 8-bit matrix products if `I8MM`. A vector is four registers.
#![expect(unsafe_code, reason = "intrinsics, guarded by the token")]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;
use half::f16;

use super::{LANES, Simd, intrinsics};

#[derive(Clone, Copy, Debug)]
pub struct Neon<const I8MM: bool>(());

type Floats = [float32x4_t; 4];
type Ints = [int32x4_t; 4];

impl<const I8MM: bool> Neon<I8MM> {
    pub fn detect() -> Option<Self> {
        let present = is_aarch64_feature_detected!("dotprod")
            && (!I8MM || is_aarch64_feature_detected!("i8mm"));
        present.then_some(Self(()))
    }
}

#[inline(never)]
#[target_feature(enable = "dotprod")]
fn with_dot_products<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

#[inline(never)]
#[target_feature(enable = "dotprod,i8mm")]
fn with_matrix_products<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

/// Defines `sums += codes · inputs` by an instruction that has no stable intrinsic.
macro_rules! byte_product {
    ($name:ident needs $feature:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut sums: int32x4_t, codes: int32x4_t, inputs: int32x4_t) -> int32x4_t {
            // SAFETY: the feature is enabled, and the instruction touches registers alone.
            unsafe {
                asm!(
                    concat!(stringify!($name), " {0:v}.4s, {1:v}.16b, {2:v}.16b"),
                    inout(vreg) sums, in(vreg) codes, in(vreg) inputs,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sums
        }
    };
}
byte_product!(sdot needs "dotprod");
byte_product!(usdot needs "i8mm");
byte_product!(usmmla needs "i8mm");

/// Evaluates an expression on each quarter of the named vectors.
macro_rules! quarters {
    ($($vector:ident),+ => $body:expr) => {[
        { $(let $vector = $vector[0];)+ $body },
        { $(let $vector = $vector[1];)+ $body },
        { $(let $vector = $vector[2];)+ $body },
        { $(let $vector = $vector[3];)+ $body },
    ]};
}

/// Folds all lanes with a lanewise operation and its form across one register.
macro_rules! fold {
    ($a:ident, $operation:ident, $across:ident) => {
        $across($operation($operation($a[0], $a[1]), $operation($a[2], $a[3])))
    };
}

impl<const I8MM: bool> Simd for Neon<I8MM> {
    type Floats = Floats;
    type Ints = Ints;

    const ACCUMULATORS: usize = 4;
    /// Without I8MM both factors must be signed.
    const WIDE_SHIFT: i32 = if I8MM { 0 } else { 128 };
    const PAIRS_TOKENS: bool = I8MM;

    #[inline(always)]
    fn run<T>(self, kernel: impl FnOnce() -> T) -> T {
        // SAFETY: `detect` found every feature that the chosen function names.
        unsafe { if I8MM { with_matrix_products(kernel) } else { with_dot_products(kernel) } }
    }

    #[inline(always)]
    fn load_u16(self, from: &[u16; LANES]) -> Ints {
        cast(from.map(u32::from))
    }

    #[inline(always)]
    fn load_nibbles(self, from: &[u8; 32]) -> Ints {
        cast([*from, from.map(|byte| byte >> 4)])
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { [vdupq_n_f32(value); 4] }
        fn add(a: Floats, b: Floats) -> Floats { quarters!(a, b => vaddq_f32(a, b)) }
        fn sub(a: Floats, b: Floats) -> Floats { quarters!(a, b => vsubq_f32(a, b)) }
        fn mul(a: Floats, b: Floats) -> Floats { quarters!(a, b => vmulq_f32(a, b)) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { quarters!(a, b, c => vfmaq_f32(c, a, b)) }
        fn recip(a: Floats) -> Floats { quarters!(a => vdivq_f32(vdupq_n_f32(1.0), a)) }
        fn max(a: Floats, b: Floats) -> Floats { quarters!(a, b => vbslq_f32(vcgtq_f32(a, b), a, b)) }
        fn min(a: Floats, b: Floats) -> Floats { quarters!(a, b => vbslq_f32(vcltq_f32(a, b), a, b)) }
        fn sum(a: Floats) -> f32 { fold!(a, vaddq_f32, vaddvq_f32) }
        fn highest(a: Floats) -> f32 { fold!(a, vmaxq_f32, vmaxvq_f32) }
        fn load_f16(from: &[f16; LANES]) -> Floats {
            let from: [uint16x4_t; 4] = cast(*from);
            quarters!(from => vcvt_f32_f16(vreinterpret_f16_u16(from)))
        }
        fn to_f16(a: Floats) -> [f16; LANES] { cast(quarters!(a => vreinterpret_u16_f16(vcvt_f16_f32(a)))) }
        fn load_i8(from: &[i8; LANES]) -> Floats {
            let words: Ints = cast(from.map(i32::from));
            quarters!(words => vcvtq_f32_s32(words))
        }

        fn splat_int(value: i32) -> Ints { [vdupq_n_s32(value); 4] }
        fn and(a: Ints, b: Ints) -> Ints { quarters!(a, b => vandq_s32(a, b)) }
        fn add_int(a: Ints, b: Ints) -> Ints { quarters!(a, b => vaddq_s32(a, b)) }
        fn max_int(a: Ints, b: Ints) -> Ints { quarters!(a, b => vmaxq_s32(a, b)) }
        fn shift_left(a: Ints, bits: u32) -> Ints { quarters!(a => vshlq_s32(a, vdupq_n_s32(bits as i32))) }
        fn shift_right(a: Ints, bits: u32) -> Ints { quarters!(a => cast(vshlq_u32(cast(a), vdupq_n_s32(-(bits as i32))))) }
        fn sum_int(a: Ints) -> i32 { fold!(a, vaddq_s32, vaddvq_s32) }
        fn highest_int(a: Ints) -> i32 { fold!(a, vmaxq_s32, vmaxvq_s32) }
        fn low_bytes(a: Ints) -> [u8; LANES] {
            let (first, second) = (vuzp1q_u16(cast(a[0]), cast(a[1])), vuzp1q_u16(cast(a[2]), cast(a[3])));
            cast(vuzp1q_u8(cast(first), cast(second)))
        }
        fn lookup(table: &[u8; 16], bytes: Ints) -> Ints { quarters!(bytes => cast(vqtbl1q_u8(cast(*table), cast(bytes)))) }
        fn dot<const NARROW: bool>(sums: Ints, codes: Ints, inputs: Ints) -> Ints {
            quarters!(sums, codes, inputs => if NARROW {
                sdot(sums, codes, inputs)
            } else if I8MM {
                usdot(sums, codes, inputs)
            } else {
                sdot(sums, cast(veorq_u8(cast(codes), vdupq_n_u8(0x80))), inputs)
            })
        }

        // A register of woven sums holds two rows by two tokens.
        fn weave(sums: [Ints; 2]) -> [Ints; 2] {
            let [a, b] = sums;
            [quarters!(a, b => vzip1q_s32(a, b)), quarters!(a, b => vzip2q_s32(a, b))]
        }
        fn unweave(sums: [Ints; 2]) -> [Ints; 2] {
            let [a, b] = sums;
            [quarters!(a, b => vuzp1q_s32(a, b)), quarters!(a, b => vuzp2q_s32(a, b))]
        }
        fn dot_pair(sums: [Ints; 2], codes: [Ints; 2], inputs: [[i32; 2]; 2]) -> [Ints; 2] {
            assert!(I8MM);
            let ([upper, lower], [first, second], inputs) = (sums, codes, cast(inputs));
            [
                quarters!(upper, first, second => usmmla(upper, vzip1q_s32(first, second), inputs)),
                quarters!(lower, first, second => usmmla(lower, vzip2q_s32(first, second), inputs)),
            ]
        }
    }
}
