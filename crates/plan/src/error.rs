use crate::StateId;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a plan could not be built, compiled or run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The shapes or settings of a model contradict each other.
    #[error("the model is inconsistent: {0}")]
    Inconsistent(String),
    /// The backend cannot run something that the plan holds.
    #[error("{0}")]
    Unsupported(String),
    /// A step broke the rules of [`Program::submit`](crate::Program::submit).
    #[error("invalid step: {0}")]
    InvalidStep(String),
    /// The handle was released, or belongs to another program.
    #[error("{0:?} is not a live state")]
    UnknownState(StateId),
    /// The state no longer holds what it would need to go back that far. It is unchanged.
    #[error("a state of {from} tokens cannot go back to {to}")]
    CannotRewind {
        /// The state's length.
        from: usize,
        /// The length asked for.
        to: usize,
    },
    /// The bytes were not exported by this backend for this plan.
    #[error("the saved state does not belong to this model and device")]
    ForeignState,
    /// An allocation failed. The program stays usable.
    #[error(
        "out of memory while allocating {bytes} bytes; use a shorter context or a smaller model"
    )]
    OutOfMemory {
        /// The size of the allocation.
        bytes: u64,
    },
    /// The device failed, and the program must be dropped.
    #[error("{0}")]
    Device(String),
    /// Weights or a saved state could not be read or written.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}
