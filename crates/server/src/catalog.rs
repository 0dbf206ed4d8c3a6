//! Where the server gets its models.

use std::time::SystemTime;

use emelex_engine::{Engine, Request};

/// The installed models. Any method but [`Catalog::apply_defaults`] may block.
pub trait Catalog: Send + Sync + 'static {
    /// The models that clients may name.
    fn list(&self) -> Result<Vec<Entry>, CatalogError>;

    /// Finds the model that a request means, and gives its name and then its exact id.
    fn resolve(&self, name: Option<&str>) -> Result<(String, String), CatalogError>;

    /// Loads a model by its id, leaving alone the `promised` bytes that others may still take.
    fn load(&self, id: &str, promised: u64) -> Result<Box<dyn Loaded>, CatalogError>;

    /// Whether the device is about to run out of memory.
    fn is_short_of_memory(&self) -> bool;

    /// Fills in what a request leaves to the user's settings.
    fn apply_defaults(&self, request: Request) -> Request;
}

/// A model in memory. Dropping it unloads it, which may block.
pub trait Loaded: Send + Sync {
    /// Runs its requests.
    fn engine(&self) -> &Engine;

    /// The bytes that its sequences may grow to.
    fn state_budget(&self) -> u64;
}

/// A model that can be loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// What clients call it.
    pub name: String,
    /// The id that [`Catalog::resolve`] gives for it.
    pub id: String,
    /// When it was installed.
    pub installed: SystemTime,
    /// The context that it would get if it were loaded now.
    pub context: usize,
}

/// Why a catalog could not give a model.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CatalogError {
    /// No installed model has the name.
    #[error("{0}")]
    Unknown(String),
    /// The model would need more memory.
    #[error("{0}")]
    NoRoom(String),
    /// The store or the device failed.
    #[error("{0}")]
    Failed(String),
}
