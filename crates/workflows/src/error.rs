use std::io;
use std::path::PathBuf;

use emelex_agent::BoxError;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a workflow could not start or go on. A task that fails is none of these.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the variants")]
pub enum Error {
    #[error("the run was stopped; its jobs go on, and the same command continues it")]
    Cancelled,
    #[error("there is no file `{0}`; check its name, or write the request as a sentence")]
    NoSuchFile(String),
    #[error("cannot read {name}: {problem}")]
    Source { name: String, problem: String },
    #[error("{} is not in a Git repository, which checkpoints need; pass --init-git to make one", .0.display())]
    NoRepository(PathBuf),
    #[error("{} has appeared since an earlier run, and an agent may have made it; remove it or, if it is yours, remove {}", git.display(), mark.display())]
    NewRepository { git: PathBuf, mark: PathBuf },
    #[error("git failed: {0}")]
    Git(String),
    #[error("an agent must not have all of {} to write in; run from a project's own folder", .0.display())]
    WideWorkspace(PathBuf),
    #[error("another run owns this repository ({0}); wait for it, or stop it first")]
    Busy(String),
    #[error(
        "this request has no plan yet, so there is nothing to report; run it without --report-only"
    )]
    NothingToReport,
    #[error(
        "the model wrote no valid plan ({0}); try a stronger model, or a more definite request"
    )]
    NoPlan(String),
    #[error("{0}")]
    Package(String),
    #[error("{0}")]
    Provider(BoxError),
    #[error(transparent)]
    Agent(emelex_agent::Error),
    #[error(transparent)]
    Sandbox(#[from] emelex_sandbox::Unavailable),
    #[error(transparent)]
    Jobs(#[from] emelex_jobs::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<emelex_agent::Error> for Error {
    fn from(error: emelex_agent::Error) -> Self {
        match error {
            emelex_agent::Error::Cancelled => Self::Cancelled,
            error => Self::Agent(error),
        }
    }
}
