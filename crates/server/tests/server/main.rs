//! The real server on loopback, in front of models whose replies are scripted.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

mod chat;
mod clients;
mod lifetime;
mod messages;
mod model;
mod refusals;
mod responses;
mod rig;
#[path = "../../../prompt/tests/prompt/vocabulary.rs"]
mod vocabulary;
