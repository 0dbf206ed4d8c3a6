//! Schedules requests over a compiled plan: requests in, events out.
//!
//! An [`Engine`] owns a [`Program`](emelex_plan::Program) on its own thread. Each [`Request`] gives
//! a [`Generation`], whose [`Event`]s can be read from async or blocking code.

mod cache;
mod engine;
mod error;
mod event;
mod generation;
mod job;
mod output;
mod request;
mod sampler;
mod scheduler;
mod sequence;
mod settings;
mod speculation;
mod worker;

pub use engine::Engine;
pub use error::{Error, Result};
pub use event::{Candidate, Completion, Drafts, Event, FinishReason, Logprobs, Timings, Usage};
pub use generation::{Canceller, Generation, Reply};
pub use request::{Options, Prompt, Request};
pub use settings::{DiskCache, Settings};
pub use speculation::Head;
