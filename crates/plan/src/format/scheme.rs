//! The one form that every quantized format unpacks to, so that backends share their kernels.

use super::Float;

/// The columns that share an outer factor under [`Factors::Nested`].
pub const BLOCK: usize = 256;

/// What a quantized format looks like once unpacked:
///
/// ```text
/// weight[c] = scales[c / group] × block_scales[c / BLOCK] × level(codes[c])
///           + offsets[c / group] × block_offsets[c / BLOCK]
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scheme {
    /// The bits of a code: 2, 3, 4, 5, 6 or 8.
    pub bits: u8,
    /// The columns that share a scale: 16, 32, 64 or 128.
    pub group: usize,
    /// What a code stands for.
    pub levels: Levels,
    /// The narrowest type that holds the scales and offsets exactly.
    pub factors: Factors,
    /// Whether there are offsets.
    pub has_offsets: bool,
}

/// How a code becomes a small integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Levels {
    /// The code less this zero point.
    Linear(u8),
    /// The entry that a 4-bit code picks.
    Table(&'static [i8; 16]),
}

/// The type of a scheme's scales and offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Factors {
    /// Numbers of this type, without outer factors.
    Flat(Float),
    /// Integers that fit `i8`, under an `f16` factor for every [`BLOCK`] columns.
    Nested,
}

/// One unpacked row. What its [`Scheme`] lacks is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Codes {
    /// One code for each column.
    pub codes: Vec<u8>,
    /// One scale for each group.
    pub scales: Vec<f32>,
    /// One offset for each group.
    pub offsets: Vec<f32>,
    /// One factor of the scales for each block.
    pub block_scales: Vec<f32>,
    /// One factor of the offsets for each block.
    pub block_offsets: Vec<f32>,
}

impl Levels {
    /// The integer that `code` stands for.
    pub fn level(self, code: u8) -> i32 {
        match self {
            Self::Linear(zero) => i32::from(code) - i32::from(zero),
            Self::Table(table) => i32::from(table[usize::from(code)]),
        }
    }
}

impl Codes {
    /// Makes room for a row of `cols` columns.
    pub fn new(scheme: Scheme, cols: usize) -> Self {
        let groups = cols / scheme.group;
        let blocks = if scheme.factors == Factors::Nested { cols / BLOCK } else { 0 };
        let offsets = usize::from(scheme.has_offsets);
        Self {
            codes: vec![0; cols],
            scales: vec![0.0; groups],
            offsets: vec![0.0; groups * offsets],
            block_scales: vec![0.0; blocks],
            block_offsets: vec![0.0; blocks * offsets],
        }
    }

    /// Writes the weights that these codes stand for.
    pub fn decode(&self, scheme: Scheme, values: &mut [f32]) {
        let groups =
            values.chunks_exact_mut(scheme.group).zip(self.codes.chunks_exact(scheme.group));
        for (index, (values, codes)) in groups.enumerate() {
            let outer =
                |factors: &[f32]| factors.get(index * scheme.group / BLOCK).copied().unwrap_or(1.0);
            let scale = self.scales[index] * outer(&self.block_scales);
            let offset =
                self.offsets.get(index).map_or(0.0, |offset| offset * outer(&self.block_offsets));
            for (value, &code) in values.iter_mut().zip(codes) {
                *value = scale * scheme.levels.level(code) as f32 + offset;
            }
        }
    }
}
