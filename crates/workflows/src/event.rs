//! What a run reports as it goes.

use std::path::PathBuf;
use std::sync::Arc;

use emelex_jobs::{Job, Outcome};
use serde::Serialize;

use crate::{Check, Checkpoint, Kind, LeftOut, Status, Summary};

/// Takes events, from more than one thread.
pub type Observer = Arc<dyn Fn(Event) + Send + Sync>;

/// Something that happened in a run.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "the variants explain their fields")]
pub enum Event {
    /// The run owns the workspace. Its prompts and logs go to `folder`.
    RunStarted { kind: Kind, id: String, folder: PathBuf, is_resumed: bool },
    /// The user's uncommitted work is in a private ref, unless all of it was left out.
    WorkSaved { reference: Option<String>, left_out: Vec<LeftOut> },
    /// A package's skills are in use.
    PackageChosen { package: String, reason: String },
    /// The supervisor has moved on to planning, auditing or reporting.
    Stage { name: String },
    /// A plan, new or edited, is in force.
    PlanReady { path: PathBuf, tasks: Vec<String> },
    /// A check can no longer change, nor can its scripts.
    CheckFixed { task: String, check: Check },
    /// The agent is about to take a turn.
    IterationStarted { task: String, iteration: u32, of: u32 },
    /// A job has started, or its state has changed.
    Job {
        id: String,
        name: String,
        task: String,
        slurm_id: Option<u64>,
        pid: Option<u32>,
        log: Option<String>,
        #[serde(flatten)]
        outcome: Outcome,
    },
    /// No task can go on until a job ends or a pause is over.
    Waiting { jobs: usize },
    /// A check was run.
    Checked { task: String, command: String, passed: bool, output: String },
    /// A task is over.
    TaskEnded { task: String, status: Status, reason: String },
    /// What the run changed has been committed.
    Checkpoint(Checkpoint),
    /// Something that the user should know, though the run goes on.
    Warning { message: String },
    /// The last event of a run that was not stopped.
    RunEnded(Summary),
    /// Part of a turn.
    #[serde(untagged)]
    Agent(emelex_agent::Event),
}

impl Event {
    pub(crate) fn warning(message: impl ToString) -> Self {
        Self::Warning { message: message.to_string() }
    }
}

impl From<&Job> for Event {
    fn from(job: &Job) -> Self {
        Self::Job {
            id: job.id.to_string(),
            name: job.name().into(),
            task: job.owner.task.clone(),
            slurm_id: job.slurm_id(),
            pid: job.pid(),
            log: job.log(),
            outcome: job.outcome.clone(),
        }
    }
}
