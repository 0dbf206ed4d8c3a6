//! Supervises an agent through long scientific work.
//!
//! A [`Workflow`] gives a [`Provider`]'s agent one turn after another in a sandbox, starts and waits
//! for its jobs, and believes that a task is done only when its checks pass. It reports [`Event`]s,
//! and knows no terminal. Its true state lives in the home, so it can be stopped at any point.

mod assistant;
mod checks;
mod desk;
mod digest;
mod error;
mod event;
mod git;
mod lease;
mod memory;
pub mod packages;
mod plan;
mod planning;
mod prompts;
pub mod provider;
mod report;
mod run;
mod site;
mod source;
mod state;
mod tags;
mod workflow;

pub use assistant::Assistant;
pub use checks::{Author, Check};
pub use error::{Error, Result};
pub use event::{Event, Observer};
pub use git::{Checkpoint, LeftOut, Repository};
pub use plan::{Plan, Task};
pub use provider::Provider;
pub use site::{Confinement, Site};
pub use source::Source;
pub use state::{Status, Workspace};
pub use workflow::{Kind, Stage, Summary, Workflow};
