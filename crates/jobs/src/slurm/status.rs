//! Reads what `squeue` and `sacct` print.

use std::collections::{BTreeMap, HashMap};

use super::options::indices;
use crate::{Outcome, State};

pub const QUEUE_FORMAT: &str =
    "JobID:|,ArrayJobID:|,ArrayTaskID:|,State:|,exit_code:|,Reason:|,Name:|";
pub const ACCOUNT_FORMAT: &str = "JobID,State,ExitCode";

/// The tasks of each job. A job that is no array has one, without an index.
#[derive(Debug, Default)]
pub struct Listing {
    pub jobs: HashMap<u64, BTreeMap<Option<u32>, Outcome>>,
    pub ids_by_name: HashMap<String, u64>,
}

impl Listing {
    pub fn of_queue(text: &str) -> Self {
        let mut listing = Self::default();
        for line in text.lines() {
            let fields: Vec<_> = line.split('|').map(str::trim).collect();
            let [own_id, array_id, tasks, state, code, reason, name, ..] = fields[..] else {
                continue;
            };
            let Ok(id) = array_id.parse().or(own_id.parse()) else { continue };
            let mut outcome = outcome(state, code);
            if outcome.state == State::Queued && reason != "None" {
                outcome.detail = reason.into();
            }
            listing.add(id, tasks, &outcome);
            listing.ids_by_name.insert(name.into(), id);
        }
        listing
    }

    pub fn of_accounts(text: &str) -> Self {
        let mut listing = Self::default();
        for line in text.lines() {
            let [id, state, code] = line.split('|').collect::<Vec<_>>()[..] else { continue };
            let (job, step) = id.split_once('.').unwrap_or((id, ""));
            let (job, tasks) = job.split_once('_').unwrap_or((job, ""));
            let (Ok(job), outcome) = (job.parse(), outcome(state, code)) else { continue };
            if step.is_empty() {
                listing.add(job, tasks, &outcome);
            } else if let Some(whole) =
                listing.jobs.get_mut(&job).and_then(|it| it.get_mut(&tasks.parse().ok()))
                && whole.state == State::Completed
                && step != "extern"
                && matches!(outcome.state, State::Failed | State::OutOfMemory | State::NodeFailed)
            {
                *whole = outcome
                    .with_detail(format!("in step {step}, although the script ended with 0"));
            }
        }
        listing
    }

    pub fn task(&self, id: u64, index: Option<u32>) -> Option<&Outcome> {
        self.jobs.get(&id)?.get(&index)
    }

    fn add(&mut self, id: u64, tasks: &str, outcome: &Outcome) {
        let job = self.jobs.entry(id).or_default();
        match indices(tasks.trim_matches(['[', ']'])) {
            Some(indices) => job.extend(indices.into_iter().map(|it| (Some(it), outcome.clone()))),
            None => drop(job.insert(None, outcome.clone())),
        }
    }
}

/// A state that this version does not know counts as running, never as an end.
fn outcome(state: &str, code: &str) -> Outcome {
    let state = match state.split([' ', '+']).next().unwrap_or_default() {
        "PENDING" | "CONFIGURING" | "REQUEUED" | "REQUEUE_FED" | "REQUEUE_HOLD"
        | "RESV_DEL_HOLD" | "SPECIAL_EXIT" => State::Queued,
        "COMPLETED" => State::Completed,
        "FAILED" | "LAUNCH_FAILED" => State::Failed,
        "CANCELLED" | "REVOKED" => State::Cancelled,
        "TIMEOUT" | "DEADLINE" => State::TimedOut,
        "OUT_OF_MEMORY" => State::OutOfMemory,
        "NODE_FAIL" | "BOOT_FAIL" => State::NodeFailed,
        "PREEMPTED" => State::Preempted,
        _ => State::Running,
    };
    // A job that was stopped shows 0, which is no exit code.
    let is_real = |code: &i32| state == State::Completed || *code != 0 && !state.is_live();
    Outcome { exit_code: exit_code(code).filter(is_real), ..state.into() }
}

/// Reads `CODE:SIGNAL`, or the raw wait status that older versions of `squeue` print.
fn exit_code(text: &str) -> Option<i32> {
    let (code, signal): (i32, i32) = match text.split_once(':') {
        Some((code, signal)) => (code.parse().ok()?, signal.parse().ok()?),
        None => text.parse().ok().map(|status: i32| (status >> 8 & 0xff, status & 0x7f))?,
    };
    Some(if signal == 0 { code } else { signal.saturating_add(128) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accounts_are_read_with_their_arrays_steps_and_odd_states() {
        let listing = Listing::of_accounts(
            "1|CANCELLED by 123|0:0\n2|PREEMPTED|0:0\n3_[3-4%2]|PENDING|0:0\n3_1|FAILED|0:9\n\
            4|COMPLETED|0:0\n4.extern|FAILED|1:0\n5|COMPLETED|0:0\n5.0|OUT_OF_MEMORY|0:125\n6|NEW|0:0",
        );
        let text = |id, index| listing.task(id, index).unwrap().to_string();
        assert_eq!(text(1, None), "cancelled");
        assert_eq!(text(2, None), "preempted");
        assert_eq!([text(3, Some(3)), text(3, Some(4))], ["queued", "queued"]);
        assert_eq!(text(3, Some(1)), "failed, exit code 137");
        assert_eq!(text(4, None), "completed, exit code 0");
        assert_eq!(listing.task(5, None).unwrap().state, State::OutOfMemory);
        assert_eq!(text(6, None), "running");
    }

    #[test]
    fn the_queue_is_read_with_either_form_of_exit_code() {
        let listing = Listing::of_queue(
            "1|1|N/A|FAILED|768|NonZeroExitCode|a|\n6|2|1|FAILED|3:0|None|b|\n2|2|2|PENDING|0|Priority|b|",
        );
        assert_eq!(listing.task(1, None), Some(&Outcome::exited(3)));
        assert_eq!(listing.task(2, Some(1)), Some(&Outcome::exited(3)));
        assert_eq!(listing.task(2, Some(2)).unwrap().to_string(), "queued (Priority)");
        assert_eq!(listing.ids_by_name["b"], 2);
    }
}
