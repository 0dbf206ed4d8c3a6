//! Finds the toolkit's libraries where the dynamic loader does not look.

use std::path::PathBuf;

/// The major versions of CUDA that the kernels are written for, newest first.
const VERSIONS: [u32; 2] = [13, 12];

/// Loads `lib<name>.so` from a usual toolkit folder, after which it is found by name.
pub fn preload(name: &str) -> bool {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"]
        .into_iter()
        .filter_map(std::env::var_os)
        .map(PathBuf::from);
    let roots = named
        .chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from))
        .filter(|root| root.is_absolute());
    let folders = roots.flat_map(|root| [root.join("lib64"), root.join("lib")]);
    let mut files = folders
        .flat_map(|folder| VERSIONS.map(|version| folder.join(format!("lib{name}.so.{version}"))));
    // SAFETY: loading runs the library's initialisers, as finding it on the loader's path would.
    files.any(|file| unsafe { libloading::Library::new(file) }.map(std::mem::forget).is_ok())
}
