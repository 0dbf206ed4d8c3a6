//! Large `bf16` products through cuBLASLt.

use std::ffi::c_void;

use cudarc::cublaslt::result::{self, CublasError};
use cudarc::cublaslt::sys::{self, cudaDataType};
use emelex_plan::{Error, Result};

use crate::abi::Tensor;
use crate::kernel::{GEMM_WORKSPACE, Gemm};

/// `CUBLAS_OP_T`.
const TRANSPOSE: i32 = 1;

pub fn is_present() -> bool {
    // SAFETY: loading the library only runs its initialisers.
    (unsafe { sys::is_culib_present() }) || super::libraries::preload("cublasLt")
}

pub struct Blas {
    handle: sys::cublasLtHandle_t,
    operation: sys::cublasLtMatmulDesc_t,
}

/// cuBLASLt counts by columns, so it sees a tensor transposed.
struct Layout(sys::cublasLtMatrixLayout_t);

fn failed(error: CublasError) -> Error {
    Error::Device(format!(
        "cuBLASLt failed with {:?}; check the card with `emelex doctor`",
        error.0
    ))
}

impl Blas {
    pub fn new() -> Result<Self> {
        let operation = result::create_matmul_desc(
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            cudaDataType::CUDA_R_32F,
        )
        .map_err(failed)?;
        let blas = Self { handle: result::create_handle().map_err(failed)?, operation };
        let which = sys::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA;
        // SAFETY: the attribute is an `i32`.
        unsafe {
            result::set_matmul_desc_attribute(
                operation,
                which,
                std::ptr::from_ref(&TRANSPOSE).cast(),
                size_of::<i32>(),
            )
        }
        .map_err(failed)?;
        Ok(blas)
    }

    pub fn multiply(&self, gemm: &Gemm, stream: cudarc::driver::sys::CUstream) -> Result<()> {
        let Gemm { weights, input, addend, output, rows, workspace } = *gemm;
        // The padding of both operands is zeros, and using it keeps the depth aligned.
        let padded = |tensor: Tensor| Tensor { width: tensor.stride, ..tensor };
        let layouts = [
            Layout::new(padded(weights), output.width as usize)?,
            Layout::new(padded(input), rows)?,
            Layout::new(output, rows)?,
        ];
        let (addend, alpha, beta) =
            if addend.data.0 == 0 { (output, 1_f32, 0_f32) } else { (addend, 1.0, 1.0) };
        let address = |tensor: Tensor| tensor.data.0 as *mut c_void;
        // SAFETY: the handles are alive, the scalars are `f32` as described, and the rest is device memory.
        let status = unsafe {
            result::matmul(
                self.handle,
                self.operation,
                (&raw const alpha).cast(),
                (&raw const beta).cast(),
                address(weights),
                layouts[0].0,
                address(input),
                layouts[1].0,
                address(addend),
                layouts[2].0,
                address(output),
                layouts[2].0,
                std::ptr::null(),
                workspace.0 as *mut c_void,
                GEMM_WORKSPACE,
                stream.cast(),
            )
        };
        status.map_err(failed)
    }
}

impl Layout {
    fn new(tensor: Tensor, rows: usize) -> Result<Self> {
        let kind =
            if tensor.is_bf16 == 0 { cudaDataType::CUDA_R_32F } else { cudaDataType::CUDA_R_16BF };
        result::create_matrix_layout(kind, tensor.width as u64, rows as u64, tensor.stride.into())
            .map(Self)
            .map_err(failed)
    }
}

impl Drop for Layout {
    fn drop(&mut self) {
        // SAFETY: the handle is destroyed once.
        let _ = unsafe { result::destroy_matrix_layout(self.0) };
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: each handle is destroyed once.
        let _ = unsafe {
            (result::destroy_matmul_desc(self.operation), result::destroy_handle(self.handle))
        };
    }
}
