//! What MLX has and `mlx-rs` does not wrap.
#![expect(unsafe_code, reason = "calls into mlx-c")]

use std::ffi::{CStr, c_int};
use std::ops::Range;

use mlx_rs::error::{Exception, Result};
use mlx_rs::{Array, Dtype, Stream};
use mlx_sys::{mlx_array, mlx_optional_dtype, mlx_optional_int, mlx_stream};

/// Makes an array with a function of mlx-c, whose arguments lie between the result and the stream.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        checked(stringify!($function), |result, stream| {
            // SAFETY: every handle and slice is borrowed for the call, and MLX checks their shapes.
            unsafe { mlx_sys::$function(result, $($argument,)* stream) }
        })
    };
}

const NONE: mlx_array = mlx_array { ctx: std::ptr::null_mut() };

fn checked(name: &str, call: impl FnOnce(*mut mlx_array, mlx_stream) -> c_int) -> Result<Array> {
    let (mut result, stream) = (NONE, Stream::thread_local_or_default());
    match call(&raw mut result, stream.as_ptr()) {
        // SAFETY: the handle is new, so the array is its only owner.
        0 => Ok(unsafe { Array::from_ptr(result) }),
        _ => Err(Exception::custom(format!("{name} refused its arguments"))),
    }
}

/// A copy of little-endian `bytes`.
pub fn from_bytes(bytes: &[u8], shape: &[i32], dtype: Dtype) -> Result<Array> {
    let size = match dtype {
        Dtype::Uint8 => 1,
        Dtype::Float16 | Dtype::Bfloat16 => 2,
        Dtype::Uint32 | Dtype::Float32 => 4,
        _ => unreachable!("nothing is stored as {dtype:?}"),
    };
    let expected = shape.iter().fold(size, |bytes, &len| bytes * len as usize);
    assert!(bytes.len() == expected && bytes.as_ptr().addr().is_multiple_of(size));
    // SAFETY: the bytes have the array's size and alignment, and are copied before this returns.
    let array = unsafe { Array::from_raw_data(bytes.as_ptr().cast(), shape, dtype) };
    if array.as_ptr().ctx.is_null() {
        return Err(Exception::custom(format!("it could not allocate {expected} bytes")));
    }
    Ok(array)
}

/// The starts, ends and strides that take `range` of one axis and all of the others.
fn bounds(array: &Array, axis: usize, range: Range<usize>) -> [Vec<c_int>; 3] {
    let (mut starts, mut ends) = (vec![0; array.ndim()], array.shape().to_vec());
    (starts[axis], ends[axis]) = (range.start as c_int, range.end as c_int);
    [starts, ends, vec![1; array.ndim()]]
}

/// A view of `range` along one axis.
pub fn slice(array: &Array, axis: usize, range: Range<usize>) -> Result<Array> {
    if range == (0..array.shape()[axis] as usize) {
        return Ok(array.clone());
    }
    let ([starts, ends, strides], n) = (bounds(array, axis, range), array.ndim());
    call!(mlx_slice(array.as_ptr(), starts.as_ptr(), n, ends.as_ptr(), n, strides.as_ptr(), n))
}

/// `array` with `part` from `start` along one axis. It is done in place if nothing else holds `array`.
pub fn overwrite(array: &Array, axis: usize, start: usize, part: &Array) -> Result<Array> {
    let range = start..start + part.shape()[axis] as usize;
    let ([starts, ends, strides], n) = (bounds(array, axis, range), array.ndim());
    let (array, part) = (array.as_ptr(), part.as_ptr());
    call!(mlx_slice_update(array, part, starts.as_ptr(), n, ends.as_ptr(), n, strides.as_ptr(), n))
}

pub fn xor(left: &Array, right: &Array) -> Result<Array> {
    call!(mlx_bitwise_xor(left.as_ptr(), right.as_ptr()))
}

pub fn shift_right(left: &Array, right: &Array) -> Result<Array> {
    call!(mlx_right_shift(left.as_ptr(), right.as_ptr()))
}

/// Quantized weights in any of MLX's modes; `mlx-rs` knows only the affine one.
#[derive(Clone)]
pub struct Quantized {
    pub codes: Array,
    pub scales: Array,
    pub offsets: Option<Array>,
    pub coding: Coding,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Coding {
    pub mode: &'static CStr,
    pub bits: usize,
    pub group: usize,
}

impl Quantized {
    fn handles(&self) -> ([mlx_array; 3], [mlx_optional_int; 2]) {
        let offsets = self.offsets.as_ref().map_or(NONE, Array::as_ptr);
        let sizes = [self.coding.group, self.coding.bits]
            .map(|size| mlx_optional_int { value: size as c_int, has_value: true });
        ([self.codes.as_ptr(), self.scales.as_ptr(), offsets], sizes)
    }

    /// `input` times the transpose of the matrix, or of the stacked matrices that `picks` names.
    pub fn multiply(&self, input: &Array, picks: Option<(&Array, bool)>) -> Result<Array> {
        let ([codes, scales, offsets], [group, bits]) = self.handles();
        let (x, mode) = (input.as_ptr(), self.coding.mode.as_ptr());
        let Some((picks, sorted)) = picks.map(|(picks, sorted)| (picks.as_ptr(), sorted)) else {
            return call!(mlx_quantized_matmul(x, codes, scales, offsets, true, group, bits, mode));
        };
        call!(mlx_gather_qmm(
            x, codes, scales, offsets, NONE, picks, true, group, bits, mode, sorted
        ))
    }

    pub fn widen(&self, dtype: Dtype) -> Result<Array> {
        let ([codes, scales, offsets], [group, bits]) = self.handles();
        let dtype = mlx_optional_dtype { value: dtype.into(), has_value: true };
        let mode = self.coding.mode.as_ptr();
        call!(mlx_dequantize(codes, scales, offsets, group, bits, mode, NONE, dtype))
    }
}

/// A number that MLX knows about its default device.
pub fn device_size(key: &CStr) -> Option<usize> {
    let mut size = 0;
    // SAFETY: each call writes to the variable that it is given, and each handle is freed once.
    unsafe {
        let (mut device, mut info) = (mlx_sys::mlx_device_new(), mlx_sys::mlx_device_info_new());
        let is_known = mlx_sys::mlx_get_default_device(&raw mut device) == 0
            && mlx_sys::mlx_device_info_get(&raw mut info, device) == 0
            && mlx_sys::mlx_device_info_get_size(&raw mut size, info, key.as_ptr()) == 0;
        mlx_sys::mlx_device_info_free(info);
        mlx_sys::mlx_device_free(device);
        is_known.then_some(size)
    }
}
