//! Runs a plan through Apple's MLX: on Metal with the `metal` feature, and on the processor with only
//! `backend`. With neither, this crate builds anywhere and [`open`] says what is missing.
//!
//! Products run in the type of their weights, as in `mlx-lm`. Keys and values have 16 bits, and the
//! residual stream and recurrent states are `f32`.

#[cfg(feature = "backend")]
mod backend;

use emelex_plan::{Backend, Result};

/// Whether this build has the backend.
pub const IS_BUILT: bool = cfg!(feature = "backend");

/// Whether the backend runs on a Mac's GPU.
pub const HAS_METAL: bool = cfg!(feature = "metal");

/// Starts MLX, or says why it cannot be used.
pub fn open() -> Result<Box<dyn Backend>> {
    #[cfg(feature = "backend")]
    return Ok(Box::new(backend::Mlx::new()?));
    #[cfg(not(feature = "backend"))]
    Err(emelex_plan::Error::Unsupported(
        "this build has no MLX; install Emelex on an Apple Silicon Mac".into(),
    ))
}
