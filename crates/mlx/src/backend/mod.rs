//! The backend itself.

mod arrays;
mod attention;
mod experts;
mod functions;
#[cfg(feature = "metal")]
mod metal;
mod model;
mod program;
mod raw;
mod recurrence;
mod recurrent;
mod sampling;
mod state;
#[cfg(test)]
mod tests;
mod weights;

use emelex_plan::{Backend, Error, Limits, Op, Plan, Program, Result, host};
use mlx_rs::error::Exception;
use mlx_rs::{Device, Stream, memory};
use program::MlxProgram;

use crate::HAS_METAL;

/// Freed buffers that MLX may keep for reuse.
const CACHE_BYTES: usize = 512 << 20;

pub struct Mlx {
    /// What Metal recommends that one process use.
    working_set: Option<usize>,
}

/// Whatever went wrong inside MLX. A step may have changed states in place by then, so it is fatal.
fn failed(cause: Exception) -> Error {
    Error::Device(format!("MLX failed: {}", cause.what()))
}

impl Mlx {
    pub fn new() -> Result<Self> {
        let unusable = |cause: Exception| {
            Error::Unsupported(format!(
                "MLX cannot start: {}; if mlx.metallib is missing, put it beside this program or install again",
                cause.what()
            ))
        };
        // This comes first because it also stops MLX from ending the process on an error.
        memory::set_cache_limit(CACHE_BYTES).map_err(unusable)?;
        let device = if HAS_METAL { Device::gpu() } else { Device::cpu() };
        Stream::try_default_on_device(&device).map_err(unusable)?;
        let working_set = raw::device_size(c"max_recommended_working_set_size");
        // Before macOS 15 nothing can be wired, which only costs speed.
        let _ = working_set.map(memory::set_wired_limit);
        Ok(Self { working_set })
    }
}

impl Backend for Mlx {
    fn describe(&self) -> String {
        if HAS_METAL { "mlx (Metal)" } else { "mlx (cpu)" }.into()
    }

    fn available_memory(&self) -> Result<u64> {
        let Some(working_set) = self.working_set else { return Ok(host::available_memory()) };
        Ok(working_set.saturating_sub(memory::active_memory().map_err(failed)?) as u64)
    }

    fn resident_bytes(&self, plan: &Plan, limits: &Limits) -> u64 {
        let step = |node: &emelex_plan::Node| match &node.op {
            Op::Attention(op) => attention::scratch_bytes(plan, op, limits),
            _ => 0,
        };
        let logits = plan.width(plan.output());
        let widths = plan.nodes().iter().map(|node| node.width);
        let hidden = widths.filter(|&width| width != logits).max().unwrap_or(0);
        // Some values of a layer are alive at once, and sampling makes a few copies of the logits.
        let floats = 8 * hidden * limits.step_tokens + 4 * logits * limits.step_outputs;
        let scratch = 4 * floats + plan.nodes().iter().map(step).max().unwrap_or(0);
        weights::resident_bytes(plan) + (scratch + CACHE_BYTES) as u64
    }

    fn compile(&self, plan: &Plan, limits: &Limits) -> Result<Box<dyn Program>> {
        Ok(Box::new(MlxProgram::new(plan, limits)?))
    }
}

/// `mlx-rs` seeds its generator, which nothing here uses, from this function of macOS.
#[cfg(not(target_vendor = "apple"))]
#[expect(unsafe_code, reason = "no other library on Linux has this symbol")]
#[unsafe(no_mangle)]
extern "C" fn mach_approximate_time() -> u64 {
    0
}
