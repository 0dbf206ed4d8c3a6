//! Submits a job exactly once, wherever the supervisor or the scheduler is interrupted.
//!
//! `sbatch` writes to a receipt whose lock it inherits. So a receipt that is locked has an answer
//! coming, and one that is missing means that nothing was sent.

use std::fs::{File, TryLockError};
use std::time::Duration;

use emelex_sandbox::Folder;

use super::commands::Scheduler;
use super::status::Listing;
use crate::job::Runner;
use crate::wrapper::{Files, WRAPPER};
use crate::{Error, Job, Outcome, Result, State};

const RECEIPT: &str = "receipt";
/// After these, the controller may have taken the job all the same.
const UNCERTAIN: [&str; 7] = [
    "timed out",
    "unable to contact",
    "zero bytes",
    "temporarily",
    "connect",
    "unexpected message",
    "communication",
];
/// How long a busy controller gets to show a job whose submission had no answer.
const SETTLING: Duration = Duration::from_secs(60);

pub fn submit(job: &mut Job, scheduler: &Scheduler, journal: &Folder) -> Result<()> {
    let (Some(request), Some(batch)) = (&job.request, job.batch()) else { return Ok(()) };
    let files = Files::new(journal, job.id);
    let folder = files.path("").to_string_lossy().into_owned();
    let log = if batch.indices.is_empty() { "wrapper.log" } else { "wrapper_%a.log" };
    let mut arguments = request.options.arguments();
    arguments.extend([
        "--parsable".into(),
        "--export=ALL".into(),
        "--kill-on-invalid-dep=yes".into(),
        "--open-mode=append".into(),
        format!("--job-name={}", batch.tag),
        format!("--chdir={folder}"),
        format!("--output={log}"),
    ]);
    let receipt = File::create(files.path(RECEIPT))?;
    // Where locks do not work, the settling time stands in for them.
    let _ = receipt.lock();
    match scheduler.submit(&arguments, &files.path(WRAPPER), receipt) {
        Ok(()) | Err(Error::Scheduler(_)) => read_receipt(job, journal),
        Err(error) => job.outcome = Outcome::from(State::Rejected).with_detail(error.to_string()),
    }
    Ok(())
}

/// Learns what became of a submission, and says whether the job is surely not in the scheduler.
pub fn recover(job: &mut Job, queue: &Listing, journal: &Folder) -> bool {
    let files = Files::new(journal, job.id);
    let Ok(receipt) = File::open(files.path(RECEIPT)) else { return true };
    let lock = receipt.try_lock_shared();
    if matches!(lock, Err(TryLockError::WouldBlock)) {
        return false;
    }
    read_receipt(job, journal);
    let listed = job.batch().and_then(|batch| queue.ids_by_name.get(&batch.tag).copied());
    if let Some(id) = listed.or_else(|| files.started()?.parse().ok()) {
        accept(job, id);
    }
    let age = receipt.metadata().and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok());
    job.outcome.state == State::Starting && age.is_some_and(|age| age > SETTLING)
}

fn read_receipt(job: &mut Job, journal: &Folder) {
    let text = journal.tail(Files::new(journal, job.id).name(RECEIPT), 10, 2000);
    let lowercase = text.to_lowercase();
    match text.lines().find_map(|line| line.split(';').next()?.trim().parse().ok()) {
        Some(id) => accept(job, id),
        None if text.is_empty() || UNCERTAIN.iter().any(|words| lowercase.contains(words)) => {
            job.outcome.detail = "the scheduler has not answered yet".into();
        }
        None => job.outcome = Outcome::from(State::Rejected).with_detail(text.replace('\n', "; ")),
    }
}

fn accept(job: &mut Job, id: u64) {
    if let Runner::Slurm(batch) = &mut job.runner {
        batch.id = Some(id);
        job.outcome = State::Queued.into();
    }
}
