//! Jobs that go through SLURM.

mod commands;
mod options;
mod status;
mod submit;
mod watch;

pub use commands::{Scheduler, drop_job_variables};
pub use options::{Options, Source};
pub use submit::submit;
pub use watch::Watch;
