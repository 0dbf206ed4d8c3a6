//! Small conveniences for arrays.

use mlx_rs::error::{Exception, Result};
use mlx_rs::{Array, ArrayElement, Dtype, ops};

pub fn scalar(value: f32) -> Array {
    Array::from_f32(value)
}

pub fn vector(values: &[f32]) -> Array {
    Array::from_slice(values, &[values.len() as i32])
}

pub fn indices(values: impl IntoIterator<Item = usize>) -> Array {
    let values: Vec<i32> = values.into_iter().map(|value| value as i32).collect();
    Array::from_slice(&values, &[values.len() as i32])
}

pub fn wide(array: &Array) -> Result<Array> {
    array.as_dtype(Dtype::Float32)
}

pub fn shaped<const N: usize>(array: &Array, shape: [usize; N]) -> Result<Array> {
    array.reshape(&shape.map(|len| len as i32))
}

pub fn zeros<const N: usize>(shape: [usize; N], dtype: Dtype) -> Result<Array> {
    ops::zeros_dtype(&shape.map(|len| len as i32), dtype)
}

pub fn len(array: &Array, axis: usize) -> usize {
    array.shape()[axis] as usize
}

pub fn join(pieces: &[Array], axis: i32) -> Result<Array> {
    ops::concatenate(pieces, axis)
}

/// Waits for an array of `T`, and copies it out.
pub fn read<T: ArrayElement + Clone>(array: &Array) -> Result<Vec<T>> {
    array.to_vec_exact().map_err(|cause| Exception::custom(cause.to_string()))
}
