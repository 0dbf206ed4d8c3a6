//! Matrices that are copied into order when they are opened.

use std::io;
use std::sync::Arc;

use emelex_plan::{Format, Matrix, Planes, Source};

use crate::{Error, Result};

/// Rows `first`, `first + 2` and so on. A view would keep an index of every row of every expert.
pub(super) fn every_second_row(matrix: Matrix, first: usize) -> Result<Matrix> {
    Ok(Matrix::new(
        matrix.rows() / 2,
        matrix.cols(),
        matrix.format(),
        Arc::new(EverySecondRow { matrix, first }),
    )?)
}

pub(super) fn transposed(matrix: Matrix) -> Result<Matrix> {
    let Format::Dense(float) = matrix.format() else {
        return Err(Error::Unsupported(format!(
            "{matrix:?} is stored input first, which only unquantized weights may be"
        )));
    };
    Ok(Matrix::new(
        matrix.cols(),
        matrix.rows(),
        matrix.format(),
        Arc::new(Transposed { matrix, size: float.size() }),
    )?)
}

struct EverySecondRow {
    matrix: Matrix,
    first: usize,
}

impl Source for EverySecondRow {
    fn open(&self) -> io::Result<Planes> {
        let rows = self.matrix.open().map_err(io::Error::other)?;
        let picked: Vec<_> =
            (self.first..self.matrix.rows()).step_by(2).map(|row| rows.bytes(row)).collect();
        let [data, scales, offsets] = [0, 1, 2].map(|plane| {
            let pieces: Vec<_> =
                picked.iter().map(|row| [row.data, row.scales, row.offsets][plane]).collect();
            pieces.concat().into()
        });
        Ok(Planes { data, scales, offsets })
    }
}

struct Transposed {
    matrix: Matrix,
    size: usize,
}

impl Source for Transposed {
    fn open(&self) -> io::Result<Planes> {
        let rows = self.matrix.open().map_err(io::Error::other)?;
        let stored: Vec<_> = (0..self.matrix.rows()).map(|row| rows.bytes(row).data).collect();
        let mut data = Vec::with_capacity(self.matrix.bytes() as usize);
        for column in 0..self.matrix.cols() {
            stored
                .iter()
                .for_each(|row| data.extend_from_slice(&row[column * self.size..][..self.size]));
        }
        Ok(Planes { data: data.into(), ..Planes::default() })
    }
}
