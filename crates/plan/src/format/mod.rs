//! How weights are stored. A format supplies its unpacking and nothing else.

mod float;
mod gguf;
mod minifloat;
mod mlx;
mod random;
mod scheme;
#[cfg(test)]
mod tests;

use std::fmt;

pub use float::Float;
pub use gguf::Block;
pub use random::random_matrix;
pub use scheme::{BLOCK, Codes, Factors, Levels, Scheme};

use crate::{Error, Result};

/// The code widths of [`Format::Affine`].
pub const AFFINE_BITS: [u8; 6] = [2, 3, 4, 5, 6, 8];

/// The group sizes of [`Format::Affine`].
pub const AFFINE_GROUPS: [usize; 3] = [32, 64, 128];

/// The layout of a matrix's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// Plain numbers.
    Dense(Float),
    /// MLX's `scale × code + offset`. The codes are one little-endian stream of bits.
    Affine {
        /// One of [`AFFINE_BITS`].
        bits: u8,
        /// One of [`AFFINE_GROUPS`].
        group: usize,
        /// The type of the scales and the offsets.
        scales: Float,
    },
    /// E2M1 numbers, low nibble first, with a power of two for every 32 in the plane of scales.
    Mxfp4,
    /// E4M3 numbers, with a power of two for every 32 in the plane of scales.
    ///
    /// This is the one format whose [`Format::unpack`] is inexact: it rounds each group to 8-bit
    /// integers, which moves a weight by at most 0.4% of its group's largest.
    /// [`Format::decode`] is exact.
    Mxfp8,
    /// E2M1 numbers, low nibble first, with an E4M3 scale for every 16 in the plane of scales.
    Nvfp4,
    /// GGUF blocks, which hold their own scales.
    Gguf(Block),
}

/// One stored row. A format leaves the planes that it lacks empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct RowBytes<'a> {
    /// The numbers, codes or blocks.
    pub data: &'a [u8],
    /// Scales that are stored apart from the codes.
    pub scales: &'a [u8],
    /// Offsets that are stored apart from the codes.
    pub offsets: &'a [u8],
}

impl Format {
    /// Formats that between them cover every variant, code width, group size and scale type.
    pub fn examples() -> Vec<Self> {
        use Float::{Bf16, F16, F32};
        let affine = [
            (4, 64, Bf16),
            (4, 32, F16),
            (4, 128, F32),
            (8, 64, Bf16),
            (8, 32, F32),
            (8, 128, F16),
            (2, 32, Bf16),
            (3, 64, F16),
            (5, 128, Bf16),
            (6, 64, Bf16),
        ];
        let mut formats = Vec::from([F32, F16, Bf16].map(Self::Dense));
        formats.extend(affine.map(|(bits, group, scales)| Self::Affine { bits, group, scales }));
        formats.extend([Self::Mxfp4, Self::Mxfp8, Self::Nvfp4]);
        formats.extend(Block::ALL.map(Self::Gguf));
        formats
    }

    /// The number that a row's length must be a multiple of.
    pub fn granule(self) -> usize {
        match self {
            Self::Gguf(block) => block.columns(),
            _ => self.scheme().map_or(1, |scheme| scheme.group),
        }
    }

    /// Refuses a format that does not exist, or rows of `cols` columns that it cannot hold.
    pub fn check(self, cols: usize) -> Result<()> {
        if let Self::Affine { bits, group, .. } = self
            && !(AFFINE_BITS.contains(&bits) && AFFINE_GROUPS.contains(&group))
        {
            return Err(Error::Unsupported(format!(
                "{bits}-bit weights in groups of {group} are not supported; \
                 use one of {AFFINE_BITS:?} bits in groups of one of {AFFINE_GROUPS:?}"
            )));
        }
        if !cols.is_multiple_of(self.granule()) {
            return Err(Error::Inconsistent(format!(
                "rows of {self} hold a multiple of {} columns, not {cols}",
                self.granule()
            )));
        }
        Ok(())
    }

    /// The bytes of one row's data, scales and offsets.
    pub fn row_bytes(self, cols: usize) -> [usize; 3] {
        let granules = cols / self.granule();
        match self {
            Self::Dense(float) => [cols * float.size(), 0, 0],
            Self::Affine { bits, scales, .. } => {
                [cols / 8 * usize::from(bits), granules * scales.size(), granules * scales.size()]
            }
            Self::Mxfp4 | Self::Nvfp4 => [cols / 2, granules, 0],
            Self::Mxfp8 => [cols, granules, 0],
            Self::Gguf(block) => [granules * block.bytes(), 0, 0],
        }
    }

    /// What the format unpacks to. Only [`Format::Dense`] has none.
    pub fn scheme(self) -> Option<Scheme> {
        let flat = |bits, group, levels, float, has_offsets| Scheme {
            bits,
            group,
            levels,
            factors: Factors::Flat(float),
            has_offsets,
        };
        let e2m1 = Levels::Table(&minifloat::DOUBLED_E2M1);
        Some(match self {
            Self::Dense(_) => return None,
            Self::Affine { bits, group, scales } => {
                flat(bits, group, Levels::Linear(0), scales, true)
            }
            Self::Mxfp4 => flat(4, 32, e2m1, Float::Bf16, false),
            Self::Mxfp8 => flat(8, 32, Levels::Linear(128), Float::Bf16, false),
            Self::Nvfp4 => flat(4, 16, e2m1, Float::Bf16, false),
            Self::Gguf(block) => block.scheme(),
        })
    }

    /// Unpacks one row into `codes`, which [`Codes::new`] made for this scheme and row length.
    ///
    /// A dense row has no codes, and leaves them unchanged.
    pub fn unpack(self, row: RowBytes<'_>, codes: &mut Codes) {
        match self {
            Self::Dense(_) => {}
            Self::Affine { bits, scales, .. } => mlx::unpack_affine(bits, scales, row, codes),
            Self::Mxfp4 => mlx::unpack_fp4(minifloat::half_e8m0, row, codes),
            Self::Nvfp4 => mlx::unpack_fp4(|scale| minifloat::e4m3(scale) / 2.0, row, codes),
            Self::Mxfp8 => mlx::round_mxfp8(row, codes),
            Self::Gguf(block) => block.unpack(row.data, codes),
        }
    }

    /// Writes the exact values of one row into `values`, which has one place for each column.
    pub fn decode(self, row: RowBytes<'_>, values: &mut [f32]) {
        match (self, self.scheme()) {
            (Self::Dense(float), _) => float.decode(row.data, values),
            (Self::Mxfp8, _) | (_, None) => mlx::decode_mxfp8(row, values),
            (_, Some(scheme)) => {
                let mut codes = Codes::new(scheme, values.len());
                self.unpack(row, &mut codes);
                codes.decode(scheme, values);
            }
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dense(float) => float.fmt(f),
            Self::Affine { bits, group, scales } => {
                write!(f, "{bits}-bit (group {group}, {scales} scales)")
            }
            Self::Mxfp4 => f.write_str("mxfp4"),
            Self::Mxfp8 => f.write_str("mxfp8"),
            Self::Nvfp4 => f.write_str("nvfp4"),
            Self::Gguf(block) => block.fmt(f),
        }
    }
}
