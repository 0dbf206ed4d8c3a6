//! The engine through its public interface, on scripted programs and on the reference backend.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]

mod agreement;
mod disk;
mod faults;
mod head;
mod replies;
mod rig;
mod speculation;
#[path = "../../../prompt/tests/prompt/vocabulary.rs"]
mod vocabulary;
