//! Fetches and keeps models.
//!
//! A [`Store`] holds immutable [`Snapshot`]s, which come from the [`Hub`] or from local files. A
//! [`Description`] says what a model is and a [`Fit`] whether it fits, both without reading a weight.

mod capability;
mod digest;
mod error;
mod file_names;
mod fit;
mod hf_cache;
mod hub;
mod inspect;
mod reference;
mod requirement;
mod store;

pub use capability::Capability;
pub use error::{Error, Result};
pub use fit::Fit;
pub use hub::{
    DEFAULT_ENDPOINT, DEFAULT_RETRIES, Hub, HubCredentials, HubError, HubSearch, HubSettings,
    Progress, RemoteModel, SearchPage, Skipped, TokenSource,
};
pub use inspect::{Description, Runnable};
pub use reference::{ModelRef, Selector, SnapshotId};
pub use requirement::{Quantity, Requirement};
pub use store::{
    FileRecord, Garbage, Leftover, Listing, LoadTest, Lock, Presence, Snapshot, Store,
    create_private_folder,
};
