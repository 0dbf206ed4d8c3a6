//! Sixteen-lane vectors on each instruction set, so that kernels are written once.
//!
//! Kernels are `#[inline(always)]` functions over [`Simd`], entered through [`Simd::run`]. Anything
//! between the two that is not inlined, such as an iterator's closure, loses the instruction set
//! and is many times slower, so hot code uses plain loops.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use half::f16;
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

/// The numbers in one vector.
pub const LANES: usize = 16;

/// A vector of floats in memory.
pub type Lanes = [f32; LANES];

/// The bits of `1.5 × 2²³`. Adding an integer within `±2²²` to them gives the bits of the float sum,
/// which converts between the two for free.
pub const MAGIC: i32 = 0x4b40_0000;

/// Proof that the processor has an instruction set, and that set's operations.
pub trait Simd: Copy + Send + Sync + 'static {
    /// Sixteen `f32`.
    type Floats: bytemuck::Pod;
    /// Sixteen `i32`, or 64 bytes.
    type Ints: bytemuck::Pod;

    /// The vectors that fit in registers as running sums.
    const ACCUMULATORS: usize;
    /// The most columns that one chain of narrow [`Simd::dot`]s may cover.
    const NARROW_SPAN: usize = 64;
    /// What a wide [`Simd::dot`] subtracts from each code.
    const WIDE_SHIFT: i32 = 0;
    /// Whether two tokens are best multiplied together, by [`Simd::dot_pair`].
    const PAIRS_TOKENS: bool = false;

    /// Calls `kernel`, which must be `#[inline(always)]`, with this instruction set enabled.
    fn run<T>(self, kernel: impl FnOnce() -> T) -> T;

    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a × b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// `1 / a` for a finite `a` other than zero.
    fn recip(self, a: Self::Floats) -> Self::Floats;
    /// Gives `b` if either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Gives `b` if either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sum(self, a: Self::Floats) -> f32;
    fn highest(self, a: Self::Floats) -> f32;
    fn load_f16(self, from: &[f16; LANES]) -> Self::Floats;
    fn to_f16(self, a: Self::Floats) -> [f16; LANES];
    fn load_i8(self, from: &[i8; LANES]) -> Self::Floats;

    fn splat_int(self, value: i32) -> Self::Ints;
    fn load_u16(self, from: &[u16; LANES]) -> Self::Ints;
    /// The 32 bytes, then the same bytes shifted right by four bits.
    fn load_nibbles(self, from: &[u8; 32]) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn add_int(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn max_int(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, a: Self::Ints, bits: u32) -> Self::Ints;
    /// Shifts zeros in.
    fn shift_right(self, a: Self::Ints, bits: u32) -> Self::Ints;
    /// Wraps on overflow.
    fn sum_int(self, a: Self::Ints) -> i32;
    fn highest_int(self, a: Self::Ints) -> i32;
    /// The low byte of each lane.
    fn low_bytes(self, a: Self::Ints) -> [u8; LANES];
    /// Replaces each byte, which is under 16, by its entry in `table`.
    fn lookup(self, table: &[u8; 16], bytes: Self::Ints) -> Self::Ints;

    /// Adds to each lane the products of its four unsigned `codes` and four signed `inputs`.
    ///
    /// `NARROW` codes are under 16. A chain runs from [`Simd::dot_start`] to [`Simd::dot_finish`].
    fn dot<const NARROW: bool>(
        self,
        sums: Self::Ints,
        codes: Self::Ints,
        inputs: Self::Ints,
    ) -> Self::Ints;

    #[inline(always)]
    fn dot_start<const NARROW: bool>(self, start: i32) -> Self::Ints {
        self.splat_int(start)
    }

    /// The chain's products plus `start`.
    #[inline(always)]
    fn dot_finish<const NARROW: bool>(self, sums: Self::Ints, _start: i32) -> Self::Ints {
        sums
    }

    /// Four wide [`Simd::dot`]s: two quads of codes by the two quads of each of two tokens. The sums
    /// are in an order of the instruction set's choosing, from [`Simd::weave`] to [`Simd::unweave`].
    #[inline(always)]
    fn dot_pair(
        self,
        mut sums: [Self::Ints; 2],
        codes: [Self::Ints; 2],
        inputs: [[i32; 2]; 2],
    ) -> [Self::Ints; 2] {
        for (sums, inputs) in sums.iter_mut().zip(inputs) {
            for (codes, input) in codes.into_iter().zip(inputs) {
                *sums = self.dot::<false>(*sums, codes, self.splat_int(input));
            }
        }
        sums
    }

    #[inline(always)]
    fn weave(self, sums: [Self::Ints; 2]) -> [Self::Ints; 2] {
        sums
    }

    #[inline(always)]
    fn unweave(self, sums: [Self::Ints; 2]) -> [Self::Ints; 2] {
        sums
    }

    /// `(dot - MAGIC) × scale` as floats, given `unmagic = -MAGIC × scale`. It relies on a
    /// [`Simd::mul_add`] that rounds once.
    #[inline(always)]
    fn scale_dot(self, dot: Self::Ints, scale: f32, unmagic: f32) -> Self::Floats {
        self.mul_add(self.as_floats(dot), self.splat(scale), self.splat(unmagic))
    }

    /// Whether [`Simd::dot_bf16`] is worth using.
    #[inline(always)]
    fn has_bf16(self) -> bool {
        false
    }

    /// Adds to each lane the products of its two `bf16` in `a` and in `b`.
    #[inline(always)]
    fn dot_bf16(self, sums: Self::Floats, a: Self::Ints, b: Self::Ints) -> Self::Floats {
        let sums = self.mul_add(self.bf16_half(a, 1), self.bf16_half(b, 1), sums);
        self.mul_add(self.bf16_half(a, 0), self.bf16_half(b, 0), sums)
    }

    /// The first or second `bf16` of each lane.
    #[inline(always)]
    fn bf16_half(self, pairs: Self::Ints, half: usize) -> Self::Floats {
        self.as_floats(if half == 0 {
            self.shift_left(pairs, 16)
        } else {
            self.and(pairs, self.splat_int(!0xffff))
        })
    }

    #[inline(always)]
    fn as_floats(self, a: Self::Ints) -> Self::Floats {
        bytemuck::cast(a)
    }

    #[inline(always)]
    fn as_ints(self, a: Self::Floats) -> Self::Ints {
        bytemuck::cast(a)
    }

    #[inline(always)]
    fn load(self, from: &Lanes) -> Self::Floats {
        bytemuck::cast(*from)
    }

    #[inline(always)]
    fn load_bytes(self, from: &[u8; 64]) -> Self::Ints {
        bytemuck::cast(*from)
    }

    #[inline(always)]
    fn lanes(self, a: Self::Floats) -> Lanes {
        bytemuck::cast(a)
    }

    /// Loads up to sixteen floats, and fills the other lanes with zeros.
    #[inline(always)]
    fn load_some(self, from: &[f32]) -> Self::Floats {
        if let Some(whole) = from.first_chunk() {
            return self.load(whole);
        }
        self.load(&pad(from))
    }

    /// Stores as many lanes as `to` has room for.
    #[inline(always)]
    fn store_some(self, to: &mut [f32], a: Self::Floats) {
        match to.first_chunk_mut() {
            Some(whole) => *whole = self.lanes(a),
            None => unpad(to, self.lanes(a)),
        }
    }
}

/// Out of line, so that the loops of kernels keep their vectors in registers.
#[cold]
#[inline(never)]
fn pad(from: &[f32]) -> Lanes {
    let mut padded = [0.0; LANES];
    padded[..from.len()].copy_from_slice(from);
    padded
}

#[cold]
#[inline(never)]
fn unpad(to: &mut [f32], lanes: Lanes) {
    to.copy_from_slice(&lanes[..to.len()]);
}

/// Defines methods whose bodies are intrinsics of the instruction set that `self` proves.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident $(<const $flag:ident: bool>)? ($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name $(<const $flag: bool>)? (self, $($argument: $type),*) -> $result {
            // SAFETY: `self` exists only once the instructions have been detected, and a body
            // reads only what its arguments refer to.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;

/// A `for` loop over a list that is written out, where the compiler cannot be trusted to unroll it.
macro_rules! unrolled {
    (for $name:ident in [$($value:expr),+] $body:block) => {$({
        let $name: usize = $value;
        $body
    })+};
}
pub(crate) use unrolled;

/// `array::map` for kernels: that one is not always inlined.
#[inline(always)]
pub fn each<A: Copy, B: Copy, const N: usize>(items: [A; N], function: impl Fn(A) -> B) -> [B; N] {
    let mut results = [function(items[0]); N];
    for index in 1..N {
        results[index] = function(items[index]);
    }
    results
}

/// The compiler aligns a frame for its variables but not for spilled registers, which would then
/// straddle cache lines.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn align_stack() {
    #[repr(align(64))]
    struct Line(#[expect(dead_code, reason = "only its address matters")] u8);
    std::hint::black_box(&std::mem::MaybeUninit::<Line>::uninit());
}
