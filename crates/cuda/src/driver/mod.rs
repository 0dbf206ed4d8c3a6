//! Safe handles to NVIDIA's libraries, which are loaded at run time. All calls to them are here.
#![expect(unsafe_code, reason = "calls into C libraries")]

mod blas;
mod compiler;
mod device;
mod libraries;
mod memory;
mod stream;

pub use compiler::Compiler;
use cudarc::driver::sys::{self, CUresult};
pub use device::Device;
use emelex_plan::{Error, Result};
pub use memory::{Allocation, Pinned};
pub use stream::{Event, Graph, Stream};

/// Turns a driver call's status into a result. `doing` completes "failed while".
fn check(status: CUresult, doing: &str) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    Err(Error::Device(format!(
        "the NVIDIA card failed while {doing}: {}; check it with `nvidia-smi` and `emelex doctor`",
        explain(status)
    )))
}

fn explain(status: CUresult) -> String {
    let mut text = std::ptr::null();
    // SAFETY: the driver points `text` at a static string, or says that it has none.
    unsafe {
        match sys::cuGetErrorString(status, &raw mut text) {
            CUresult::CUDA_SUCCESS => std::ffi::CStr::from_ptr(text).to_string_lossy().into(),
            _ => format!("error {}", status as u32),
        }
    }
}
