//! The crate through its public interface, on small tokenizers and templates made here.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]

mod codec;
mod conformance;
mod dialects;
mod grammars;
mod replies;
mod templates;
mod vocabulary;
