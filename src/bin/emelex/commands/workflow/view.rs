//! Shows a run's events. The agent's answers go to stdout, and the rest to stderr.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use emelex::agent::{self, Cancel};
use emelex::workflows::{Check, Event, LeftOut};

use crate::terminal::turn::TurnView;
use crate::terminal::{Terminal, excerpt};

const MAX_NAMED_FILES: usize = 20;

pub struct View {
    terminal: Terminal,
    cancel: Cancel,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    turn: Option<TurnView>,
    failure: Option<anyhow::Error>,
}

impl View {
    /// If the output fails, the view stops the run.
    pub fn new(terminal: Terminal, cancel: &Cancel) -> Self {
        Self { terminal, cancel: cancel.clone(), state: Mutex::default() }
    }

    pub fn show(&self, event: Event) {
        let mut state = self.state();
        if let Err(error) = self.print(&mut state.turn, event) {
            self.cancel.cancel();
            state.failure.get_or_insert(error);
        }
    }

    /// Gives the output's failure, if it had one.
    pub fn finish(&self) -> Result<()> {
        self.state().failure.take().map_or(Ok(()), Err)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn print(&self, turn: &mut Option<TurnView>, event: Event) -> Result<()> {
        if self.terminal.json {
            return self.terminal.record(&serde_json::to_value(&event)?);
        }
        if let Event::Agent(event) = &event {
            turn.get_or_insert_with(|| TurnView::new(self.terminal, &self.cancel)).show(event);
            let has_ended = matches!(
                event,
                agent::Event::TurnCompleted(_)
                    | agent::Event::TurnFailed { .. }
                    | agent::Event::Cancelled
            );
            return turn.take_if(|_| has_ended).map_or(Ok(()), TurnView::finish);
        }
        let print = |terminal: Terminal| match event {
            Event::Warning { message } => terminal.warn(message),
            event => describe(event).into_iter().for_each(|line| terminal.note(line)),
        };
        match turn {
            Some(turn) => turn.around(print)?,
            None => print(self.terminal),
        }
        Ok(())
    }
}

fn describe(event: Event) -> Option<String> {
    Some(match event {
        Event::RunStarted { kind, id, folder, is_resumed } => {
            format!(
                "{} {kind} {id}, kept in {}",
                if is_resumed { "Continuing" } else { "Starting" },
                folder.display()
            )
        }
        Event::WorkSaved { reference, left_out } => {
            let saved = reference.map_or("None of your uncommitted work was saved".into(), |it| {
                format!("Your uncommitted work is saved in {it}")
            });
            format!("{saved}.{}", name(&left_out))
        }
        Event::PackageChosen { package, reason } => {
            format!("Using the package {package} ({reason}).")
        }
        Event::Stage { name } => format!("Now {name}."),
        Event::PlanReady { tasks, .. } => format!("The plan's tasks are {}.", tasks.join(", ")),
        Event::CheckFixed { check, .. } => fixed(&check),
        Event::IterationStarted { task, iteration, of } if of > 1 => {
            format!("── {task}, iteration {iteration} of {of}")
        }
        Event::Job { id, name, outcome, .. } => format!("Job {id} ({name}): {outcome}"),
        Event::Waiting { jobs: 0 } => "Pausing, as the agent asked.".into(),
        Event::Waiting { jobs } => {
            format!("Waiting for {jobs} {}.", if jobs == 1 { "job" } else { "jobs" })
        }
        Event::Checked { command, passed: true, .. } => format!("Passed: {command}"),
        Event::Checked { command, output, .. } => {
            format!("Failed: {command}\n  {}", excerpt(&output, 300))
        }
        Event::TaskEnded { task, status, .. } => format!("Task {task}: {status}."),
        Event::Checkpoint(checkpoint) => {
            let made = checkpoint
                .commit
                .map_or("Nothing to commit".into(), |commit| format!("Checkpoint {commit:.10}"));
            format!("{made}.{}", name(&checkpoint.left_out))
        }
        _ => return None,
    })
}

fn fixed(check: &Check) -> String {
    let scripts: Vec<_> = check.scripts.keys().map(|path| path.to_string_lossy()).collect();
    let mut text = format!("Check: {}", check.command);
    if !scripts.is_empty() {
        text += &format!(
            "\n  The agent cannot change {}; --editable PATH would let it.",
            scripts.join(", ")
        );
    }
    if check.passed_before {
        text += "\n  It passes already, so it says nothing about the work.";
    }
    text
}

fn name(left_out: &[LeftOut]) -> String {
    let named = left_out
        .iter()
        .take(MAX_NAMED_FILES)
        .map(|file| format!("\n  Left out, {}: {}", file.reason, file.path));
    let more = left_out
        .len()
        .checked_sub(MAX_NAMED_FILES + 1)
        .map(|more| format!("\n  And {} more; `git status` lists them.", more + 1));
    named.chain(more).collect()
}
