//! The operations that a model is made of, and the contract for running them.
//!
//! An architecture builds a [`Plan`]; a [`Backend`] compiles it into a [`Program`]; the engine
//! feeds that program steps. Nothing here knows about files or model families.

mod backend;
pub mod conformance;
mod error;
pub mod format;
mod formulas;
mod head;
pub mod host;
pub mod lowering;
mod matrix;
mod memory;
mod op;
mod plan;
mod reference;
mod sampling;
mod shapes;
mod step;

pub use backend::{Backend, Entry, Feed, Limits, Output, Program, StateId, Want};
pub use error::{Error, Result};
pub use format::{Float, Format};
pub use formulas::position_scale;
pub use head::DraftHead;
pub use matrix::{Matrix, Planes, Rows, Source};
pub use op::*;
pub use plan::{Features, Footprint, Node, Plan, PlanBuilder};
pub use reference::Reference;
pub use sampling::Sampling;
pub use step::{Sequence, Sequences};
