//! The loop and the tools, driven by a scripted model.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

mod context;
mod edits;
mod reads;
mod rig;
mod shell;
mod turns;
mod web;
