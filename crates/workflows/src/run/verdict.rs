//! Decides whether a task is done. The agent's word is necessary, and never enough.

use emelex_jobs::{Job, State, quote};

use super::{FINAL_TASK, Run};

use crate::report::{self, Step};
use crate::{Event, Kind, Result, Status, Task, prompts};

const CHECKS_PASS: &str = "The checks pass now. If the task is complete, answer with only this line:\n<promise>DONE</promise>";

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
        let (mut faults, mut advice) = (Vec::new(), None);
        if state.claims_done && has_seen_enough {
            faults = self.run_checks(&task.id)?;
            faults.extend(self.review_records(task)?);
            if faults.is_empty() {
                return self.end_task(task, Status::Done, String::new());
            }
            advice = Some("So the task is not done. Find the cause, and mend it.");
        } else if state.claims_done {
            advice = Some("Your DONE did not count, because you had not seen how your jobs ended.");
        } else if untold.is_empty() && state.turns > 0 && !state.checks.is_empty() {
            faults = self.run_checks(&task.id)?;
            let tests_the_work = state.checks.iter().any(|check| !check.passed_before);
            if faults.is_empty()
                && tests_the_work
                && self.confirms_done(task, &state.last_answer)?
            {
                self.state.task(&task.id).claims_done = true;
                return self.advance(task);
            }
            advice = faults.is_empty().then_some(CHECKS_PASS);
        }
        if is_spent {
            let turns = self.workflow.turns_per_task();
            let cap = (self.workflow.kind != Kind::Exec)
                .then(|| format!("it reached its limit of {turns} iterations."));
            let reason =
                prompts::paragraphs(cap.into_iter().chain(unwell).chain(state.notes).chain(faults));
            return self.end_task(task, Status::Failed, reason);
        }
        faults.iter().for_each(|fault| self.log(&task.id, fault));
        let state = self.state.task(&task.id);
        state.claims_done = false;
        state.notes.extend(faults.into_iter().chain(advice.map(Into::into)));
        self.take_turn(task)
    }

    /// Asks without tools, since a small model that is given another turn may undo its own work.
    fn confirms_done(&mut self, task: &Task, last_answer: &str) -> Result<bool> {
        let request = prompts::paragraphs([task.objective.clone(), task.prompt_markdown.clone()]);
        let schema = serde_json::json!({"type": "object", "properties": {"complete": {"type": "boolean"}}, "required": ["complete"], "additionalProperties": false});
        let question = prompts::confirmation(&prompts::head(&request, 4000), last_answer);
        let answer = self.ask("asking whether the task is complete", &question, Some(schema))?;
        Ok(answer.split_whitespace().collect::<String>().contains(r#""complete":true"#))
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
                .filter(|result| result.locate(self).is_none());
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
