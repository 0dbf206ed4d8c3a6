//! The binary and the library as their users meet them, on tiny checkpoints and a loopback Hub.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

mod agent;
mod bench;
mod chat;
mod config;
mod crashes;
mod generate;
mod gguf;
mod hub;
mod hub_auth;
mod hub_search;
mod hub_transfers;
mod library;
mod memory;
mod serve;
mod store;
mod store_upkeep;
mod support;
mod system;
mod terminal;
mod workflows;
