//! Why a request was refused, in terms that every API can spell.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use emelex_engine::Error as EngineError;
use emelex_prompt::Error as PromptError;

use crate::CatalogError;

/// Messages quote what the client sent, which may be megabytes.
const MAX_MESSAGE_BYTES: usize = 2000;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub(crate) struct Error {
    pub kind: Kind,
    pub message: String,
    /// The request's field that is at fault.
    pub field: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Invalid,
    Overflow,
    Unauthorized,
    UnknownModel,
    UnknownRoute,
    WrongMethod,
    TooSlow,
    TooLarge,
    QueueFull,
    Unavailable,
    Internal,
}

impl Error {
    pub fn new(kind: Kind, message: impl ToString) -> Self {
        let mut message = message.to_string();
        if message.len() > MAX_MESSAGE_BYTES {
            message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
            message.push('…');
        }
        Self { kind, message, field: None }
    }

    pub fn invalid(field: &str, problem: impl std::fmt::Display) -> Self {
        Self {
            field: Some(field.into()),
            ..Self::new(Kind::Invalid, format!("{field}: {problem}"))
        }
    }

    /// Clients of the Anthropic API know an overflow by these words, and read the counts from them.
    pub fn overflow(size: String, context: usize) -> Self {
        let advice = "the context must hold the reply too, so shorten or compact the conversation";
        Self::new(
            Kind::Overflow,
            format!("prompt is too long: {size} > {context} maximum; {advice}"),
        )
    }

    pub fn shutting_down() -> Self {
        Self::new(Kind::Unavailable, "the server is shutting down; try again when it is back")
    }
}

impl Kind {
    pub fn status(self) -> StatusCode {
        match self {
            Self::Invalid | Self::Overflow => StatusCode::BAD_REQUEST,
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::UnknownModel | Self::UnknownRoute => StatusCode::NOT_FOUND,
            Self::WrongMethod => StatusCode::METHOD_NOT_ALLOWED,
            Self::TooSlow => StatusCode::REQUEST_TIMEOUT,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::QueueFull => StatusCode::TOO_MANY_REQUESTS,
            Self::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Self::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}

/// The router's outermost layer writes the body, since it knows which API was called.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let mut response = self.kind.status().into_response();
        response.extensions_mut().insert(self);
        response
    }
}

impl From<EngineError> for Error {
    fn from(error: EngineError) -> Self {
        let kind = match error {
            EngineError::ContextOverflow { prompt, context } => {
                return Self::overflow(format!("{prompt} tokens"), context);
            }
            EngineError::Invalid(_) | EngineError::Prompt(_) => Kind::Invalid,
            EngineError::QueueFull { .. } => Kind::QueueFull,
            EngineError::Stopped => Kind::Unavailable,
            _ => Kind::Internal,
        };
        Self::new(kind, error)
    }
}

impl From<PromptError> for Error {
    fn from(error: PromptError) -> Self {
        EngineError::from(error).into()
    }
}

impl From<CatalogError> for Error {
    fn from(error: CatalogError) -> Self {
        match error {
            CatalogError::Unknown(_) => {
                Self { field: Some("model".into()), ..Self::new(Kind::UnknownModel, error) }
            }
            CatalogError::NoRoom(_) | CatalogError::Failed(_) => Self::new(Kind::Internal, error),
        }
    }
}

/// Runs slow work off the thread that serves connections. A panic fails only this request.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|cause| Error::from(EngineError::Internal(cause.to_string())))?
}
