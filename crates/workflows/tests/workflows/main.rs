//! Whole runs with a scripted model, real jobs and real Git. The rigs add the sandbox and SLURM.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

mod checkpoints;
mod loops;
mod packages;
mod plans;
mod rig;
