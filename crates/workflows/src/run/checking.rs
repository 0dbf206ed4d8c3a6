//! Fixes a run's checks, guards them and runs them.

use super::{FINAL_TASK, Run};
use crate::checks::Vault;
use crate::{Author, Event, Result, Status, digest};

impl Run<'_> {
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

    /// Takes back what a turn may have done to the things that judge it. Gives the scripts put back.
    pub(super) fn undo_tampering(&mut self) -> Result<Vec<String>> {
        let restored = self.restore_scripts()?;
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
        self.state.is_agent_active = false;
        Ok(restored)
    }

    /// Takes in what the user has done to the scripts, or released, while the run was stopped.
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

    fn restore_scripts(&mut self) -> Result<Vec<String>> {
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
        Ok(restored.iter().map(|(path, _)| path.display().to_string()).collect())
    }

    /// Gives a note for each check that fails.
    pub(super) fn run_checks(&mut self, task: &str) -> Result<Vec<String>> {
        let mut notes = Vec::new();
        for at in 0..self.state.task(task).checks.len() {
            self.restore_scripts()?;
            let command = self.state.task(task).checks[at].command.clone();
            let (succeeded, output) = self.site.run(&command, &self.assistant.cancel)?;
            // Another task's job may have swapped a script meanwhile.
            let passed = self.restore_scripts()?.is_empty() && succeeded;
            self.state.task(task).checks[at].passed = Some(passed);
            notes.extend((!passed).then(|| format!("The check `{command}` failed:\n{output}")));
            self.assistant.report(Event::Checked { task: task.into(), command, passed, output });
        }
        Ok(notes)
    }
}
