//! Lays out all that a model keeps on the device in one allocation.

use std::collections::HashMap;

use emelex_plan::{Matrix, Result};

use crate::abi::{Ptr, Tensor};
use crate::driver::Allocation;
use crate::pack::{pack, packed_bytes, tile_bytes};
use crate::threads::try_each;

/// The bytes that are packed and copied at a time.
const PIECE: usize = 8 << 20;

/// Hands out addresses from `base` on. With any base it tells the size, before memory exists.
pub struct Arena {
    base: Ptr<u8>,
    pub bytes: usize,
    matrices: Vec<(Ptr<u8>, Matrix)>,
    vectors: Vec<(Ptr<u8>, Vec<f32>)>,
    scratch: HashMap<(&'static str, usize, usize), Ptr<u8>>,
}

impl Arena {
    pub fn new(base: Ptr<u8>) -> Self {
        Self { base, bytes: 0, matrices: Vec::new(), vectors: Vec::new(), scratch: HashMap::new() }
    }

    /// Zeroed memory.
    pub fn take(&mut self, bytes: usize) -> Ptr<u8> {
        let start = self.base.offset(self.bytes);
        self.bytes += bytes.next_multiple_of(256);
        start
    }

    pub fn tensor(&mut self, rows: usize, width: usize, is_bf16: bool) -> Tensor {
        Tensor::new(
            self.take(rows * Tensor::new(Ptr::NULL, width, is_bf16).row_bytes()),
            width,
            is_bf16,
        )
    }

    /// Working memory, shared by all the steps that ask for the same.
    pub fn scratch<T>(&mut self, name: &'static str, count: usize) -> Ptr<T> {
        self.shared((name, count, 0), count * size_of::<T>()).cast()
    }

    /// A working tensor. Its width is part of its identity, so that its padding stays zero.
    pub fn scratch_bf16(&mut self, name: &'static str, rows: usize, width: usize) -> Tensor {
        Tensor::new(
            self.shared(
                (name, rows, width),
                rows * Tensor::new(Ptr::NULL, width, true).row_bytes(),
            ),
            width,
            true,
        )
    }

    fn shared(&mut self, key: (&'static str, usize, usize), bytes: usize) -> Ptr<u8> {
        let start = self.scratch.get(&key).copied().unwrap_or_else(|| self.take(bytes));
        *self.scratch.entry(key).or_insert(start)
    }

    /// Constants, padded with zeros to a multiple of 64. None give a null pointer.
    pub fn vector(&mut self, values: Option<&[f32]>) -> Ptr<f32> {
        let Some(values) = values else { return Ptr::NULL };
        let start = self.take(4 * values.len());
        self.vectors.push((start, values.to_vec()));
        start.cast()
    }

    /// A matrix, which is stored once however often it is used.
    pub fn matrix(&mut self, matrix: &Matrix) -> Ptr<u8> {
        let known = self.matrices.iter().find(|(_, known)| {
            known.rows() == matrix.rows() && known.identity() == matrix.identity()
        });
        known.map(|(start, _)| *start).unwrap_or_else(|| self.stack(&[matrix]))
    }

    /// Matrices of one shape and format, one straight after the other.
    pub fn stack(&mut self, matrices: &[&Matrix]) -> Ptr<u8> {
        let each = packed_bytes(matrices[0]);
        let start = self.take(each * matrices.len());
        self.matrices.extend(
            matrices
                .iter()
                .enumerate()
                .map(|(index, &matrix)| (start.offset(index * each), matrix.clone())),
        );
        start
    }

    /// Reads, packs and copies all weights into `memory`, which is at the base and zeroed.
    pub fn upload(mut self, memory: &Allocation) -> Result<()> {
        self.vectors
            .iter()
            .try_for_each(|(at, values)| memory.write(*at, bytemuck::cast_slice(values)))?;
        self.matrices.sort_by_key(|(_, matrix)| std::cmp::Reverse(packed_bytes(matrix)));
        try_each(&self.matrices, |(at, matrix)| {
            let (rows, tile_bytes, total) =
                (matrix.open()?, tile_bytes(matrix), packed_bytes(matrix));
            let piece_bytes = PIECE.next_multiple_of(tile_bytes);
            let mut piece = Vec::new();
            (0..total).step_by(piece_bytes).try_for_each(|offset| {
                piece.clear();
                piece.resize(piece_bytes.min(total - offset) / 4, 0);
                pack(&rows, offset / tile_bytes, &mut piece);
                memory.write(at.offset(offset), bytemuck::cast_slice(&piece))
            })
        })
    }
}
