//! Holds every family to the oracles' logits, and every layout to its rules.

#![expect(clippy::unwrap_used, reason = "a failure in a test's helper is the test's failure")]

mod compare;
mod configs;
mod fixture;
mod heads;
mod layouts;
mod parity;
mod rigs;
