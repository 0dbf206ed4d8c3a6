//! Decides whether a task is done. The agent's word is necessary, and never enough.

use emelex_jobs::{Job, State, quote};

use super::{FINAL_TASK, Run};
use crate::checks::Vault;
use crate::report::{self, Step};
use crate::{Author, Event, Kind, Result, Status, Task, digest, prompts};

impl Run<'_> {
    /// Ends a task that is ready, or gives it its next turn.
    pub(super) fn advance(&mut self, task: &Task) -> Result<()> {
        if let Some(id) = task.depends_on.iter().find(|id| self.state.status(id) != Status::Done) {
            return self.end_task(
                task,
                Status::Skipped,
                format!("it depends on {id}, which is not done"),
            );
        }
        if self.state.status(&task.id) == Status::Pending {
            if self.state.plan.is_some() && task.id != FINAL_TASK {
                self.fix_checks(&task.id, &task.checks)?;
            }
            let state = self.state.task(&task.id);
            (state.status, state.claims_done) = (Status::Working, task.id == FINAL_TASK);
            self.save()?;
        }
        let state = self.state.task(&task.id).clone();
        if state.is_turn_open {
            return self.take_turn(task);
        }
        let untold =
            self.jobs(|job| job.owner.task == task.id && !state.reported_jobs.contains(&job.id));
        let is_spent = state.turns - state.earlier_turns >= self.workflow.turns_per_task();
        let unwell: Vec<_> = untold
            .iter()
            .filter(|job| !is_well(job, self.workflow.kind))
            .map(Job::to_string)
            .collect();
        // The agent is to see how each job ended, unless no turn is left and all went well.
        let has_seen_enough = untold.is_empty() || is_spent && unwell.is_empty();
        let mut notes = Vec::new();
        if state.claims_done && has_seen_enough {
            notes = self.run_checks(&task.id)?;
            notes.extend(self.review_records(task)?);
            if notes.is_empty() {
                return self.end_task(task, Status::Done, String::new());
            }
            notes.insert(0, "The task is not done.".into());
        } else if state.claims_done {
            notes.push(
                "Your DONE did not count, because you had not seen how your jobs ended.".into(),
            );
        } else if untold.is_empty() && state.turns > 0 && !state.checks.is_empty() {
            notes = self.run_checks(&task.id)?;
            if notes.is_empty() {
                notes.push("The checks pass now. If the task is complete, answer with only this line:\n<promise>DONE</promise>".into());
            }
        }
        if is_spent {
            let turns = self.workflow.turns_per_task();
            let cap = (self.workflow.kind != Kind::Exec)
                .then(|| format!("it reached its limit of {turns} iterations."));
            let notes = notes
                .into_iter()
                .filter(|note| note.contains("failed") || note.contains("missing"));
            let reason =
                prompts::paragraphs(cap.into_iter().chain(unwell).chain(state.notes).chain(notes));
            return self.end_task(task, Status::Failed, reason);
        }
        notes.iter().for_each(|note| self.log(&task.id, note));
        let state = self.state.task(&task.id);
        state.claims_done = false;
        state.notes.extend(notes);
        self.take_turn(task)
    }

    pub(super) fn end_task(&mut self, task: &Task, status: Status, reason: String) -> Result<()> {
        let state = self.state.task(&task.id);
        (state.status, state.reason) = (status, reason.clone());
        self.save()?;
        self.log(&task.id, &format!("The task is {status}. {reason}"));
        self.assistant.report(Event::TaskEnded { task: task.id.clone(), status, reason });
        if self.workflow.kind.has_plan() && status != Status::Skipped {
            let is_made = self.checkpoint(&format!("task {} is {status}", task.id));
            self.log(
                &task.id,
                if is_made { "Checkpoint: committed." } else { "Checkpoint: failed." },
            );
        }
        Ok(())
    }

    /// Makes `commands` a task's checks, tries the new ones, and says whether there were any.
    pub(super) fn fix_checks(&mut self, task: &str, commands: &[String]) -> Result<bool> {
        let (old, mut checks, mut is_any_new) =
            (self.state.task(task).checks.clone(), Vec::new(), false);
        let files = if commands.is_empty() { Vec::new() } else { self.repository.files(false)? };
        for command in commands {
            let is_models = task != FINAL_TASK && self.state.model_checks.contains(command);
            let author = if is_models { Author::Model } else { Author::User };
            checks.push(match old.iter().find(|check| check.command == *command) {
                Some(check) => check.clone(),
                None => {
                    let mut check =
                        self.vault().fix(command, author, &files, &self.workflow.editable)?;
                    let is_fresh = self.state.task(task).turns == 0;
                    check.passed_before =
                        is_fresh && self.site.run(command, &self.assistant.cancel)?.0;
                    self.assistant
                        .report(Event::CheckFixed { task: task.into(), check: check.clone() });
                    is_any_new = true;
                    check
                }
            });
        }
        self.state.task(task).checks = checks;
        Ok(is_any_new)
    }

    /// Runs the checks of finished tasks once more, since later work may have undone theirs.
    pub(super) fn recheck(&mut self) -> Result<()> {
        for task in self.tasks() {
            if self.state.status(&task.id) == Status::Done
                && let Some(failure) = self.run_checks(&task.id)?.first()
            {
                self.end_task(
                    &task,
                    Status::Failed,
                    format!("it was done, but is no longer. {failure}"),
                )?;
            }
        }
        Ok(())
    }

    /// Takes back what a turn may have done to the things that judge it.
    pub(super) fn undo_tampering(&mut self) -> Result<()> {
        self.restore_scripts()?;
        if self.state.plan.is_some()
            && (self.assistant.provider.is_external() || !self.site.sandbox.is_confined())
        {
            self.distrust_edits();
        }
        if self.site.sandbox.is_confined() && self.repository.disarm_nested()? {
            self.remark(
                "The agent made a .git in the workspace; it was moved into git-made-by-agent-*.",
            );
        }
        Ok(())
    }

    /// Between runs that ended in good order, a change to a script is the user's.
    pub(super) fn accept_changed_scripts(&mut self) -> Result<()> {
        let (vault, mut changed) =
            (Vault { store: &self.store, workspace: &self.files }, Vec::new());
        for check in self.state.tasks.values_mut().flat_map(|task| &mut task.checks) {
            let is_released = |path: &std::path::PathBuf| {
                self.workflow
                    .editable
                    .iter()
                    .any(|it| path.starts_with(it.strip_prefix(".").unwrap_or(it)))
            };
            let (released, kept) = std::mem::take(&mut check.scripts)
                .into_iter()
                .partition::<Vec<_>, _>(|(path, _)| is_released(path));
            check.open_scripts.extend(released.into_iter().map(|(path, _)| path));
            for (path, mut hash) in kept {
                if let Ok(bytes) = self.files.read(&path)
                    && digest::of(&bytes) != hash
                {
                    hash = vault.keep(&bytes)?;
                    changed.push(path.clone());
                }
                check.scripts.insert(path, hash);
            }
        }
        for path in changed {
            self.remark(format!(
                "{} changed while the run was stopped; the checks now use that version.",
                path.display()
            ));
        }
        Ok(())
    }

    fn vault(&self) -> Vault<'_> {
        Vault { store: &self.store, workspace: &self.files }
    }

    fn restore_scripts(&mut self) -> Result<bool> {
        let mut restored = Vec::new();
        for check in self.state.tasks.values().flat_map(|task| &task.checks) {
            for (path, hash) in self.vault().changed(check) {
                restored.push((path.clone(), self.vault().restore(path, hash)?));
            }
        }
        for (path, displaced) in &restored {
            self.remark(format!(
                "{}, which a check calls, was changed and has been put back.",
                path.display()
            ));
            displaced.iter().for_each(|it| {
                self.assistant
                    .report(Event::warning(format!("the changed version is {}", it.display())))
            });
        }
        Ok(!restored.is_empty())
    }

    /// Gives a note for each check that fails.
    fn run_checks(&mut self, task: &str) -> Result<Vec<String>> {
        let mut notes = Vec::new();
        for at in 0..self.state.task(task).checks.len() {
            self.restore_scripts()?;
            let command = self.state.task(task).checks[at].command.clone();
            let (succeeded, output) = self.site.run(&command, &self.assistant.cancel)?;
            // Another task's job may have swapped a script meanwhile.
            let passed = !self.restore_scripts()? && succeeded;
            self.state.task(task).checks[at].passed = Some(passed);
            notes.extend((!passed).then(|| format!("The check `{command}` failed:\n{output}")));
            self.assistant.report(Event::Checked { task: task.into(), command, passed, output });
        }
        Ok(notes)
    }

    /// Gives a note for each thing that a planned task must leave behind and has not.
    fn review_records(&mut self, task: &Task) -> Result<Vec<String>> {
        if self.state.plan.is_none() || task.id == FINAL_TASK {
            return Ok(Vec::new());
        }
        let mut notes = Vec::new();
        for step in [Step::Postprocess, Step::Plot] {
            let path = step.path(&self.state, &task.id);
            if report::is_agents(&self.files, &path) {
                let (succeeded, output) =
                    self.site.run(&format!("bash -e {}", quote(&path)), &self.assistant.cancel)?;
                notes.extend((!succeeded).then(|| format!("{path} failed:\n{output}")));
            } else if step == Step::Plot && !task.plot_requirements.is_empty() {
                notes.push(format!("{path} is missing. It must redo the plots."));
            }
        }
        // With other tasks under way, a result without its file may be one of theirs.
        if self.state.tasks.values().filter(|other| other.status == Status::Working).count() == 1 {
            let unsupported = report::key_results(self)
                .into_iter()
                .filter(|result| self.files.file(&result.evidence).is_err());
            notes.extend(unsupported.map(|it| {
                format!("The evidence file of the key result `{}` is missing.", it.line)
            }));
        }
        Ok(notes)
    }
}

/// Nothing is known of how a tagged process ended, and `exec` has no further turn to look.
fn is_well(job: &Job, kind: Kind) -> bool {
    job.outcome.state == State::Completed
        || kind == Kind::Exec && job.outcome.state == State::Vanished && job.request.is_none()
}
