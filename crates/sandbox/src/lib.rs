//! Confines what an unattended agent runs.
//!
//! A [`Sandbox`] is one set of rules, which bubblewrap enforces on Linux and Seatbelt on macOS, and
//! which in-process tools ask through [`Sandbox::access`]. A [`Folder`] lets the supervisor use files
//! where the agent may have planted links.

mod folder;
mod launch;
pub mod process;
mod rules;
mod seatbelt;

pub use folder::Folder;
pub use launch::{Lifetime, Unavailable};
pub use rules::{Access, Mode, Sandbox};
