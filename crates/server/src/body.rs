//! Reads request bodies, within limits of size and time.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use futures_util::StreamExt;
use tokio::time::timeout;

use crate::error::{Error, Kind, Result};

const MAX_MEBIBYTES: usize = 16;
const PATIENCE: Duration = Duration::from_secs(60);
const LINGER: Duration = Duration::from_secs(5);

pub(crate) async fn read(body: Body) -> Result<Vec<u8>> {
    let declared = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    let late = |_| Error::new(Kind::TooSlow, "the request's body stopped coming; send it again");
    while declared.max(bytes.len()) <= MAX_MEBIBYTES << 20 {
        match timeout(PATIENCE, chunks.next()).await.map_err(late)? {
            Some(Ok(chunk)) => bytes.extend_from_slice(&chunk),
            Some(Err(cause)) => return Err(Error::new(Kind::Invalid, cause)),
            None => return Ok(bytes),
        }
    }
    discard(Body::from_stream(chunks));
    let problem = format!("the request is larger than {MAX_MEBIBYTES} MiB; shorten it");
    Err(Error::new(Kind::TooLarge, problem))
}

/// Lets a refused client finish sending, or it would see a reset connection and not the reason.
pub(crate) fn discard(body: Body) {
    let mut chunks = body.into_data_stream();
    tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = chunks.next().await {} }));
}
