//! One card: its context, its properties and its loaded kernels.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUfunction_attribute::*;
use cudarc::driver::sys::{self, CUresult};
use emelex_plan::{Error, Result};

use super::{Compiler, check, explain};
use crate::kernel::{Hardware, Kernel, Key};
use crate::threads::try_each;

pub struct Device {
    pub name: String,
    pub hardware: Hardware,
    /// In bytes a second, or zero if unknown.
    pub bandwidth: f64,
    pub(super) pool: sys::CUmemoryPool,
    handle: sys::CUdevice,
    context: sys::CUcontext,
    compiler: Compiler,
    loaded: Mutex<HashMap<Key, (sys::CUmodule, sys::CUfunction)>>,
}

// SAFETY: the driver's handles may be used from any thread that has bound the context.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// The cards that this process may use. It is an error if there is one that the driver cannot reach.
    pub fn count() -> Result<usize> {
        let mut count = 0;
        // SAFETY: loading the library only runs its initialisers, and the calls write one integer.
        unsafe {
            if !sys::is_culib_present() {
                return Ok(0);
            }
            match sys::cuInit(0) {
                CUresult::CUDA_SUCCESS => {
                    check(sys::cuDeviceGetCount(&raw mut count), "being counted")?
                }
                CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => {}
                status => {
                    return Err(Error::Unsupported(format!(
                        "the NVIDIA driver did not start: {}; check it with `nvidia-smi`",
                        explain(status)
                    )));
                }
            }
        }
        Ok(count as usize)
    }

    pub fn open(ordinal: usize, cache: Option<PathBuf>) -> Result<Self> {
        let count = Self::count()?;
        if ordinal >= count {
            return Err(Error::Unsupported(format!(
                "there is no NVIDIA card number {ordinal}: {count} can be seen; check the driver with `nvidia-smi`, and CUDA_VISIBLE_DEVICES"
            )));
        }
        let (mut handle, mut driver, mut name) = (0, 0, [0_u8; 256]);
        // SAFETY: each call writes to the variables that it is given, within their sizes.
        unsafe {
            check(sys::cuDeviceGet(&raw mut handle, ordinal as i32), "opening")?;
            check(sys::cuDriverGetVersion(&raw mut driver), "opening")?;
            check(
                sys::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, handle),
                "opening",
            )?;
        }
        let name =
            CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the call writes one integer.
            check(unsafe { sys::cuDeviceGetAttribute(&raw mut value, which, handle) }, "opening")
                .map(|()| value as usize)
        };
        let (major, minor) = (
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        );
        if major < 8 {
            return Err(Error::Unsupported(format!(
                "{name} has compute capability {major}.{minor}, and 8.0 (Ampere) is the least that works"
            )));
        }
        let compiler = Compiler::new(cache)?;
        if driver / 1000 < compiler.version.0 {
            let (driver, toolkit) = (driver / 1000, compiler.version.0);
            return Err(Error::Unsupported(format!(
                "the NVIDIA driver is for CUDA {driver} but the toolkit is CUDA {toolkit}; update the driver"
            )));
        }
        let hardware = Hardware {
            architecture: (10 * major + minor) as u32,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            // Graphs keep overlapping launches since CUDA 12.3. Later cards keep to the plain path,
            // as the fast one has not been tried on them.
            is_hopper: major == 9 && driver >= 12030,
            has_blas: super::blas::is_present(),
        };
        let [kilohertz, bits] =
            [CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH]
                .map(|which| attribute(which).unwrap_or(0) as f64);
        // The bus moves data on both edges of its clock.
        let bandwidth = 2e3 * kilohertz * bits / 8.0;
        let (mut context, mut pool, mut keep_all) = (null_mut(), null_mut(), u64::MAX);
        // SAFETY: each call writes a handle to its variable, and the threshold is a `u64`.
        unsafe {
            check(sys::cuDevicePrimaryCtxRetain(&raw mut context, handle), "opening")?;
            check(
                sys::cuDeviceGetDefaultMemPool(&raw mut pool, handle),
                "opening its memory pool",
            )?;
            let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            check(
                sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut keep_all).cast()),
                "opening its memory pool",
            )?;
        }
        Ok(Self {
            name,
            hardware,
            bandwidth,
            pool,
            handle,
            context,
            compiler,
            loaded: Mutex::default(),
        })
    }

    /// Makes the calling thread's driver calls go to this card.
    pub(super) fn bind(&self) -> Result<()> {
        // SAFETY: the context lives as long as `self`.
        check(unsafe { sys::cuCtxSetCurrent(self.context) }, "being selected")
    }

    /// The free and the total bytes of its memory.
    pub fn memory(&self) -> Result<(u64, u64)> {
        self.bind()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pool lives as long as the card, and the second call writes two integers.
        unsafe {
            check(sys::cuMemPoolTrimTo(self.pool, 0), "freeing memory")?;
            check(sys::cuMemGetInfo_v2(&raw mut free, &raw mut total), "reporting its memory")?;
        }
        Ok((free as u64, total as u64))
    }

    /// Loads kernels ahead of their first launch, compiling on all cores.
    pub fn load(&self, kernels: &[Kernel]) -> Result<()> {
        try_each(kernels, |kernel| self.function(kernel).map(drop))
    }

    pub(super) fn function(&self, kernel: &Kernel) -> Result<sys::CUfunction> {
        let loaded = || self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, function)) = loaded().get(&kernel.key()) {
            return Ok(*function);
        }
        let binary = self.compiler.binary(kernel, &self.hardware)?;
        let entry = CString::new(kernel.entry()).unwrap_or_default();
        let (mut module, mut function, mut static_bytes) = (null_mut(), null_mut(), 0);
        self.bind()?;
        // SAFETY: the image is NVRTC's own output, and each call writes to the variable that it is given.
        unsafe {
            check(
                sys::cuModuleLoadData(&raw mut module, binary.as_ptr().cast()),
                "loading a kernel",
            )?;
            check(
                sys::cuModuleGetFunction(&raw mut function, module, entry.as_ptr()),
                "loading a kernel",
            )?;
            check(
                sys::cuFuncGetAttribute(
                    &raw mut static_bytes,
                    CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                    function,
                ),
                "loading a kernel",
            )?;
            let dynamic_bytes = self.hardware.shared_bytes as i32 - static_bytes;
            check(
                sys::cuFuncSetAttribute(
                    function,
                    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    dynamic_bytes,
                ),
                "loading a kernel",
            )?;
        }
        Ok(loaded().entry(kernel.key()).or_insert((module, function)).1)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let _ = self.bind();
        // SAFETY: every stream holds the device, so nothing can still launch these kernels.
        unsafe {
            for (module, _) in
                self.loaded.get_mut().unwrap_or_else(PoisonError::into_inner).values()
            {
                let _ = sys::cuModuleUnload(*module);
            }
            let _ = sys::cuDevicePrimaryCtxRelease_v2(self.handle);
        }
    }
}
