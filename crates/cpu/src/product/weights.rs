//! All of a plan's packed matrices, in one block of memory.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use emelex_plan::{Linear, Matrix, Result, Rows, Vector};

use super::layout::{Layout, Panels};
use super::pack::pack;
use crate::memory::Buffer;
use crate::pool::Pool;

/// The bytes that one task packs.
const PIECE: usize = 2 << 20;

/// A projection whose matrix has a place in [`Weights`].
#[derive(Clone, Debug)]
pub struct Packed {
    pub layout: Layout,
    pub bias: Option<Vector>,
    offset: usize,
}

/// Gives matrices their places, before any is read.
#[derive(Default)]
pub struct Placement {
    matrices: Vec<Matrix>,
    bytes: usize,
}

pub struct Weights(Buffer);

impl Placement {
    pub fn place(&mut self, linear: &Linear) -> Packed {
        let packed = Packed {
            layout: Layout::of(&linear.weight),
            bias: linear.bias.clone(),
            offset: self.bytes,
        };
        self.matrices.push(linear.weight.clone());
        self.bytes += packed.layout.bytes();
        packed
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Reads and packs every matrix. Each is open only while its pieces are being packed.
    pub fn load(&self, pool: &mut Pool) -> Result<Weights> {
        let mut buffer = Buffer::new(self.bytes)?;
        let mut rest = buffer.get_mut::<u8>();
        let mut pieces = Vec::new();
        for matrix in &self.matrices {
            let layout = Layout::of(matrix);
            let own;
            (own, rest) = rest.split_at_mut(layout.bytes());
            let (panels, open) = (PIECE.div_ceil(layout.panel_bytes), Arc::new(Mutex::new(None)));
            let chunks = own.chunks_mut(panels * layout.panel_bytes).enumerate();
            pieces.extend(
                chunks.map(|(index, target)| (matrix, Arc::clone(&open), index * panels, target)),
            );
        }
        // The output head is last and largest: mapped first, it adds nothing to the peak.
        pieces.reverse();
        let failure = OnceLock::new();
        pool.for_each(pieces, self.bytes, |(matrix, open, first, target), _| {
            if failure.get().is_none() {
                match open_once(matrix, &open) {
                    Ok(rows) => pack(&rows, &Layout::of(matrix), first, target),
                    Err(error) => _ = failure.set(error),
                }
            }
        });
        failure.into_inner().map_or(Ok(Weights(buffer)), Err)
    }
}

fn open_once(matrix: &Matrix, open: &Mutex<Option<Rows>>) -> Result<Rows> {
    let mut open = open.lock().unwrap_or_else(PoisonError::into_inner);
    let rows = open.take().map_or_else(|| matrix.open(), Ok)?;
    Ok(open.insert(rows).clone())
}

impl Weights {
    pub fn panels<'a>(&'a self, packed: &'a Packed) -> Panels<'a> {
        Panels {
            layout: &packed.layout,
            bytes: &self.0.get()[packed.offset..][..packed.layout.bytes()],
        }
    }
}
