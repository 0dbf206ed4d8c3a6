//! How weights lie in memory.
//!
//! A *panel* is sixteen rows, one for each lane, so a product needs no sum across lanes. It holds
//! its scales, then its offsets, then one *unit* for each sixteen columns. A quantized unit is four
//! *quads*, vectors with four columns' codes in each lane, stored in planes of 8, 4, 2 and 1 bits.

use emelex_plan::format::{BLOCK, Factors, Scheme};
use emelex_plan::{Float, Format, Matrix};

use crate::memory::LINE;
use crate::simd::LANES;

/// The columns of a unit.
pub const UNIT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Dense(Float),
    Quantized(Scheme),
}

/// The shape of a packed matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub encoding: Encoding,
    pub rows: usize,
    pub cols: usize,
    /// The bytes of a panel's scales, and of its offsets if it has any.
    pub factor_bytes: usize,
    /// Where a panel's units start.
    pub units_start: usize,
    pub panel_bytes: usize,
}

impl Layout {
    pub fn of(matrix: &Matrix) -> Self {
        let (rows, cols) = (matrix.rows(), matrix.cols());
        let (encoding, bits, factor_bytes, factor_count) =
            match (matrix.format().scheme(), matrix.format()) {
                (Some(scheme), _) => {
                    let row = match scheme.factors {
                        Factors::Flat(float) => cols / scheme.group * float.size(),
                        Factors::Nested => cols / scheme.group + cols / BLOCK * 2,
                    };
                    (
                        Encoding::Quantized(scheme),
                        usize::from(scheme.bits),
                        row * LANES,
                        1 + usize::from(scheme.has_offsets),
                    )
                }
                (None, Format::Dense(float)) => (Encoding::Dense(float), 8 * float.size(), 0, 0),
                (None, format) => unreachable!("{format} is quantized, so it has a scheme"),
            };
        let units_start = (factor_bytes * factor_count).next_multiple_of(LINE);
        let panel_bytes =
            (units_start + cols.div_ceil(UNIT) * unit_bytes(bits)).next_multiple_of(LINE);
        Self { encoding, rows, cols, factor_bytes, units_start, panel_bytes }
    }

    pub fn panels(&self) -> usize {
        self.rows.div_ceil(LANES)
    }

    pub fn units(&self) -> usize {
        self.cols.div_ceil(UNIT)
    }

    pub fn bytes(&self) -> usize {
        self.panels() * self.panel_bytes
    }
}

pub const fn unit_bytes(bits: usize) -> usize {
    UNIT * LANES * bits / 8
}

/// A packed matrix.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    pub layout: &'a Layout,
    pub bytes: &'a [u8],
}

impl<'a> Panels<'a> {
    pub fn panel(&self, index: usize) -> &'a [u8] {
        &self.bytes[index * self.layout.panel_bytes..][..self.layout.panel_bytes]
    }
}
