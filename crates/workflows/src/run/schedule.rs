//! Picks the task to advance. While one waits for its jobs, another has the agent.

use std::time::{Duration, Instant};

use emelex_jobs::TICK;
use jiff::Timestamp;

use super::{FINAL_TASK, MAIN_TASK, Run};
use crate::state::TaskState;
use crate::{Event, Result, Status, Task};

/// A local model is freed once a wait has lasted this long, since a job may want its memory.
const LONG_WAIT: Duration = Duration::from_secs(120);
const PLAN_READ_INTERVAL: Duration = Duration::from_secs(1);

impl Run<'_> {
    /// Gives unfinished tasks a new attempt, and fixes the user's checks before any work.
    pub(super) fn prepare_tasks(&mut self) -> Result<()> {
        for task in self.state.tasks.values_mut() {
            match task.status {
                Status::Blocked | Status::Failed => task.reopen(Status::Working),
                Status::Skipped => task.reopen(Status::Pending),
                _ => {}
            }
        }
        let holder = if self.workflow.kind.has_plan() { FINAL_TASK } else { MAIN_TASK };
        if !self.workflow.checks.is_empty() && self.fix_checks(holder, &self.workflow.checks)? {
            self.state.task(holder).reopen(Status::Pending);
            self.state.is_finished = false;
        }
        self.save()
    }

    pub(super) fn work(&mut self) -> Result<()> {
        let (mut waiting_since, mut plan_read, mut last_problem) = (None, Instant::now(), None);
        let mut tasks = self.tasks();
        loop {
            self.check_cancel()?;
            let is_about_to_work = tasks.iter().any(|task| self.is_ready(task));
            if is_about_to_work || plan_read.elapsed() > PLAN_READ_INTERVAL {
                let problem = self
                    .adopt_edits()
                    .err()
                    .map(|error| format!("{error}; the plan stays as it was"));
                problem
                    .iter()
                    .filter(|_| problem != last_problem)
                    .for_each(|it| self.assistant.report(Event::warning(it)));
                (tasks, plan_read, last_problem) = (self.tasks(), Instant::now(), problem);
            }
            if let Some(task) = tasks.iter().find(|task| self.is_ready(task)) {
                waiting_since = None;
                self.advance(task)?;
            } else if tasks.iter().any(|task| self.state.status(&task.id).is_open()) {
                let since = waiting_since.get_or_insert_with(|| {
                    self.assistant
                        .report(Event::Waiting { jobs: self.jobs(|job| job.is_live()).len() });
                    Instant::now()
                });
                if since.elapsed() > LONG_WAIT {
                    self.assistant.provider.rest();
                }
                std::thread::sleep(TICK / 2);
            } else {
                return Ok(());
            }
        }
    }

    fn is_ready(&self, task: &Task) -> bool {
        if !self.state.status(&task.id).is_open()
            || task.depends_on.iter().any(|id| self.state.status(id).is_open())
        {
            return false;
        }
        let (run, jobs) = (self.state.name(), self.desk.jobs());
        let has_live_job = jobs
            .all()
            .iter()
            .any(|job| job.is_live() && job.owner.task == task.id && job.owner.run == run);
        let waits = |state| waits(state, has_live_job, self.workflow.max_wait, Timestamp::now());
        !self.state.tasks.get(&task.id).is_some_and(waits)
    }
}

/// A turn that broke off is taken again at once, since it may have had more jobs to start.
fn waits(task: &TaskState, has_live_job: bool, max_wait: Option<Duration>, now: Timestamp) -> bool {
    let waited = task
        .turn_ended
        .and_then(|ended| now.duration_since(ended).try_into().ok())
        .unwrap_or(Duration::ZERO);
    let has_cause = has_live_job || task.pause_ends.is_some_and(|end| now < end);
    has_cause && !task.is_turn_open && max_wait.is_none_or(|most| waited < most)
}
