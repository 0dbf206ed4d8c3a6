//! The types of plain numbers.

use std::fmt;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// Stored bytes may be unaligned, so `f16` goes through a buffer of this many.
const STAGE: usize = 128;

/// A little-endian floating-point type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Float {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
}

impl Float {
    /// The bytes of one number.
    pub fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// Reads one number for each place in `values`.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(bytes.len(), values.len() * self.size());
        match self {
            Self::F32 => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
            Self::Bf16 => {
                for (value, bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
                    *value = f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
                }
            }
            Self::F16 => {
                let mut stage = [f16::ZERO; STAGE];
                for (values, bytes) in values.chunks_mut(STAGE).zip(bytes.chunks(2 * STAGE)) {
                    let stage = &mut stage[..values.len()];
                    bytemuck::cast_slice_mut(stage).copy_from_slice(bytes);
                    stage.convert_to_f32_slice(values);
                }
            }
        }
    }

    /// Writes each value, rounded to the nearest number of this type.
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        assert_eq!(bytes.len(), values.len() * self.size());
        match self {
            Self::F32 => bytes.copy_from_slice(bytemuck::cast_slice(values)),
            Self::Bf16 => {
                for (value, bytes) in values.iter().zip(bytes.as_chunks_mut().0) {
                    *bytes = bf16::from_f32(*value).to_le_bytes();
                }
            }
            Self::F16 => {
                let mut stage = [f16::ZERO; STAGE];
                for (values, bytes) in values.chunks(STAGE).zip(bytes.chunks_mut(2 * STAGE)) {
                    let stage = &mut stage[..values.len()];
                    stage.convert_from_f32_slice(values);
                    bytes.copy_from_slice(bytemuck::cast_slice(stage));
                }
            }
        }
    }

    /// The nearest number of this type.
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 => value,
            Self::F16 => f16::from_f32(value).to_f32(),
            Self::Bf16 => bf16::from_f32(value).to_f32(),
        }
    }
}

impl fmt::Display for Float {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        })
    }
}
