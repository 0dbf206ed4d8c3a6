//! What a run may ask for.

use emelex_sandbox::Sandbox;

use crate::profile::DEFAULT_MAX_JOBS;
use crate::{Job, Profile, Request, State};

/// Applies the profile to a request, and says whether the job enters the sandbox.
pub fn apply(
    request: &mut Request,
    profile: Option<&Profile>,
    sandbox: &Sandbox,
) -> crate::Result<bool> {
    let refuse = |why: &str| Err(crate::Error::Refused(why.into()));
    let Some(profile) = profile else {
        if request.options.get("array").or(request.options.get("dependency")).is_some() {
            return refuse(
                "this run has no cluster, so no arrays or dependencies; use a shell loop",
            );
        }
        return Ok(sandbox.is_confined());
    };
    request.options = profile.options()?.overridden_by(std::mem::take(&mut request.options));
    if request.options.hours().is_none() {
        return refuse("it has no time limit; add --time=HH:MM:SS");
    }
    match request.options.nodes() {
        _ if !sandbox.is_confined() => Ok(false),
        None | Some(1) => {
            request.options.set("nodes", "1");
            Ok(true)
        }
        Some(_) if profile.allow_unconfined_jobs => Ok(false),
        Some(_) => refuse(
            "a job on several nodes cannot be sandboxed, and the HPC profile does not set \
            allow_unconfined_jobs; use one node",
        ),
    }
}

/// Refuses a job that would take a run past the profile's limits.
pub fn admit(new: &Job, others: &[Job], profile: Option<&Profile>) -> Result<(), String> {
    let most = profile.map_or(DEFAULT_MAX_JOBS, |profile| profile.max_jobs).get() as usize;
    let live: usize =
        others.iter().filter(|job| job.is_live() && job.request.is_some()).map(slots).sum();
    if live + slots(new) > most {
        return Err(format!(
            "{live} jobs are live and this adds {}, but max_jobs is {most}; wait for some to end",
            slots(new)
        ));
    }
    let used: f64 =
        others.iter().filter(|job| job.owner.run == new.owner.run).map(core_hours).sum();
    match profile.map(|profile| profile.max_core_hours) {
        Some(most) if used + core_hours(new) > most => Err(format!(
            "it reserves {:.1} core hours and the run has used or reserved {used:.1}, but max_core_hours \
            is {most}; ask for less time or fewer cores",
            core_hours(new)
        )),
        _ => Ok(()),
    }
}

/// How many of a job's tasks are, or can be, in the queue.
pub fn slots(job: &Job) -> usize {
    job.batch()
        .map_or(1, |batch| batch.indices.len().saturating_sub(batch.ended_tasks.len()).max(1))
}

/// A live job counts with its whole time limit, and an ended one with no more than it was in the journal.
fn core_hours(job: &Job) -> f64 {
    let Some(request) = job.request.as_ref().filter(|_| job.is_batch()) else { return 0.0 };
    let limit = request.options.hours().unwrap_or_default();
    let hours = match job.ended {
        _ if job.outcome.state == State::Rejected => 0.0,
        Some(ended) => limit.min(ended.duration_since(job.created).as_secs_f64().max(0.0) / 3600.0),
        None => limit,
    };
    hours * request.options.cores() * job.indices().len().max(1) as f64
}
