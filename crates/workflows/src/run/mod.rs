//! One process's share of a run: from taking the workspace to the last checkpoint.

mod checking;
mod opening;
mod schedule;
mod turn;
mod verdict;

use std::collections::BTreeSet;

use emelex_jobs::{Job, json};
use emelex_sandbox::{Folder, Mode};
use serde_json::Value;

use crate::desk::{Clerk, Desk};
use crate::lease::Lease;
use crate::packages::Package;
use crate::state::{RunState, STATE_FILE};
use crate::{
    Assistant, Error, Event, LeftOut, Repository, Result, Site, Stage, Status, Summary, Task,
    Workflow,
};

/// The only task of `exec` and `loop`.
pub const MAIN_TASK: &str = "main";
/// The task that holds a plan's `--check`s. No plan can use this id.
pub const FINAL_TASK: &str = "_final";

pub struct Run<'a> {
    pub workflow: &'a Workflow,
    pub assistant: &'a mut Assistant,
    pub state: RunState,
    pub repository: Repository,
    pub package: Option<Package>,
    /// The workspace.
    pub files: Folder,
    /// The run's folder in the home.
    store: Folder,
    package_note: Option<String>,
    /// What this process has said was left out of a checkpoint.
    left_out: BTreeSet<LeftOut>,
    desk: Desk,
    _clerk: Clerk,
    pub site: Site,
    _lease: Lease,
}

impl Run<'_> {
    pub fn finish(mut self) -> Result<Summary> {
        let outcome = self.carry_out();
        // The checkpoint holds the final state, and only then is the run's own work known to be committed.
        let saved = self.save();
        let is_committed = self.checkpoint(if outcome.is_ok() { "finish" } else { "stop" });
        let live_jobs = self.jobs(|job| job.is_live()).len();
        if is_committed
            && live_jobs == 0
            && self.state.tasks.values().all(|task| !task.is_turn_open)
        {
            self.state.users_files = None;
            let _ = self.store.write(STATE_FILE, json::text(&self.state)?);
        }
        outcome.and(saved)?;
        let failure = |task: &Task| {
            let state = self.state.tasks.get(&task.id).cloned().unwrap_or_default();
            let name = if self.workflow.kind.has_plan() {
                format!("task {}", task.id)
            } else {
                "the task".into()
            };
            let is = if state.status == Status::Failed { "" } else { "is " };
            let line = format!("{name} {is}{}: {}", state.status, state.reason);
            (state.status != Status::Done).then(|| line.trim_end_matches([':', ' ']).to_owned())
        };
        let path = |name| {
            Some(self.files.path().join(self.state.folder()).join(name)).filter(|it| it.exists())
        };
        let tasks = if self.workflow.stage == Stage::PlanOnly { Vec::new() } else { self.tasks() };
        let summary = Summary {
            id: self.state.id.clone(),
            failures: tasks.iter().filter_map(failure).collect(),
            plan: path("plan.json"),
            report: path("report.md"),
            live_jobs,
        };
        self.assistant.report(Event::RunEnded(summary.clone()));
        Ok(summary)
    }

    fn carry_out(&mut self) -> Result<()> {
        let (has_plan, stage) = (self.workflow.kind.has_plan(), self.workflow.stage);
        if self.state.is_agent_active {
            self.undo_tampering()?;
        }
        self.accept_changed_scripts()?;
        if has_plan {
            self.ensure_plan()?;
        }
        if stage == Stage::PlanOnly {
            return Ok(());
        }
        if stage == Stage::All {
            self.prepare_tasks()?;
            if self.state.is_finished {
                return Ok(());
            }
            self.work()?;
        }
        if has_plan {
            self.recheck()?;
            self.write_report()?;
        }
        let is_all_done =
            self.tasks().iter().all(|task| self.state.status(&task.id) == Status::Done);
        let is_spent_exec =
            self.workflow.kind == crate::Kind::Exec && self.jobs(|job| job.is_live()).is_empty();
        self.state.is_finished = is_all_done || is_spent_exec;
        Ok(())
    }

    /// The tasks, each after those that it depends on.
    pub fn tasks(&self) -> Vec<Task> {
        let Some(plan) = &self.state.plan else {
            return vec![Task {
                id: MAIN_TASK.into(),
                prompt_markdown: self.workflow.source.text.clone(),
                ..Task::default()
            }];
        };
        let mut tasks: Vec<_> = plan.in_order().into_iter().cloned().collect();
        if self.state.tasks.contains_key(FINAL_TASK) {
            tasks.push(Task {
                id: FINAL_TASK.into(),
                title: "The user's checks".into(),
                objective: "Every task of the plan is done, but the user's checks do not all pass. Find the cause and mend it.".into(),
                depends_on: tasks.iter().map(|task| task.id.clone()).collect(),
                ..Task::default()
            });
        }
        tasks
    }

    /// This run's jobs that meet a condition.
    pub fn jobs(&self, is_wanted: impl Fn(&Job) -> bool) -> Vec<Job> {
        let (run, jobs) = (self.state.name(), self.desk.jobs());
        jobs.all().iter().filter(|job| job.owner.run == run && is_wanted(job)).cloned().collect()
    }

    pub fn save(&mut self) -> Result<()> {
        self.state.has_answered = self.assistant.has_answered;
        let text = json::text(&self.state)?;
        self.store.write(STATE_FILE, &text)?;
        if self.workflow.kind.has_plan() {
            self.files.write(format!("{}/{STATE_FILE}", self.state.folder()), text)?;
        }
        Ok(())
    }

    /// Warns now, and again in the report.
    pub fn remark(&mut self, text: impl Into<String>) {
        let text = text.into();
        self.assistant.report(Event::warning(&text));
        self.state.remarks.insert(text);
    }

    /// Commits what the run has changed. A failure is a warning, and the run goes on.
    pub fn checkpoint(&mut self, occasion: &str) -> bool {
        if self.site.sandbox.mode() == Mode::ReadOnly {
            return true;
        }
        let message = format!("emelex {}: {occasion}", self.state.name());
        let users = self.state.users_files.clone().unwrap_or_default();
        match self.repository.checkpoint(&message, &users) {
            Ok(mut checkpoint) => {
                checkpoint.left_out.retain(|file| self.left_out.insert(file.clone()));
                if checkpoint.commit.is_some() || !checkpoint.left_out.is_empty() {
                    self.assistant.report(Event::Checkpoint(checkpoint));
                }
                true
            }
            Err(error) => {
                self.assistant.report(Event::warning(format!("no checkpoint was made: {error}")));
                false
            }
        }
    }

    /// Asks the model something, and keeps both question and answer.
    pub fn ask(&mut self, stage: &str, prompt: &str, schema: Option<Value>) -> Result<String> {
        self.assistant.report(Event::Stage { name: stage.into() });
        let name = format!("_{}", stage.replace(' ', "_"));
        let (folder, place) = self.archive();
        folder.write(format!("{place}/prompts/{name}.md"), prompt)?;
        let answer = self.assistant.ask(&self.site, prompt, schema)?;
        self.log(&name, &answer);
        Ok(answer)
    }

    /// Where prompts and logs go. Only a run with a plan has a folder in the workspace.
    fn archive(&self) -> (Folder, String) {
        if self.workflow.kind.has_plan() {
            (self.files.clone(), self.state.folder())
        } else {
            (self.store.clone(), ".".into())
        }
    }

    fn logger(&self, name: &str) -> impl Fn(&str) + Send + use<> {
        let (folder, place) = self.archive();
        let file = format!("{place}/logs/{name}.log");
        // A full disk shows when the state is saved, which matters more.
        move |text| drop(folder.append(&file, &format!("[{:.0}] {text}\n", jiff::Timestamp::now())))
    }

    fn log(&self, name: &str, text: &str) {
        self.logger(name)(text);
    }

    fn check_cancel(&self) -> Result<()> {
        if self.assistant.cancel.is_cancelled() { Err(Error::Cancelled) } else { Ok(()) }
    }
}
