//! What the endpoint and the web tools share.

use std::error::Error;
use std::time::Duration;

use reqwest::{Client, ClientBuilder, Response, redirect};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// A client that keeps no cookies and follows no redirect by itself.
pub fn client() -> ClientBuilder {
    // This fails only if a provider has been chosen already, which serves as well.
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but builds anywhere with a C compiler alone"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Client::builder()
        .user_agent(concat!("emelex/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .referer(false)
        .connect_timeout(CONNECT_TIMEOUT)
}

/// The body up to `limit` bytes, and whether that is all of it.
pub async fn body(mut response: Response, limit: usize) -> reqwest::Result<(Vec<u8>, bool)> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend(chunk);
        if body.len() > limit {
            body.truncate(limit);
            return Ok((body, false));
        }
    }
    Ok((body, true))
}

/// The deepest cause, which says what went wrong and quotes no address.
pub fn cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let chain = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    chain.last().map(ToString::to_string).unwrap_or_default()
}
