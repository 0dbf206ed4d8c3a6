use std::io;
use std::path::{Path, PathBuf};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a checkpoint could not be read or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The system refused a read or a write.
    #[error("cannot use {}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A file does not follow its format.
    #[error("{} is damaged: {reason}; download or convert it again", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The files do not add up to one model.
    #[error("{0}")]
    Incomplete(String),
    /// A tensor is absent, or disagrees with the config.
    #[error(
        "tensor {name:?} {problem}; the weights and the config do not belong together, so download or convert the model again"
    )]
    Tensor {
        /// Its stored name.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// The checkpoint is sound, but holds something that Emelex cannot run.
    #[error("{0}")]
    Unsupported(String),
    /// A matrix could not be described or read.
    #[error(transparent)]
    Plan(#[from] emelex_plan::Error),
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }

    pub(crate) fn damaged(path: &Path, reason: impl ToString) -> Self {
        Self::Damaged { path: path.into(), reason: reason.to_string() }
    }

    pub(crate) fn tensor(name: &str, problem: impl Into<String>) -> Self {
        Self::Tensor { name: name.into(), problem: problem.into() }
    }

    pub(crate) fn truncated(path: &Path, found: u64, expected: u64) -> Self {
        Self::damaged(path, format!("it is cut short, at {found} of {expected} bytes"))
    }
}
