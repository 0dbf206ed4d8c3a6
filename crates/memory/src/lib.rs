//! Sessions, Summaries, Knowledge and their job queue, in SQLite.
//!
//! A [`Memory`] is one database, which any number of processes on any number of hosts may share.
//! One process at a time has an [`OwnedSession`], which is the journal of its agent.

mod database;
mod error;
mod jobs;
mod knowledge;
mod lease;
mod maintenance;
mod mount;
mod sessions;
mod time;

pub use database::Memory;
pub use error::{Error, Result};
pub use jobs::{Job, JobKind, WorkReport};
pub use knowledge::{Knowledge, KnowledgeVersion};
pub use maintenance::Status;
pub use sessions::{CallRecord, CallState, OwnedSession, SessionInfo, SessionRecord};
pub use time::Time;
