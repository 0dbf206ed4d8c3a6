//! Fetches and keeps models.
//!
//! A [`Store`] holds immutable [`Snapshot`]s, which come from the [`Hub`] or from local files. A
//! [`Description`] says what a model is and a [`Fit`] whether it fits, both without reading a weight.

mod capability;
mod digest;
mod error;
mod file_names;
mod fit;
mod hub;
mod inspect;
mod reference;

mod store;

pub use capability::Capability;
pub use error::{Error, Result};
pub use fit::Fit;
pub use hub::{
    DEFAULT_ENDPOINT, DEFAULT_RETRIES, Hub, HubCredentials, HubError, HubSettings, Progress,
    RemoteModel,
};
pub use inspect::{Description, Runnable};
pub use reference::{ModelRef, Selector, SnapshotId};
pub use store::{FileRecord, Listing, Lock, Snapshot, Store, create_private_folder};
