//! These run one at a time, with accounting and without.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use emelex_jobs::{JobId, Notice, Owner, State};
use emelex_sandbox::Mode;

use crate::{Place, finish, start, wait_for};

fn place(profile: &str) -> Place {
    Place::new(Mode::WorkspaceWrite, Some(profile))
}

fn slurm(line: &str) -> String {
    let output = Command::new("sh").args(["-c", line]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// A script that stands before one of SLURM's programs, which it finds as `$real`.
struct Detour(PathBuf);

impl Detour {
    fn new(program: &str, script: &str) -> Self {
        let real = slurm(&format!("command -v {program}"));
        let path = PathBuf::from(std::env::var_os("EMELEX_RIG_DETOURS").unwrap()).join(program);
        fs::write(&path, format!("#!/bin/sh\nreal={real}\n{script}\n")).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        Self(path)
    }
}

impl Drop for Detour {
    fn drop(&mut self) {
        fs::remove_file(&self.0).unwrap();
    }
}

#[test]
#[ignore = "needs the cluster that .ci/slurm starts"]
fn jobs_end_in_every_way_and_stay_confined() {
    let place = place(r#", "setup": ["export GREETING=hello"]"#);
    let mut jobs = place.open();
    let confined =
        "echo $GREETING $SLURM_JOB_PARTITION; ! touch /etc/x 2>/dev/null && ! [ -d /run/lock ]";
    let good = start(&mut jobs, confined, "").unwrap();
    let bad = start(&mut jobs, "echo no; exit 3", "").unwrap();
    let after = format!("--dependency=afterok:{}", jobs.find("j2").unwrap().slurm_id().unwrap());
    let orphan = start(&mut jobs, "true", &after).unwrap();
    let array = start(
        &mut jobs,
        "echo task $SLURM_ARRAY_TASK_ID; [ $SLURM_ARRAY_TASK_ID != 3 ]",
        "-a 1-5:2%2",
    )
    .unwrap();
    let long = start(&mut jobs, "sleep 600", "").unwrap();
    let rejected = start(&mut jobs, "true", "-p nowhere").unwrap_err().to_string();
    assert!(rejected.contains("Invalid partition"), "{rejected}");

    assert_eq!(finish(&mut jobs, good), ("completed, exit code 0".into(), "hello shared".into()));
    assert_eq!(finish(&mut jobs, bad), ("failed, exit code 3".into(), "no".into()));
    assert_eq!(finish(&mut jobs, orphan).0, "cancelled");
    let failed = "failed, exit code 1 (1 of 3 tasks did not complete: 3)";
    assert_eq!(finish(&mut jobs, array), (failed.into(), "task 3".into()));

    let id =
        wait_for(&mut jobs, long, |job| job.outcome.state == State::Running).slurm_id().unwrap();
    slurm(&format!("scontrol requeue {id}"));
    wait_for(&mut jobs, long, |job| {
        assert!(job.is_live(), "{job}");
        job.outcome.state == State::Queued
    });
    jobs.cancel(long).unwrap();
    assert_eq!(finish(&mut jobs, long).0, "cancelled");
}

#[test]
#[ignore = "needs the cluster that .ci/slurm starts"]
fn mpi_ranks_talk_inside_the_sandbox() {
    let place = place("");
    let mut jobs = place.open();
    fs::write(place.file("in"), "region r block 0 4 0 4 0 4\ncreate_box 1 r\n").unwrap();
    let id = start(&mut jobs, "mpirun --allow-run-as-root -n 2 lmp -in in", "-n 2").unwrap();
    let (outcome, log) = finish(&mut jobs, id);
    assert!(outcome.starts_with("completed") && log.contains("1 by 1 by 2 MPI"), "{log}");
}

#[test]
#[ignore = "needs the cluster that .ci/slurm starts"]
fn the_profiles_limits_hold() {
    let mut jobs = place(r#", "max_jobs": 3, "max_core_hours": 10"#).open();
    for (options, reason) in [
        ("--array=1-4", "max_jobs is 3"),
        ("-n 4 --time=3:00:00", "max_core_hours is 10"),
        ("--array=1-3 -c 4", "reserves 12.0 core hours"),
        ("--nodes=2", "allow_unconfined_jobs"),
    ] {
        let error = start(&mut jobs, "true", options).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
    assert!(jobs.all().is_empty());
}

#[test]
#[ignore = "needs the cluster that .ci/slurm starts"]
fn a_submission_without_an_answer_is_found_and_an_outage_ends_nothing() {
    let place = place("");
    let mut jobs = place.open();
    let timeout = "echo 'error: Socket timed out on send/recv operation' >&2; exit 1";
    let detours = [
        Detour::new("sbatch", &format!("$real \"$@\" >/dev/null; {timeout}")),
        Detour::new("squeue", timeout),
    ];
    let id = start(&mut jobs, "echo ran >>count; exit 4", "").unwrap();
    assert!(matches!(jobs.poll().unwrap()[..], [Notice::Outage(_)]));
    assert_eq!(jobs.all()[0].outcome.state, State::Starting);
    drop(detours);
    assert_eq!(finish(&mut place.open(), id).0, "failed, exit code 4");

    // Now the scheduler has forgotten the job, and its id never reached the journal.
    place.forget_start(id, "/runner/slurm/id", serde_json::Value::Null);
    let _forgetful = Detour::new("squeue", "true");
    assert_eq!(finish(&mut place.open(), id).0, "failed, exit code 4");
    assert_eq!(fs::read_to_string(place.file("count")).unwrap(), "ran\n");
}

#[test]
#[ignore = "needs the cluster that .ci/slurm starts"]
fn a_thousand_jobs_take_two_calls_a_poll() {
    let place = place(r#", "max_jobs": 1000"#);
    let mut jobs = place.open();
    for number in 0..1000 {
        start(&mut jobs, &format!("echo {number}"), "--begin=now+1hour --time=1").unwrap();
    }
    let first = jobs.all()[0].slurm_id().unwrap();
    slurm(&format!("scancel $(seq {first} {})", first + 49));
    let calls = place.file("calls");
    let count = format!("echo $real >>{}; exec $real \"$@\"", emelex_jobs::quote(&calls));
    let detours = ["squeue", "sacct", "scontrol"].map(|program| Detour::new(program, &count));
    let clock = Instant::now();
    jobs.poll().unwrap();
    println!("one poll of 1,000 jobs, 50 of them newly ended: {:?}", clock.elapsed());
    jobs.poll().unwrap();
    assert_eq!(fs::read_to_string(calls).unwrap().lines().count(), 2);
    assert_eq!(jobs.all().iter().filter(|job| job.is_live()).count(), 950);
    drop(detours);
    slurm("scancel --me");

    let tagged = jobs.follow_batch(&Owner::default(), first, None).unwrap().id;
    assert_eq!(tagged, JobId(1001));
    assert_eq!(finish(&mut place.open(), tagged).0, "cancelled");
}
