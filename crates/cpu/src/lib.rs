//! Runs a plan on the processor.
//!
//! Compiling packs every projection into panels of sixteen rows, at the bit width of its file.
//! Quantized weights meet activations rounded to bytes; unquantized ones meet floats.

mod attention;
mod compile;
mod experts;
mod isa;
mod limits;
mod machine;
mod memory;
mod pool;
mod product;
mod recurrent;
mod rows;
mod simd;
mod state;
mod tile;
mod values;

use compile::{Action, Schedule};
use emelex_plan::host::{self, HostProgram};
use emelex_plan::{Backend, Error, Limits, Plan, Program, Result};
pub use isa::Isa;
use isa::OnSimd;
pub use limits::HardwareLimits;
use machine::CpuMachine;
use product::Placement;
use simd::Simd;

/// More threads than this are refused as a mistake.
const MAX_THREADS: usize = 1024;

/// The CPU backend.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    isa: Isa,
    threads: usize,
}

impl Cpu {
    /// Uses the fastest instruction set. See [`Cpu::with_isa`] for `threads`.
    pub fn new(threads: Option<usize>) -> Result<Self> {
        Self::with_isa(Isa::available()[0], threads)
    }

    /// By default there is one thread for each physical core, within the process's affinity mask
    /// and CPU quota.
    pub fn with_isa(isa: Isa, threads: Option<usize>) -> Result<Self> {
        isa.check()?;
        let threads = threads.unwrap_or_else(|| {
            let allowed = std::thread::available_parallelism().map_or(1, usize::from);
            allowed
                .min(sysinfo::System::physical_core_count().unwrap_or(allowed))
                .clamp(1, MAX_THREADS)
        });
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::Unsupported(format!(
                "cannot run on {threads} threads; choose from 1 to {MAX_THREADS}"
            )));
        }
        Ok(Self { isa, threads })
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// The threads in use.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Times memory and arithmetic. It takes about a second and a gigabyte.
    pub fn measure_limits(&self) -> Result<HardwareLimits> {
        self.isa.dispatch(limits::Measure { threads: self.threads })?
    }
}

impl Backend for Cpu {
    fn describe(&self) -> String {
        format!(
            "cpu ({}, {} thread{})",
            self.isa,
            self.threads,
            if self.threads == 1 { "" } else { "s" }
        )
    }

    fn available_memory(&self) -> Result<u64> {
        Ok(host::available_memory())
    }

    fn resident_bytes(&self, plan: &Plan, limits: &Limits) -> u64 {
        /// One huge page of working memory.
        const THREAD_BYTES: usize = 2 << 20;
        let mut placement = Placement::default();
        let schedule = Schedule::new(plan, limits, &mut placement);
        let values: usize = schedule.slots.list.iter().map(values::bytes).sum();
        let scratch = schedule.steps.iter().map(|step| match &step.action {
            Action::Mix(mixture) => 2 * mixture.scratch_bytes(limits.step_tokens),
            Action::Project(projections) => 4 * limits.step_tokens * projections[0].0.layout.cols,
            _ => 0,
        });
        (placement.bytes() + values + scratch.max().unwrap_or(0) + self.threads * THREAD_BYTES)
            as u64
    }

    fn compile(&self, plan: &Plan, limits: &Limits) -> Result<Box<dyn Program>> {
        self.isa.dispatch(Compile { threads: self.threads, plan, limits })?
    }
}

struct Compile<'a> {
    threads: usize,
    plan: &'a Plan,
    limits: &'a Limits,
}

impl OnSimd for Compile<'_> {
    type Output = Result<Box<dyn Program>>;

    fn call<S: Simd>(self, s: S) -> Self::Output {
        let machine = CpuMachine::new(s, self.threads, self.plan, self.limits)?;
        Ok(Box::new(HostProgram::new(machine, self.plan, self.limits)))
    }
}

#[cfg(test)]
mod tests;
