//! Runs a plan on an NVIDIA card of compute capability 8.0 or higher.
//!
//! NVIDIA's libraries are loaded at run time, and the kernels in `kernels/` are compiled then for the
//! formats and shapes that a model has. Weights stay quantized in device memory and are multiplied in
//! `bf16`; keys and values are `f16`; everything else is `f32`.

mod abi;
mod batch;
mod driver;
mod kernel;
mod model;
mod pack;
mod program;
mod state;
mod threads;

use std::path::PathBuf;
use std::sync::Arc;

use abi::Ptr;
use driver::Device;
use emelex_plan::{Backend, Limits, Plan, Program, Result};
use kernel::{Hardware, Kernel};
use model::{Arena, Model};
use program::CudaProgram;

/// The CUDA backend, on one card.
#[derive(Clone)]
pub struct Cuda {
    device: Arc<Device>,
    ordinal: usize,
}

impl Cuda {
    /// The cards that `CUDA_VISIBLE_DEVICES` leaves to this process. It is none without NVIDIA's
    /// driver, and an error if the driver is there but does not start.
    pub fn count() -> Result<usize> {
        Device::count()
    }

    /// Opens a card, or says why it cannot be used. Compiled kernels are kept in `cache`.
    pub fn new(ordinal: usize, cache: Option<PathBuf>) -> Result<Self> {
        Ok(Self { device: Arc::new(Device::open(ordinal, cache)?), ordinal })
    }

    /// The bytes of the card's memory.
    pub fn total_memory(&self) -> Result<u64> {
        Ok(self.device.memory()?.1)
    }

    /// The bytes a second that the card's memory is rated for, if it says.
    pub fn bandwidth(&self) -> Option<f64> {
        Some(self.device.bandwidth).filter(|rate| *rate > 0.0)
    }

    /// Whether cuBLASLt was found. Without it everything works, and long prompts take longer.
    pub fn has_blas(&self) -> bool {
        self.device.hardware.has_blas
    }

    /// Compiles the kernels of many plans at once, which uses the cores better than one at a time.
    pub fn prepare(&self, plans: &[Plan], limits: &Limits) -> Result<()> {
        self.device.load(&kernels_of(plans, limits, self.device.hardware)?)
    }

    fn arena_bytes(&self, plan: &Plan, limits: &Limits) -> Result<usize> {
        let mut arena = dry_arena();
        Model::new(plan, limits, self.device.hardware, &mut arena).map(|_| arena.bytes)
    }
}

/// An arena with no memory behind it. Its addresses are not null, which would mean "none".
fn dry_arena() -> Arena {
    Arena::new(Ptr::new(256))
}

fn kernels_of(plans: &[Plan], limits: &Limits, hardware: Hardware) -> Result<Vec<Kernel>> {
    let models = plans.iter().map(|plan| Model::new(plan, limits, hardware, &mut dry_arena()));
    Ok(model::usual_kernels(&models.collect::<Result<Vec<_>>>()?))
}

impl Backend for Cuda {
    fn describe(&self) -> String {
        format!(
            "cuda:{} ({}, sm_{})",
            self.ordinal, self.device.name, self.device.hardware.architecture
        )
    }

    fn available_memory(&self) -> Result<u64> {
        Ok(self.device.memory()?.0)
    }

    fn resident_bytes(&self, plan: &Plan, limits: &Limits) -> u64 {
        /// Kernels, graphs and cuBLASLt's own memory.
        const DRIVER_BYTES: u64 = 256 << 20;
        // A plan that cannot be laid out is refused by name when it is compiled.
        DRIVER_BYTES
            + self
                .arena_bytes(plan, limits)
                .map_or_else(|_| plan.footprint().weights, |bytes| bytes as u64)
    }

    fn compile(&self, plan: &Plan, limits: &Limits) -> Result<Box<dyn Program>> {
        Ok(Box::new(CudaProgram::new(&self.device, plan, limits, self.arena_bytes(plan, limits)?)?))
    }
}

#[cfg(test)]
mod tests;
