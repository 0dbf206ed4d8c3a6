//! Asking before a call runs. An answer holds for that call alone.

use async_trait::async_trait;
use ring::digest::{SHA256, digest};
use serde::Serialize;

/// A command or an address must be shown whole, in at most this many characters.
pub(crate) const WHOLE_PREVIEW_CHARS: usize = 2048;
const PREVIEW_CHARS: usize = 32_768;

/// A call that waits for approval.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ApprovalRequest {
    /// The call's id.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// Why it needs approval.
    pub reason: String,
    /// What it will do. The model wrote this text, so it may hold control characters.
    pub preview: String,
    /// Whether the preview is a unified diff.
    pub is_diff: bool,
}

/// An answer to an [`ApprovalRequest`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    /// Run it.
    Approve,
    /// Do not run it, and tell the model why.
    Deny(String),
}

/// Decides on calls that need approval. Cancelling the turn drops the future.
#[async_trait]
pub trait Approver: Send + Sync {
    /// Decides on one call.
    async fn approve(&self, request: &ApprovalRequest) -> Decision;

    /// Whether it may ever say yes. If not, previews leave out what needs approval to be read.
    fn can_approve(&self) -> bool {
        true
    }
}

/// Approves every call.
#[derive(Clone, Copy, Debug)]
pub struct ApproveAll;

/// Denies every call that needs approval.
#[derive(Clone, Copy, Debug)]
pub struct DenyAll;

#[async_trait]
impl Approver for ApproveAll {
    async fn approve(&self, _: &ApprovalRequest) -> Decision {
        Decision::Approve
    }
}

#[async_trait]
impl Approver for DenyAll {
    async fn approve(&self, _: &ApprovalRequest) -> Decision {
        Decision::Deny("it needs approval, and nobody is there to give it".into())
    }

    fn can_approve(&self) -> bool {
        false
    }
}

#[async_trait]
impl<F: Fn(&ApprovalRequest) -> Decision + Send + Sync> Approver for F {
    async fn approve(&self, request: &ApprovalRequest) -> Decision {
        self(request)
    }
}

/// Keeps both ends of a long preview, and identifies the whole by its hash.
pub(crate) fn bounded(preview: String) -> String {
    let chars = preview.chars().count();
    if chars <= PREVIEW_CHARS {
        return preview;
    }
    let head: String = preview.chars().take(PREVIEW_CHARS / 2).collect();
    let tail: String = preview.chars().skip(chars - PREVIEW_CHARS / 2).collect();
    let (omitted, hash) = (chars - PREVIEW_CHARS, hex::encode(digest(&SHA256, preview.as_bytes())));
    format!("{head}\n[{omitted} characters are not shown; SHA-256 of the whole: {hash}]\n{tail}")
}
