//! What to run, and how it went.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use emelex_agent::Url;
use emelex_jobs::Profile;
use serde::{Deserialize, Serialize};

use crate::run::Run;
use crate::{Assistant, Confinement, Result, Source, Workspace};

/// The four workflows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// One turn.
    Exec,
    /// Turns until one task is done.
    Loop,
    /// A plan from a paper, its tasks, and a report.
    Reproduce,
    /// The same from an idea.
    Research,
}

/// How much of `reproduce` or `research` to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// Whatever is not yet done.
    #[default]
    All,
    /// Stop once there is a plan.
    PlanOnly,
    /// Only write the report.
    ReportOnly,
}

/// A request and its settings. Running the same request again continues where it stopped.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Workflow {
    /// Which workflow.
    pub kind: Kind,
    /// What is asked.
    pub source: Source,
    /// Where to work.
    pub workspace: Workspace,
    /// What the agent may do there.
    pub confinement: Confinement,
    /// Whether to make a Git repository if the workspace is in none.
    pub init_git: bool,
    /// The cluster to send jobs to. Without one, they run here.
    pub profile: Option<Profile>,
    /// The package to use, instead of routing.
    pub package: Option<String>,
    /// Whether the model reviews the router's choice.
    pub second_opinion: bool,
    /// Commands that must pass: for a loop to be done, or after all of a plan's tasks.
    pub checks: Vec<String>,
    /// Files and folders that the agent may change although a check calls them.
    pub editable: Vec<PathBuf>,
    /// The most turns in one loop.
    pub max_iterations: u32,
    /// The most loops for one task of a plan.
    pub task_max_runs: u32,
    /// The longest wait between two turns. By default it lasts as long as the jobs do.
    pub max_wait: Option<Duration>,
    /// How much to do.
    pub stage: Stage,
    /// Whether to begin a new run although this request has one, which is kept.
    pub restart: bool,
    /// arXiv or a mirror. Without it, a request that names a paper there is refused.
    pub arxiv: Option<Url>,
}

/// How a run ended.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The run's id.
    pub id: String,
    /// Why it is not a success: a line for each task that is not done.
    pub failures: Vec<String>,
    /// The plan, if it has one.
    pub plan: Option<PathBuf>,
    /// The report, if it has one.
    pub report: Option<PathBuf>,
    /// Its jobs that are still queued or running.
    pub live_jobs: usize,
}

impl Workflow {
    /// A workflow with the default settings.
    pub fn new(kind: Kind, source: Source, workspace: Workspace) -> Self {
        Self {
            kind,
            source,
            workspace,
            confinement: Confinement::default(),
            init_git: false,
            profile: None,
            package: None,
            second_opinion: false,
            checks: Vec::new(),
            editable: Vec::new(),
            max_iterations: 10,
            task_max_runs: 5,
            max_wait: None,
            stage: Stage::All,
            restart: false,
            arxiv: "https://arxiv.org/".parse().ok(),
        }
    }

    /// Runs it on this thread, which may take days. Jobs go on when it is cancelled.
    pub fn run(&self, assistant: &mut Assistant) -> Result<Summary> {
        Run::open(self, assistant)?.finish()
    }

    /// The most turns that one attempt at a task may take.
    pub(crate) fn turns_per_task(&self) -> u32 {
        match self.kind {
            Kind::Exec => 1,
            Kind::Loop => self.max_iterations,
            Kind::Reproduce | Kind::Research => {
                self.max_iterations.saturating_mul(self.task_max_runs)
            }
        }
    }
}

impl Kind {
    pub(crate) fn has_plan(self) -> bool {
        matches!(self, Self::Reproduce | Self::Research)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
