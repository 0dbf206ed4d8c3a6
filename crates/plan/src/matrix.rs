//! Weight matrices, described up front and read on demand.

use std::fmt;
use std::io;
use std::sync::Arc;

use bytes::Bytes;

use crate::format::{Codes, RowBytes};
use crate::{Error, Format, Result};

/// The stored bytes of a matrix, row after row. A format leaves the planes that it lacks empty.
#[derive(Clone, Debug, Default)]
pub struct Planes {
    /// The numbers, codes or blocks.
    pub data: Bytes,
    /// Scales that are stored apart from the codes.
    pub scales: Bytes,
    /// Offsets that are stored apart from the codes.
    pub offsets: Bytes,
}

/// Where a matrix's bytes come from.
pub trait Source: Send + Sync {
    /// Maps or makes the bytes. Dropping them gives the memory back.
    fn open(&self) -> io::Result<Planes>;
}

impl Source for Planes {
    fn open(&self) -> io::Result<Planes> {
        Ok(self.clone())
    }
}

/// Rows of a stored matrix. Cloning one copies no weight.
#[derive(Clone)]
pub struct Matrix {
    source: Arc<dyn Source>,
    format: Format,
    stored_rows: usize,
    cols: usize,
    view: View,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum View {
    Range { start: usize, len: usize },
    Picked(Arc<[usize]>),
}

/// An open [`Matrix`].
#[derive(Clone, Debug)]
pub struct Rows {
    matrix: Matrix,
    planes: Planes,
    row_bytes: [usize; 3],
}

impl Matrix {
    /// Describes `rows × cols` weights without reading them.
    pub fn new(rows: usize, cols: usize, format: Format, source: Arc<dyn Source>) -> Result<Self> {
        format.check(cols)?;
        if rows == 0 || cols == 0 {
            return Err(Error::Inconsistent(format!("a matrix is {rows} by {cols}")));
        }
        Ok(Self {
            source,
            format,
            stored_rows: rows,
            cols,
            view: View::Range { start: 0, len: rows },
        })
    }

    /// The number of outputs.
    pub fn rows(&self) -> usize {
        match &self.view {
            View::Range { len, .. } => *len,
            View::Picked(rows) => rows.len(),
        }
    }

    /// The number of inputs.
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// How the weights are stored.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The stored size of these rows.
    pub fn bytes(&self) -> u64 {
        self.rows() as u64 * self.format.row_bytes(self.cols).iter().sum::<usize>() as u64
    }

    /// A key that is equal for clones of one matrix, such as a tied embedding and head.
    pub fn identity(&self) -> impl Eq + std::hash::Hash + use<> {
        (Arc::as_ptr(&self.source).addr(), self.view.clone())
    }

    /// A view of the given rows, in the given order.
    pub fn select(&self, rows: impl IntoIterator<Item = usize>) -> Result<Self> {
        let stored = rows.into_iter().map(|row| (row < self.rows()).then(|| self.stored_row(row)));
        let view = match stored.collect::<Option<Vec<_>>>() {
            Some(rows) if rows.is_empty() => {
                return Err(Error::Inconsistent("a view has no rows".into()));
            }
            Some(rows) if rows.windows(2).all(|pair| pair[0] + 1 == pair[1]) => {
                View::Range { start: rows[0], len: rows.len() }
            }
            Some(rows) => View::Picked(rows.into()),
            None => return Err(Error::Inconsistent(format!("a view passes the end of {self:?}"))),
        };
        Ok(Self { view, ..self.clone() })
    }

    /// Makes the rows readable.
    pub fn open(&self) -> Result<Rows> {
        let planes = self.source.open()?;
        let row_bytes = self.format.row_bytes(self.cols);
        let found = [planes.data.len(), planes.scales.len(), planes.offsets.len()];
        let expected = row_bytes.map(|bytes| bytes * self.stored_rows);
        if found != expected {
            return Err(Error::Inconsistent(format!(
                "{self:?} is stored in {found:?} bytes instead of {expected:?}"
            )));
        }
        Ok(Rows { matrix: self.clone(), planes, row_bytes })
    }

    fn stored_row(&self, row: usize) -> usize {
        match &self.view {
            View::Range { start, .. } => start + row,
            View::Picked(rows) => rows[row],
        }
    }
}

impl fmt::Debug for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a {} by {} matrix of {}", self.rows(), self.cols, self.format)
    }
}

impl Rows {
    /// The matrix that was opened.
    pub fn matrix(&self) -> &Matrix {
        &self.matrix
    }

    /// One row as it is stored.
    pub fn bytes(&self, row: usize) -> RowBytes<'_> {
        let row = self.matrix.stored_row(row);
        let [data, scales, offsets] = self.row_bytes.map(|len| row * len..(row + 1) * len);
        RowBytes {
            data: &self.planes.data[data],
            scales: &self.planes.scales[scales],
            offsets: &self.planes.offsets[offsets],
        }
    }

    /// Writes the exact values of one row into `values`, which has one place for each column.
    pub fn decode(&self, row: usize, values: &mut [f32]) {
        self.matrix.format.decode(self.bytes(row), values);
    }

    /// Unpacks one row of a format that has a [`Scheme`](crate::format::Scheme).
    pub fn unpack(&self, row: usize, codes: &mut Codes) {
        self.matrix.format.unpack(self.bytes(row), codes);
    }
}
