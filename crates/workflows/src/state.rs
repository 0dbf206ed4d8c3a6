//! A run's true state, which lives in the home. The workspace gets a copy to look at.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use emelex_jobs::{JobId, Jobs, json};
use emelex_sandbox::Folder;
use jiff::{Timestamp, ToSpan, Zoned};
use serde::{Deserialize, Serialize};

use crate::{Check, Confinement, Kind, Plan, Result, digest};

const VERSION: u32 = 1;
const WORKSPACES: &str = "workspaces";
pub(crate) const STATE_FILE: &str = "state.json";

/// A folder that runs work in, and what the home keeps about it.
#[derive(Clone, Debug)]
pub struct Workspace {
    /// The folder.
    pub path: PathBuf,
    pub(crate) home: PathBuf,
    records: PathBuf,
}

/// Where a task stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// It has not begun.
    #[default]
    Pending,
    /// It has begun.
    Working,
    /// The agent said so, its jobs had ended, and its checks passed.
    Done,
    /// The agent said that it could not go on.
    Blocked,
    /// It ran out of iterations, or its checks stopped passing.
    Failed,
    /// A task that it depends on is not done.
    Skipped,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RunState {
    version: u32,
    pub kind: Kind,
    pub id: String,
    pub created: Timestamp,
    pub request_digest: String,
    pub is_finished: bool,
    /// Whether the memory has been set up for this run.
    pub is_prepared: bool,
    pub has_answered: bool,
    /// Set from the start of a turn until its tampering has been undone. At other times, edits are the user's.
    #[serde(default)]
    pub is_agent_active: bool,
    pub package: Option<String>,
    /// The files that held the user's uncommitted work. It is worked out afresh only after a stop that
    /// left nothing of the run's own uncommitted or running.
    pub users_files: Option<BTreeSet<String>>,
    /// The key results that were in the memory before.
    pub earlier_results: Vec<String>,
    pub plan: Option<Plan>,
    /// The last `plan.json` that was put in force, and the last that was not.
    pub plan_digest: String,
    pub ignored_plan_digest: String,
    /// The checks that a model has written.
    pub model_checks: BTreeSet<String>,
    pub tasks: BTreeMap<String, TaskState>,
    /// What the report must say about how the run went.
    pub remarks: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct TaskState {
    pub status: Status,
    pub reason: String,
    /// The turns that have ended, and how many of them came before this attempt.
    pub turns: u32,
    pub earlier_turns: u32,
    pub is_turn_open: bool,
    pub claims_done: bool,
    pub last_answer: String,
    /// What the next turn is told.
    pub notes: Vec<String>,
    /// The jobs whose end the agent has been told of.
    pub reported_jobs: BTreeSet<JobId>,
    pub turn_ended: Option<Timestamp>,
    pub pause_ends: Option<Timestamp>,
    pub checks: Vec<Check>,
}

impl Workspace {
    /// The workspace at `path`, which must exist.
    pub fn new(home: &Path, path: &Path) -> Result<Self> {
        let path = Folder::open(path)?.path().to_owned();
        let records = home.join(WORKSPACES).join(&digest::of(path.as_os_str().as_bytes())[..16]);
        Ok(Self { path, home: home.into(), records })
    }

    /// The nearest workspace at or above `path` that has had a run.
    pub fn enclosing(home: &Path, path: &Path) -> Result<Option<Self>> {
        let start = Self::new(home, path)?;
        Ok(start
            .path
            .ancestors()
            .filter_map(|it| Self::new(home, it).ok())
            .find(|it| it.records.exists()))
    }

    /// Every workspace that has had a run.
    pub fn all(home: &Path) -> Vec<Self> {
        let Ok(folder) = Folder::open(&home.join(WORKSPACES)) else { return Vec::new() };
        let workspace = |name: String| {
            let path =
                std::ffi::OsStr::from_bytes(&folder.read(format!("{name}/path")).ok()?).into();
            Some(Self { path, home: home.into(), records: folder.path().join(name) })
        };
        folder.names(".").into_iter().filter_map(workspace).collect()
    }

    /// Its jobs, to look at and to cancel.
    pub fn jobs(&self) -> Result<Jobs> {
        Ok(Jobs::observe(&self.journal(), Confinement::default().sandbox(&self.path, &self.home))?)
    }

    /// The folder in the home that holds its runs and jobs, made if it is missing.
    pub fn records(&self) -> Result<Folder> {
        let folder = Folder::create(&self.records)?;
        if !self.records.join("path").exists() {
            folder.write("path", self.path.as_os_str().as_bytes())?;
        }
        Ok(folder)
    }

    pub(crate) fn journal(&self) -> PathBuf {
        self.records.join("jobs")
    }

    /// The newest run of this request.
    pub(crate) fn find_run(&self, kind: Kind, request_digest: &str) -> Result<Option<RunState>> {
        let records = self.records()?;
        let mut newest: Option<RunState> = None;
        for id in records.names(kind.to_string()) {
            let run: Option<RunState> =
                json::load(&records, &format!("{kind}/{id}/{STATE_FILE}"), VERSION)?;
            let matching = run.filter(|run| run.request_digest == request_digest);
            newest = newest.into_iter().chain(matching).max_by_key(|run| run.created);
        }
        Ok(newest)
    }

    pub(crate) fn new_run(&self, kind: Kind, request_digest: String) -> RunState {
        let now = Zoned::now();
        let ids = (0..i32::MAX)
            .map(|later| now.saturating_add(later.seconds()).strftime("%Y%m%d-%H%M%S").to_string());
        let is_taken = |id: &String| {
            [&self.records, &self.path.join("projects")]
                .iter()
                .any(|it| it.join(format!("{kind}/{id}")).exists())
        };
        RunState {
            version: VERSION,
            kind,
            id: ids.into_iter().find(|id| !is_taken(id)).unwrap_or_default(),
            created: now.timestamp(),
            request_digest,
            is_finished: false,
            is_prepared: false,
            has_answered: false,
            is_agent_active: false,
            package: None,
            users_files: None,
            earlier_results: Vec::new(),
            plan: None,
            plan_digest: String::new(),
            ignored_plan_digest: String::new(),
            model_checks: BTreeSet::new(),
            tasks: BTreeMap::new(),
            remarks: BTreeSet::new(),
        }
    }
}

impl RunState {
    /// `reproduce/20270104-101500`, which is unique in the workspace.
    pub fn name(&self) -> String {
        format!("{}/{}", self.kind, self.id)
    }

    /// The run's folder, from the workspace.
    pub fn folder(&self) -> String {
        format!("projects/{}", self.name())
    }

    pub fn task(&mut self, id: &str) -> &mut TaskState {
        self.tasks.entry(id.into()).or_default()
    }

    pub fn status(&self, id: &str) -> Status {
        self.tasks.get(id).map_or(Status::Pending, |task| task.status)
    }
}

impl TaskState {
    /// Gives the task a new attempt, with all its iterations.
    pub fn reopen(&mut self, status: Status) {
        (self.status, self.earlier_turns, self.claims_done) = (status, self.turns, false);
        self.reason.clear();
    }
}

impl Status {
    pub(crate) fn is_open(self) -> bool {
        matches!(self, Self::Pending | Self::Working)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
