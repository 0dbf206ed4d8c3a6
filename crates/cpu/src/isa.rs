//! The instruction sets, and the choice among them at run time.

use std::fmt;
use std::str::FromStr;

use emelex_plan::{Error, Result};

use crate::simd::{self, Simd};

/// A set of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    /// AVX-512 with VNNI and BF16.
    Avx512Bf16,
    /// AVX-512 with VNNI.
    Avx512,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// Arm's NEON with 8-bit matrix products.
    NeonI8mm,
    /// Arm's NEON with dot products.
    Neon,
    /// Any processor.
    Portable,
}

const NAMES: [(Isa, &str); 6] = [
    (Isa::Avx512Bf16, "avx512-bf16"),
    (Isa::Avx512, "avx512"),
    (Isa::Avx2, "avx2"),
    (Isa::NeonI8mm, "neon-i8mm"),
    (Isa::Neon, "neon"),
    (Isa::Portable, "portable"),
];

/// Something to do on whichever instruction set is chosen.
pub(crate) trait OnSimd {
    type Output;

    fn call<S: Simd>(self, s: S) -> Self::Output;
}

impl Isa {
    /// The sets that this processor runs, fastest first.
    pub fn available() -> Vec<Self> {
        NAMES.iter().map(|(isa, _)| *isa).filter(|isa| isa.check().is_ok()).collect()
    }

    pub(crate) fn check(self) -> Result<()> {
        struct Nothing;
        impl OnSimd for Nothing {
            type Output = ();
            fn call<S: Simd>(self, _: S) {}
        }
        self.dispatch(Nothing)
    }

    pub(crate) fn dispatch<W: OnSimd>(self, work: W) -> Result<W::Output> {
        let output = match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 | Self::Avx512 => {
                simd::Avx512::detect(self == Self::Avx512Bf16).map(|s| work.call(s))
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => simd::Avx2::detect().map(|s| work.call(s)),
            #[cfg(target_arch = "aarch64")]
            Self::NeonI8mm => simd::Neon::<true>::detect().map(|s| work.call(s)),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => simd::Neon::<false>::detect().map(|s| work.call(s)),
            portable => (portable == Self::Portable).then(|| work.call(simd::Portable::default())),
        };
        output.ok_or_else(|| {
            Error::Unsupported(format!(
                "this processor lacks {self}; choose another instruction set"
            ))
        })
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES.iter().find(|(isa, _)| isa == self).map_or("", |(_, name)| name))
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = NAMES.iter().find(|(_, name)| *name == text).map(|(isa, _)| *isa);
        known.ok_or_else(|| {
            Error::Unsupported(format!(
                "{text:?} is no instruction set; use one of {}",
                NAMES.map(|(_, name)| name).join(", ")
            ))
        })
    }
}
