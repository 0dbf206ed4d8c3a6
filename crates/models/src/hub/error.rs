use std::time::Duration;

/// Why the Hub did not give what was asked for.
///
/// No message holds a token, a URL or the body of a response, any of which may carry a secret.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the variants")]
pub enum HubError {
    #[error(
        "the Hub endpoint must be an http:// or https:// address without a user name, query or fragment"
    )]
    InvalidEndpoint,
    #[error("the Hub token must be one word of printable ASCII")]
    InvalidToken,
    #[error(
        "the token would travel to {0} unencrypted; use an https:// endpoint, or set HF_TOKEN to nothing"
    )]
    UnencryptedToken(String),
    #[error(
        "the Hub has no public repository {0}; check the name, or run `emelex hub auth login` if it is private"
    )]
    Missing(String),
    #[error(
        "the Hub has no repository {0} that your token can read; check the name and the token's permissions"
    )]
    MissingForToken(String),
    #[error("{0} has no such commit; leave out `@COMMIT` to get the latest")]
    MissingRevision(String),
    #[error(
        "{0} is gated; accept its licence on its Hub page, then run `emelex hub auth login` with a token of that account"
    )]
    GatedNeedsToken(String),
    #[error(
        "{0} is gated and your token has no access; accept its licence on its Hub page, and let the token read gated repositories"
    )]
    GatedNeedsLicence(String),
    #[error(
        "the Hub rejected the token; give a valid one to `emelex hub auth login` or in HF_TOKEN, or set that to nothing to go without"
    )]
    TokenRejected,
    #[error(
        "the Hub refused access to {0} (HTTP 403); check the name, the token's permissions and any mirror or proxy"
    )]
    Forbidden(String),
    #[error("the Hub is limiting requests; try again {}, or run `emelex hub auth login` for a higher limit",
        .0.map_or("later".into(), |wait| format!("in {} s", wait.as_secs())))]
    RateLimited(Option<Duration>),
    #[error("this Hub endpoint offers no search; name a model to `emelex hub download` instead")]
    NoSearch,
    #[error("the Hub does not know that cursor; give the one that the same search printed")]
    InvalidCursor,
    #[error("the Hub answered HTTP {0}; try again later")]
    Status(u16),
    #[error("the connection to {host} failed: {cause}; run the command again to resume")]
    Transport { host: String, cause: String },
    #[error("the Hub's answer is unusable: {0}; check HF_ENDPOINT and any proxy")]
    Protocol(String),
    #[error(
        "{0} did not arrive with the size and hash that the Hub lists; check any mirror or proxy, and try again"
    )]
    Corrupt(String),
}

impl HubError {
    /// Whether the same request may yet succeed.
    pub(super) fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::RateLimited(_)
                | Self::Transport { .. }
                | Self::Corrupt(_)
                | Self::Status(408 | 500..)
        )
    }
}
