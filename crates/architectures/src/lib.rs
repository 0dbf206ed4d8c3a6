//! Model families: a config and tensor names in, a plan out.
//!
//! Each family is one file under `families/`, written on the builders in `layers/`. A family asks
//! for tensors by their `transformers` names; `weights/` finds them in whatever layout the
//! checkpoint has, or makes them from a seed.

mod config;
mod error;
mod families;
mod gguf;
mod layers;
mod model;
mod shapes;
mod weights;

pub use error::{Error, Result};
pub use model::Model;
pub use shapes::{SHAPES, shape_config};
