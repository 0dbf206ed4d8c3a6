//! Real processes, and with a rig the real scheduler.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

mod cluster;
mod local;
mod profile;

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use emelex_jobs::{Job, JobId, Jobs, Owner, Profile, Request, TICK, json};
use emelex_sandbox::{Mode, Sandbox};
use tempfile::TempDir;

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

struct Place {
    root: TempDir,
    sandbox: Sandbox,
    profile: Option<Profile>,
}

impl Place {
    fn new(mode: Mode, profile: Option<&str>) -> Self {
        let root = TempDir::new().unwrap();
        let work = root.path().join("it's $(work)");
        fs::create_dir(&work).unwrap();
        let profile = profile.map(|extra| {
            let text = format!(
                r#"{{"slurm_default_partition": "shared", "slurm_defaults": "--time=1:00:00",
                "slurm_resource_policy": ""{extra}}}"#
            );
            json::parse("profile.json".as_ref(), &text).unwrap()
        });
        Self { sandbox: Sandbox::new(mode, &work), root, profile }
    }

    fn open(&self) -> Jobs {
        Jobs::own(&self.journal(), self.sandbox.clone(), self.profile.clone()).unwrap()
    }

    fn journal(&self) -> PathBuf {
        self.root.path().join("the journal")
    }

    fn file(&self, name: &str) -> PathBuf {
        self.sandbox.workspace().join(name)
    }

    /// Makes a job's record as it is when the supervisor dies while starting it.
    fn forget_start(&self, id: JobId, field: &str, empty: serde_json::Value) {
        let path = self.journal().join(format!("{id}/job.json"));
        let mut record: serde_json::Value =
            serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        record["outcome"]["state"] = "starting".into();
        *record.pointer_mut(field).unwrap() = empty;
        fs::write(path, record.to_string()).unwrap();
    }
}

fn start(jobs: &mut Jobs, command: &str, options: &str) -> emelex_jobs::Result<JobId> {
    Ok(jobs.start(&Owner::default(), Request::command("test", command, options)?)?.job.id)
}

fn wait_for(jobs: &mut Jobs, id: JobId, condition: impl Fn(&Job) -> bool) -> Job {
    let start = Instant::now();
    loop {
        jobs.poll().unwrap();
        let job = jobs.find(&id.to_string()).unwrap();
        if condition(job) {
            return job.clone();
        }
        assert!(start.elapsed() < PATIENCE, "{job}");
        std::thread::sleep(TICK);
    }
}

/// Waits for a job's end, and gives its outcome and log.
fn finish(jobs: &mut Jobs, id: JobId) -> (String, String) {
    let job = wait_for(jobs, id, |job| !job.is_live());
    (job.outcome.to_string(), jobs.log_tail(&job, 20, 2000))
}
