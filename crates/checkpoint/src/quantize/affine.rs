//! Chooses the scale, offset and codes of each group of weights.

use std::ops::Range;

use emelex_plan::{Float, Format, Rows};

use crate::{Error, Result};

/// Independent sums, so that the loops vectorise.
const LANES: usize = 8;

/// How often a grid is refitted to the codes that it gave.
const REFITS: usize = 3;

/// The data, scales and offsets of `range`, in the affine `format`.
pub(super) fn quantize_rows(
    rows: &Rows,
    range: Range<usize>,
    format: Format,
) -> Result<[Vec<u8>; 3]> {
    let Format::Affine { bits, group, scales: float } = format else {
        return Err(Error::Unsupported(format!("Emelex does not write {format} weights")));
    };
    let mut values = vec![0.0; rows.matrix().cols()];
    let (mut data, mut scales, mut offsets) = (Vec::new(), Vec::new(), Vec::new());
    for row in range {
        rows.decode(row, &mut values);
        if values.iter().fold(false, |found, value| found | !value.is_finite()) {
            return Err(Error::Unsupported(
                "the weights hold NaN or infinity; download the model again".into(),
            ));
        }
        for values in values.chunks_exact(group) {
            let values = values.as_chunks().0;
            let grid = Grid::fit(values, bits, float);
            scales.push(grid.scale);
            offsets.push(grid.offset);
            for eight in values {
                let word = grid
                    .codes(eight)
                    .iter()
                    .rev()
                    .fold(0, |word, &code| word << bits | u64::from(code as u8));
                data.extend_from_slice(&word.to_le_bytes()[..usize::from(bits)]);
            }
        }
    }
    let encode = |values: Vec<f32>| {
        let mut bytes = vec![0; values.len() * float.size()];
        float.encode(&values, &mut bytes);
        bytes
    };
    Ok([data, encode(scales), encode(offsets)])
}

/// The values `scale × code + offset`, for codes from zero to `top`.
#[derive(Clone, Copy)]
struct Grid {
    scale: f32,
    offset: f32,
    top: f32,
}

impl Grid {
    /// Starts from the group's range, then lowers the squared error by least squares. Each grid is
    /// rounded to the stored type before its codes are chosen.
    fn fit(values: &[[f32; LANES]], bits: u8, float: Float) -> Self {
        let all = || values.as_flattened().iter().copied();
        let (least, most) = all()
            .fold((f32::MAX, f32::MIN), |(least, most), value| (least.min(value), most.max(value)));
        let top = f32::from(u8::MAX >> (8 - bits));
        let stored =
            |scale, offset| Self { scale: float.round(scale), offset: float.round(offset), top };
        let mut grid = stored((most - least) / top, least);
        let mut best = (f32::INFINITY, grid);
        for _ in 0..=REFITS {
            let [codes, squares, errors, products, loss] = grid.moments(values);
            if loss >= best.0 {
                break;
            }
            best = (loss, grid);
            let count = (values.len() * LANES) as f32;
            let spread = count * squares - codes * codes;
            if spread <= 0.0 {
                break;
            }
            let slope = (count * products - codes * errors) / spread;
            let scale = float.round(grid.scale + slope);
            grid = stored(scale, grid.offset + (errors - (scale - grid.scale) * codes) / count);
        }
        best.1
    }

    fn codes(self, values: &[f32; LANES]) -> [f32; LANES] {
        // Adding and removing this rounds to a whole number without a library call.
        const ROUNDER: f32 = (1 << 23) as f32;
        let inverse = if self.scale.is_normal() { self.scale.recip() } else { 0.0 };
        values
            .map(|value| ((value - self.offset) * inverse).clamp(0.0, self.top) + ROUNDER - ROUNDER)
    }

    /// The sums of code, code², error, code × error and error².
    fn moments(self, values: &[[f32; LANES]]) -> [f32; 5] {
        let mut sums = [[0.0; LANES]; 5];
        for values in values {
            let codes = self.codes(values);
            for (lane, (value, code)) in values.iter().zip(codes).enumerate() {
                let error = value - (self.scale * code + self.offset);
                for (sum, term) in
                    sums.iter_mut().zip([code, code * code, error, code * error, error * error])
                {
                    sum[lane] += term;
                }
            }
        }
        sums.map(|lanes| lanes.iter().sum())
    }
}
