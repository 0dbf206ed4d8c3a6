//! Compiles kernels with NVRTC, and keeps the results on disk.

use std::ffi::{CStr, CString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::PathBuf;

use cudarc::nvrtc::{result, sys};
use emelex_plan::{Error, Result};

use crate::kernel::{Hardware, Kernel};

pub struct Compiler {
    /// NVRTC's major and minor version.
    pub version: (i32, i32),
    cache: Option<PathBuf>,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Compiler {
    pub fn new(cache: Option<PathBuf>) -> Result<Self> {
        let mut version = (0, 0);
        // SAFETY: loading the library only runs its initialisers, and the call writes two integers.
        unsafe {
            if sys::is_culib_present() || super::libraries::preload("nvrtc") {
                let _ = sys::nvrtcVersion(&raw mut version.0, &raw mut version.1);
            }
        }
        if version.0 < 12 {
            return Err(Error::Unsupported(
                "NVRTC 12 or newer (libnvrtc.so) was not found; install the CUDA toolkit or load its module, and set CUDA_HOME to its folder".into(),
            ));
        }
        Ok(Self { version, cache })
    }

    /// The kernel's machine code. A cache entry that is missing, damaged or unwritable only costs time.
    pub fn binary(&self, kernel: &Kernel, hardware: &Hardware) -> Result<Vec<u8>> {
        let text = kernel.text(hardware.is_hopper);
        let suffix = if hardware.is_hopper { "a" } else { "" };
        let architecture = &format!("sm_{}{suffix}", hardware.architecture);
        let Some(folder) = &self.cache else { return compile(kernel, text, architecture) };
        let path = folder.join(format!(
            "{}-{:016x}",
            kernel.entry(),
            hash((&text, architecture, self.version))
        ));
        if let Ok(stored) = std::fs::read(&path)
            && let Some((binary, checksum)) = stored.split_last_chunk()
            && hash(binary) == u64::from_le_bytes(*checksum)
        {
            return Ok(binary.to_vec());
        }
        let binary = compile(kernel, text, architecture)?;
        let _ = std::fs::create_dir_all(folder).and_then(|()| {
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&[&binary[..], &hash(&binary[..]).to_le_bytes()].concat())?;
            Ok(file.persist(path)?)
        });
        Ok(binary)
    }
}

fn compile(kernel: &Kernel, text: String, architecture: &str) -> Result<Vec<u8>> {
    let failed = |cause: &dyn std::fmt::Display| {
        Error::Unsupported(format!(
            "NVRTC could not compile {} for {architecture}; a newer CUDA toolkit may: {cause}",
            kernel.file()
        ))
    };
    let text = CString::new(text).map_err(|error| failed(&error))?;
    let program = result::create_program(&text, None).map_err(|error| failed(&error))?;
    let options = [
        format!("--gpu-architecture={architecture}"),
        "--std=c++17".into(),
        "--device-as-default-execution-space".into(),
    ];
    // SAFETY: the program is alive until it is destroyed here, and each buffer has the size that NVRTC gave.
    unsafe {
        let binary = result::compile_program(program, &options).and_then(|()| {
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &raw mut size).result()?;
            let mut binary = vec![0_u8; size];
            sys::nvrtcGetCUBIN(program, binary.as_mut_ptr().cast()).result().map(|()| binary)
        });
        let log = result::get_program_log(program).unwrap_or_default();
        let _ = result::destroy_program(program);
        binary.map_err(|_| {
            failed(
                &CStr::from_bytes_until_nul(bytemuck::cast_slice(&log))
                    .unwrap_or_default()
                    .to_string_lossy(),
            )
        })
    }
}
