//! Starts, journals and watches local and SLURM jobs.
//!
//! A job is in the journal before it starts, and outlives the process that started it. Whoever opens
//! the journal next finds out what became of each, and starts none a second time.

mod error;
mod job;
mod journal;
pub mod json;
mod limits;
mod local;
mod profile;
mod request;
mod rerun;
mod slurm;
mod wrapper;

pub use error::{Error, Result};
pub use job::{Job, JobId, Outcome, Owner, State};
pub use journal::{Jobs, Notice, Started, TICK};
pub use profile::Profile;
pub use request::Request;
pub use wrapper::{LOG_FOLDER, quote};
