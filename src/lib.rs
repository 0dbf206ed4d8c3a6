//! Runs open language models on your own hardware.
//!
//! ```no_run
//! use emelex::{Emelex, generation::GenerationRequest, model::ModelRef};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let emelex = Emelex::builder().build()?;
//! let models = emelex.models()?;
//! let installed = models.resolve(&ModelRef::parse("mlx-community/Qwen3.5-4B-4bit")?)?;
//! let model = models.load(&installed, &Default::default())?;
//! let reply = model.generate(GenerationRequest::text("Hello")).await?;
//! println!("{}", reply.text);
//! # Ok(())
//! # }
//! ```

pub mod agent;
pub mod bench;
mod builder;
pub mod config;
pub mod device;
mod error;
pub mod generation;
pub mod memory;
pub mod model;
pub mod server;
pub mod workflows;

pub use builder::{Emelex, EmelexBuilder};
pub use error::{Error, Result};
/// Derives the JSON Schema that [`model::Model::extract`] needs.
pub use schemars;

/// The types that [`model::Models`] uses to talk to the Hugging Face Hub.
pub mod hub {
    pub use emelex_models::{
        DEFAULT_ENDPOINT, HubCredentials, HubError, HubSearch, Presence, Progress, Quantity,
        RemoteModel, Requirement, SearchPage, Skipped, TokenSource,
    };
}
