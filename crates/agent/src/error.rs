/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of the caller's own.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a turn ended without an answer. A tool's failure is none of these: the model is told of it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the variants")]
pub enum Error {
    #[error("the turn was cancelled")]
    Cancelled,
    #[error("{message}")]
    ContextOverflow { message: String, context: Option<usize> },
    #[error("the model made {0} replies without finishing; tell it to go on, or raise max_turns")]
    TooManySteps(usize),
    #[error("the model kept repeating itself and was stopped; rephrase the request, or split it")]
    Repeating,
    #[error("the model wrote an empty summary; try again, or start a new conversation")]
    EmptySummary,
    #[error("{0}")]
    Endpoint(String),
    #[error("the MCP server `{name}` cannot be used: {cause}")]
    Mcp { name: String, cause: String },
    #[error("{0}")]
    Model(BoxError),
    #[error("the conversation could not be saved: {0}")]
    Journal(BoxError),
}
