//! One job's record.

use std::collections::BTreeMap;
use std::fmt;

use emelex_sandbox::process::Identity;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Request;

pub(crate) const VERSION: u32 = 1;

/// A job's number in its workspace, written `j7`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId(pub u32);

/// Who asked for a job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// The run, whose core hours it uses.
    pub run: String,
    /// The task that waits for it.
    pub task: String,
    /// The task's turn, counted from 1.
    pub turn: u32,
}

/// Where a job stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "most are the scheduler's own words")]
pub enum State {
    /// It is in the journal, and not yet known to be anywhere else.
    Starting,
    Queued,
    Running,
    Completed,
    Failed,
    Cancelled,
    TimedOut,
    OutOfMemory,
    NodeFailed,
    Preempted,
    /// The scheduler refused it.
    Rejected,
    /// It is gone, and nothing records how it ended.
    Vanished,
}

/// A state, with what is known of its cause.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// Where the job stands.
    pub state: State,
    /// As a shell gives it: a signal is 128 plus its number.
    pub exit_code: Option<i32>,
    /// More words, or none.
    pub detail: String,
}

/// What the journal holds about a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub(crate) version: u32,
    /// Its number.
    pub id: JobId,
    /// Who asked for it.
    pub owner: Owner,
    /// What was asked for, with the profile's options. A job that was only named in a tag has none.
    pub request: Option<Request>,
    /// Where it stands.
    pub outcome: Outcome,
    /// When it was journalled.
    pub created: Timestamp,
    /// When its end was noticed.
    pub ended: Option<Timestamp>,
    /// Whether it was set to run in the sandbox.
    pub is_confined: bool,
    pub(crate) runner: Runner,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Runner {
    /// The first process leads the others.
    Local {
        processes: Vec<Identity>,
    },
    Slurm(Batch),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Batch {
    /// The name in the scheduler, by which a job is found when its id was never learnt.
    pub tag: String,
    pub id: Option<u64>,
    /// The array's indices, or none.
    pub indices: Vec<u32>,
    /// Kept because the scheduler forgets an array's early tasks before its last ones end.
    pub ended_tasks: BTreeMap<u32, Outcome>,
}

impl State {
    /// Whether the job may still do something.
    pub fn is_live(self) -> bool {
        matches!(self, Self::Starting | Self::Queued | Self::Running)
    }
}

impl Outcome {
    pub(crate) fn exited(code: i32) -> Self {
        let state = if code == 0 { State::Completed } else { State::Failed };
        Self { exit_code: Some(code), ..state.into() }
    }

    pub(crate) fn with_detail(self, detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), ..self }
    }
}

impl From<State> for Outcome {
    fn from(state: State) -> Self {
        Self { state, exit_code: None, detail: String::new() }
    }
}

impl Job {
    /// Whether it may still do something.
    pub fn is_live(&self) -> bool {
        self.outcome.state.is_live()
    }

    /// The name that the agent gave it.
    pub fn name(&self) -> &str {
        self.request.as_ref().map_or("tagged", |request| &request.name)
    }

    /// The scheduler's id, once there is one.
    pub fn slurm_id(&self) -> Option<u64> {
        self.batch()?.id
    }

    /// The id of a local job's first process.
    pub fn pid(&self) -> Option<u32> {
        match &self.runner {
            Runner::Local { processes } => Some(processes.first()?.pid),
            Runner::Slurm(_) => None,
        }
    }

    /// Whether it goes through SLURM.
    pub fn is_batch(&self) -> bool {
        self.batch().is_some()
    }

    /// The indices of an array job.
    pub fn indices(&self) -> &[u32] {
        self.batch().map_or(&[], |batch| &batch.indices)
    }

    /// `SLURM 12`, `pid 345` or `not submitted`.
    pub fn place(&self) -> String {
        let slurm = self.slurm_id().map(|id| format!("SLURM {id}"));
        slurm.or(self.pid().map(|pid| format!("pid {pid}"))).unwrap_or("not submitted".into())
    }

    /// The log of the job, or of an array's first failed task, as a path from the workspace.
    pub fn log(&self) -> Option<String> {
        Some(self.expand(&self.request.as_ref()?.log_pattern(self.id)))
    }

    pub(crate) fn error_log(&self) -> Option<String> {
        Some(self.expand(&self.request.as_ref()?.error_pattern()?))
    }

    pub(crate) fn telling_index(&self) -> Option<u32> {
        let mut ended = self.batch()?.ended_tasks.iter();
        let failed = ended.find(|(_, outcome)| outcome.state != State::Completed);
        self.indices().first().map(|first| *failed.map_or(first, |(index, _)| index))
    }

    pub(crate) fn batch(&self) -> Option<&Batch> {
        match &self.runner {
            Runner::Slurm(batch) => Some(batch),
            Runner::Local { .. } => None,
        }
    }

    fn expand(&self, pattern: &str) -> String {
        let id = self.slurm_id().map_or(self.id.to_string(), |id| id.to_string());
        let index = self.telling_index().unwrap_or(0).to_string();
        pattern.replace("%A", &id).replace("%a", &index)
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "j{}", self.0)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Starting => "starting",
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::TimedOut => "timed out",
            Self::OutOfMemory => "out of memory",
            Self::NodeFailed => "lost its node",
            Self::Preempted => "preempted",
            Self::Rejected => "rejected",
            Self::Vanished => "ended with an unknown status",
        })
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let code = self.exit_code.map(|code| format!(", exit code {code}")).unwrap_or_default();
        write!(f, "{}{code}", self.state)?;
        if self.detail.is_empty() { Ok(()) } else { write!(f, " ({})", self.detail) }
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job {} \"{}\" ({}): {}", self.id, self.name(), self.place(), self.outcome)
    }
}
