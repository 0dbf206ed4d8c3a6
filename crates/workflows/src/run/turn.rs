//! One turn: what the agent is told, and what is made of its answer.

use std::sync::Arc;

use emelex_agent::{Error as AgentError, Event as AgentEvent};
use emelex_jobs::{Job, Owner, State};
use jiff::Timestamp;

use super::Run;
use crate::memory::{self, Memory};
use crate::tags::Tags;
use crate::{Error, Event, Result, Status, Task, prompts};

/// With many jobs, failures come first and the rest are counted.
const MAX_JOBS_WITH_LOGS: usize = 6;
const MAX_JOBS_NAMED: usize = 40;

impl Run<'_> {
    pub(super) fn take_turn(&mut self, task: &Task) -> Result<()> {
        let state = self.state.task(&task.id).clone();
        let owner = Owner { run: self.state.name(), task: task.id.clone(), turn: state.turns + 1 };
        let instructions = prompts::instructions(
            self.workflow,
            self.assistant.provider.is_external(),
            self.package_note.as_deref(),
        );
        let (iteration, of) = (owner.turn - state.earlier_turns, self.workflow.turns_per_task());
        self.assistant.report(Event::IterationStarted { task: task.id.clone(), iteration, of });

        let (mut failures, mut restored) = (0, Vec::new());
        let (answer, told) = loop {
            let (prompt, told) = self.prompt(task, &owner)?;
            let (folder, place) = self.archive();
            folder.write(format!("{place}/prompts/{}-{}.md", task.id, owner.turn), &prompt)?;
            self.state.task(&task.id).is_turn_open = true;
            self.state.is_agent_active = true;
            self.save()?;
            let log = self.logger(&task.id);
            let log = move |event: &AgentEvent| match event {
                AgentEvent::ToolCall(call) => log(&format!(
                    "{} {}",
                    call.name,
                    prompts::head(
                        &serde_json::Value::from(call.arguments.clone()).to_string(),
                        2000
                    )
                )),
                AgentEvent::ToolCompleted { output, .. } => log(&prompts::tail(output, 2000)),
                AgentEvent::TurnCompleted(turn) => log(&turn.text),
                AgentEvent::TurnFailed { message } => log(message),
                _ => {}
            };
            self.desk.serve(Some(owner.clone()));
            let answer = self.assistant.turn(
                &self.site,
                (&instructions, &prompt),
                Some(Arc::new(self.desk.clone())),
                log,
            );
            self.desk.serve(None);
            restored.extend(self.undo_tampering()?);
            match answer {
                Ok(answer) => break (Ok(answer), told),
                Err(Error::Agent(
                    error @ (AgentError::Repeating
                    | AgentError::TooManySteps(_)
                    | AgentError::EmptySummary),
                )) => {
                    break (Err(error), told);
                }
                Err(error) => self.assistant.back_off(error, failures)?,
            }
            failures += 1;
            self.desk.jobs().expect_replay();
        };

        let tags = Tags::of(answer.as_deref().unwrap_or_default());
        let mut notes = self.follow_tags(&tags, &owner);
        notes.extend(
            answer.as_ref().err().map(|error| format!("Your last turn was cut short: {error}.")),
        );
        // Named beforehand, these files would draw a small model to them.
        notes
            .push(prompts::list("Checks call these files, so your changes were undone", &restored));
        notes.retain(|note| !note.is_empty());
        let has_jobs = !self.jobs(|job| job.owner == owner).is_empty();
        let (now, state) = (Timestamp::now(), self.state.task(&task.id));
        (state.turns, state.is_turn_open, state.turn_ended) = (owner.turn, false, Some(now));
        state.claims_done =
            tags.is_done || self.workflow.kind == crate::Kind::Exec && answer.is_ok();
        state.pause_ends = tags
            .wait
            .filter(|_| !has_jobs && !tags.is_done)
            .and_then(|wait| now.checked_add(wait).ok());
        state.last_answer = prompts::tail(&tags.text, 2000);
        state.reported_jobs.extend(told.iter().map(|job| job.id));
        state.notes = notes;
        if tags.is_blocked {
            return self.end_task(task, Status::Blocked, prompts::tail(&tags.text, 600));
        }
        self.save()
    }

    /// The message of a turn, and the ended jobs that it tells of.
    fn prompt(&mut self, task: &Task, owner: &Owner) -> Result<(String, Vec<Job>)> {
        let state = self.state.task(&task.id).clone();
        let untold =
            self.jobs(|job| job.owner.task == task.id && !state.reported_jobs.contains(&job.id));
        let (replayed, earlier): (Vec<_>, Vec<_>) =
            untold.into_iter().partition(|job| job.owner == *owner);
        let mut parts = vec![self.describe("Your jobs:", &earlier)];
        parts.push(match &self.state.plan {
            Some(plan) => prompts::planned_task(task, &plan.assumptions, &self.state.folder()),
            None => task.prompt_markdown.clone(),
        });
        let commands: Vec<_> = state.checks.iter().map(|check| check.command.clone()).collect();
        parts.push(prompts::list(
            "The task is complete only when these commands succeed",
            &commands,
        ));
        if state.turns > 0 {
            let progress = Memory::read(&self.files)
                .map(|memory| memory.section(memory::PROGRESS))
                .unwrap_or_default();
            let titled = |title, text: &str| {
                if text.is_empty() {
                    String::new()
                } else {
                    format!("{title}:\n{}", prompts::tail(text, 1000))
                }
            };
            parts.extend([
                titled("Your progress log", &progress),
                titled("Your last answer", &state.last_answer),
            ]);
        }
        if state.is_turn_open {
            parts.push(
                "This turn was interrupted and is being taken again; some of its work may be done."
                    .into(),
            );
            parts.push(
                self.describe("It had started these jobs. Do not start them again:", &replayed),
            );
        }
        parts.extend(state.notes);
        Ok((prompts::paragraphs(parts), earlier.into_iter().filter(|job| !job.is_live()).collect()))
    }

    fn describe(&self, title: &str, jobs: &[Job]) -> String {
        let (journal, mut jobs) = (self.desk.jobs(), jobs.to_vec());
        jobs.sort_by_key(|job| (job.is_live(), job.outcome.state == State::Completed));
        let mut lines: Vec<_> = jobs.first().map(|_| title.to_owned()).into_iter().collect();
        for (at, job) in jobs.iter().take(MAX_JOBS_NAMED).enumerate() {
            lines.push(format!(
                "{job}.{}",
                job.log().map(|log| format!(" Log: {log}")).unwrap_or_default()
            ));
            let count = if job.outcome.state == State::Completed { 5 } else { 20 };
            let tail = if at < MAX_JOBS_WITH_LOGS {
                journal.log_tail(job, count, 75 * count as u64)
            } else {
                String::new()
            };
            lines.extend(tail.lines().map(|line| format!("    {line}")));
        }
        if let Some(rest) = jobs.get(MAX_JOBS_NAMED..).filter(|rest| !rest.is_empty()) {
            let completed = rest.iter().filter(|job| job.outcome.state == State::Completed).count();
            lines.push(format!("And {} more, of which {completed} completed.", rest.len()));
        }
        lines.join("\n")
    }

    /// Follows the jobs that the answer names and that are not ours already. Gives what to tell the agent.
    fn follow_tags(&self, tags: &Tags, owner: &Owner) -> Vec<String> {
        let (mut jobs, mut notes) = (self.desk.jobs(), Vec::new());
        let numbers = tags.pids.iter().map(|&pid| (u64::from(pid), None, false));
        for (number, index, is_batch) in
            numbers.chain(tags.slurm_jobs.iter().map(|&(id, index)| (id, index, true)))
        {
            let is_known = |job: &Job| {
                let is_same_task = job.request.is_some()
                    || index.is_none_or(|index| job.indices().contains(&index));
                (job.owner.run == owner.run && job.is_batch() == is_batch && is_same_task)
                    && job.slurm_id().or(job.pid().map(Into::into)) == Some(number)
            };
            let followed = match u32::try_from(number) {
                _ if jobs.all().iter().any(is_known) => continue,
                _ if is_batch => jobs.follow_batch(owner, number, index).ok(),
                // A sandbox numbers its processes itself, and ends them with each command.
                Ok(pid) if !self.site.sandbox.is_confined() => jobs.follow_process(owner, pid).ok(),
                _ => None,
            };
            match followed {
                Some(job) => self.assistant.report(Event::from(&job)),
                None => notes.push(format!("Job {number} is not running, or cannot be followed. Start long commands with start_job.")),
            }
        }
        notes
    }
}
