//! Follows any number of SLURM jobs with one `squeue` and at most one `sacct` a poll.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant, SystemTime};

use emelex_sandbox::Folder;

use super::commands::Scheduler;
use super::status::Listing;
use super::submit::recover;
use crate::job::Runner;
use crate::wrapper::{EXIT_FOLDER, Files};
use crate::{Job, JobId, Outcome, Result, State};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(500);
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);
/// Each task that is watched lengthens the shortest interval by this much.
const INTERVAL_PER_TASK: Duration = Duration::from_millis(30);
/// An end that may be undone counts after this long: a requeue may follow it, and a network file
/// system may be slow to show an exit file.
const DOUBT: Duration = Duration::from_secs(90);

#[derive(Debug, Default)]
pub struct Watch {
    last_poll: Option<Instant>,
    interval: Duration,
    last_exit: Option<SystemTime>,
    doubted_since: HashMap<(JobId, Option<u32>), Instant>,
}

struct Evidence<'a> {
    queue: Option<&'a Listing>,
    accounts: &'a Listing,
    journal: &'a Folder,
}

impl Watch {
    /// Makes the next poll come soon.
    pub fn hurry(&mut self) {
        self.interval = Duration::ZERO;
    }

    pub fn is_due(&mut self, journal: &Folder, tasks: usize) -> bool {
        let exits = journal.path().join(EXIT_FOLDER).metadata().and_then(|it| it.modified()).ok();
        if std::mem::replace(&mut self.last_exit, exits) != exits {
            self.hurry();
        }
        let shortest = INTERVAL_PER_TASK.saturating_mul(tasks.try_into().unwrap_or(u32::MAX));
        let interval = self.interval.max(shortest).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
        let is_due = self.last_poll.is_none_or(|last| last.elapsed() >= interval);
        if is_due {
            self.interval = interval * 3 / 2;
        }
        is_due
    }

    /// Brings `jobs` up to date, and gives those that must be submitted. An error is an outage.
    pub fn poll(
        &mut self,
        jobs: &mut [Job],
        scheduler: &Scheduler,
        journal: &Folder,
    ) -> Result<Vec<JobId>> {
        let queue = scheduler.queue();
        let (mut unsent, mut accounts) = (Vec::new(), Listing::default());
        if let Ok(queue) = &queue {
            let is_all_live = |id: &u64| {
                queue.jobs.get(id).is_some_and(|tasks| tasks.values().all(|it| it.state.is_live()))
            };
            // A job that is recovered here may be younger than the listing, so it is judged next time.
            let asked: Vec<_> =
                jobs.iter().filter_map(Job::slurm_id).filter(|id| !is_all_live(id)).collect();
            if !asked.is_empty() {
                accounts = scheduler.accounts(&asked).unwrap_or_default();
            }
        }
        let evidence = Evidence { queue: queue.as_ref().ok(), accounts: &accounts, journal };
        for job in jobs {
            if job.slurm_id().is_some() {
                self.judge(job, &evidence);
            } else if evidence.queue.is_some_and(|queue| recover(job, queue, journal)) {
                unsent.push(job.id);
            }
        }
        self.last_poll = Some(Instant::now());
        queue.map(|_| unsent)
    }

    fn judge(&mut self, job: &mut Job, evidence: &Evidence) {
        let Runner::Slurm(batch) = &mut job.runner else { return };
        let Some(id) = batch.id else { return };
        if job.request.is_none() && batch.indices.is_empty() {
            let listings = evidence.queue.into_iter().chain([evidence.accounts]);
            let tasks =
                listings.filter_map(|listing| listing.jobs.get(&id)).flat_map(BTreeMap::keys);
            batch.indices = tasks.flatten().copied().collect();
            batch.indices.sort_unstable();
            batch.indices.dedup();
        }
        if batch.indices.is_empty() {
            if let Some(outcome) = self.task(job.id, id, None, evidence) {
                job.outcome = outcome;
            }
            return;
        }
        let mut is_running = false;
        for &index in &batch.indices {
            let listed = evidence.queue.and_then(|queue| queue.task(id, Some(index)));
            if batch.ended_tasks.contains_key(&index)
                && !listed.is_some_and(|it| it.state.is_live())
            {
                continue;
            }
            match self.task(job.id, id, Some(index), evidence) {
                Some(outcome) if !outcome.state.is_live() => {
                    drop(batch.ended_tasks.insert(index, outcome))
                }
                outcome => {
                    batch.ended_tasks.remove(&index);
                    is_running |=
                        outcome.map_or(job.outcome.state, |it| it.state) == State::Running;
                }
            }
        }
        job.outcome = sum(&batch.ended_tasks, batch.indices.len(), is_running);
    }

    /// One task's outcome, or nothing while that is unknown.
    fn task(
        &mut self,
        job: JobId,
        id: u64,
        index: Option<u32>,
        evidence: &Evidence,
    ) -> Option<Outcome> {
        let exit = || Files::new(evidence.journal, job).exit_code(index).map(Outcome::exited);
        let Some(queue) = evidence.queue else {
            // Only the scheduler can say whether a failure will be followed by a requeue.
            return exit().filter(|outcome| outcome.state == State::Completed);
        };
        let accounted = evidence.accounts.task(id, index).filter(|it| !it.state.is_live());
        let outcome = match queue.task(id, index) {
            Some(listed) if listed.state == State::Completed => {
                Some(accounted.unwrap_or(listed).clone())
            }
            Some(listed) => Some(listed.clone()),
            None => accounted.cloned().or_else(exit),
        };
        let outcome = outcome.unwrap_or_else(|| {
            Outcome::from(State::Vanished).with_detail("the scheduler has no record of it")
        });
        if !matches!(outcome.state, State::Vanished | State::Preempted | State::NodeFailed) {
            self.doubted_since.remove(&(job, index));
            return Some(outcome);
        }
        let since = self.doubted_since.entry((job, index)).or_insert_with(Instant::now);
        (since.elapsed() >= DOUBT).then_some(outcome)
    }
}

/// An array's outcome: that of its first failed task, once all have ended.
fn sum(ended: &BTreeMap<u32, Outcome>, tasks: usize, is_running: bool) -> Outcome {
    let failed: Vec<_> = ended.iter().filter(|(_, it)| it.state != State::Completed).collect();
    if ended.len() < tasks {
        let state = if is_running { State::Running } else { State::Queued };
        return Outcome::from(state)
            .with_detail(format!("{} of {tasks} tasks have ended", ended.len()));
    }
    let Some((_, first)) = failed.first() else {
        return Outcome::exited(0).with_detail(format!("all {tasks} tasks"));
    };
    let named: Vec<_> = failed.iter().take(20).map(|(index, _)| index.to_string()).collect();
    let more = if failed.len() > named.len() { ", …" } else { "" };
    let detail =
        format!("{} of {tasks} tasks did not complete: {}{more}", failed.len(), named.join(", "));
    (*first).clone().with_detail(detail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_and_preemption_are_ends_only_once_they_last() {
        let folder = tempfile::tempdir().unwrap();
        let (journal, accounts) = (&Folder::open(folder.path()).unwrap(), &Listing::default());
        let mut watch = Watch::default();
        let see = |watch: &mut Watch, queue: Option<&str>| {
            let queue = queue.map(Listing::of_queue);
            let evidence = Evidence { queue: queue.as_ref(), accounts, journal };
            watch.task(JobId(1), 7, None, &evidence).map(|outcome| outcome.state)
        };
        assert_eq!(see(&mut watch, None), None);
        assert_eq!(see(&mut watch, Some("7|7|N/A|PREEMPTED|0|None|a|")), None);
        assert_eq!(see(&mut watch, Some("7|7|N/A|PENDING|0|None|a|")), Some(State::Queued));
        assert_eq!(see(&mut watch, Some("")), None);
        watch.doubted_since.values_mut().for_each(|since| *since -= DOUBT);
        assert_eq!(see(&mut watch, None), None);
        assert_eq!(see(&mut watch, Some("")), Some(State::Vanished));
        journal.write("exits/j1", "3\n").unwrap();
        assert_eq!(see(&mut watch, None), None);
        assert_eq!(see(&mut watch, Some("")), Some(State::Failed));
    }
}
