use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a request was refused or failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The prompt leaves no room in the context.
    #[error(
        "the prompt has {prompt} tokens, and the context holds {context} with the reply; shorten the prompt or raise the context size"
    )]
    ContextOverflow {
        /// The tokens of the prompt.
        prompt: usize,
        /// The tokens that one sequence may hold.
        context: usize,
    },
    /// Too many requests are waiting. The same request may succeed later.
    #[error("{limit} requests are already waiting for the model; try again later")]
    QueueFull {
        /// How many may wait.
        limit: usize,
    },
    /// Something in the request or the settings is out of range.
    #[error("{0}")]
    Invalid(String),
    /// The prompt could not be encoded.
    #[error(transparent)]
    Prompt(#[from] emelex_prompt::Error),
    /// The logits held NaN or an infinity.
    #[error(
        "the model computed invalid numbers for token {position}; its weights may be damaged, so verify or download them again"
    )]
    InvalidLogits {
        /// The index in the sequence of the token that they were to predict.
        position: usize,
    },
    /// The backend failed.
    #[error(transparent)]
    Program(Arc<emelex_plan::Error>),
    /// A fault in Emelex itself, such as a panic.
    #[error("internal error: {0}; please report this")]
    Internal(String),
    /// The engine was dropped before the request ended.
    #[error("the model was unloaded before the request ended")]
    Stopped,
}

impl From<emelex_plan::Error> for Error {
    fn from(error: emelex_plan::Error) -> Self {
        Self::Program(Arc::new(error))
    }
}

impl Error {
    pub(crate) fn program(&self) -> Option<&emelex_plan::Error> {
        if let Self::Program(error) = self { Some(error) } else { None }
    }
}

/// Runs `work`, and turns a panic in it into an error.
pub(crate) fn contain<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        Err(Error::Internal(message.unwrap_or("a panic").into()))
    })
}
