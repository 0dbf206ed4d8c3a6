//! Serves engines through the OpenAI and Anthropic APIs.
//!
//! Each API turns its request into one `Ask`, and writes its answer from one `Reply`, so wire
//! formats are known to `api` alone. Models come from a [`Catalog`], which hides the store and the
//! device.

mod answer;
mod api;
mod ask;
mod body;
mod catalog;
mod error;
mod key;
mod metrics;
mod pool;
mod reply;
mod routes;
mod server;

pub use catalog::{Catalog, CatalogError, Entry, Loaded};
pub use key::{ApiKey, KeyError};
pub use server::{Notice, Server, Settings};
