use std::io;
use std::path::PathBuf;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a job could not be started, found or cancelled.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the variants")]
pub enum Error {
    #[error("{}:{line}: {}{problem}", path.display(), if field.is_empty() { String::new() } else { format!("`{field}`: ") })]
    BadFile { path: PathBuf, line: usize, field: String, problem: String },
    #[error("{} was written by a newer Emelex and is left untouched; upgrade to use it", .0.display())]
    Newer(PathBuf),
    #[error("the job was not started: {0}")]
    Refused(String),
    #[error("there is no job {0}; `emelex jobs list` shows this workspace's jobs")]
    Unknown(String),
    #[error(
        "{0} is not on PATH; run this on a node that can submit SLURM jobs, or without an HPC profile"
    )]
    NoSlurm(&'static str),
    #[error("the scheduler did not answer: {0}")]
    Scheduler(String),
    #[error("the job runs on {0}; cancel it from there")]
    OtherHost(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}
