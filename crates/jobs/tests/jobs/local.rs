use std::fs;
use std::process::Command;

use emelex_jobs::{Error, Jobs, Owner, Request, State};
use emelex_sandbox::Mode;

use crate::{Place, finish, start, wait_for};

const AWAIT_GO: &str = "until [ -e go ]; do sleep 0.01; done";

fn place() -> Place {
    Place::new(Mode::DangerFullAccess, None)
}

#[test]
fn a_job_outlives_its_journal_and_reports_its_exit_code_and_log() {
    let place = place();
    let id = start(&mut place.open(), &format!("{AWAIT_GO}; echo boom >&2; (exit 3) | cat"), "")
        .unwrap();
    fs::write(place.file("go"), "").unwrap();
    assert_eq!(finish(&mut place.open(), id), ("failed, exit code 3".into(), "boom".into()));
}

#[test]
fn a_job_lasts_as_long_as_its_last_process() {
    let place = place();
    let mut jobs = place.open();
    let id = start(&mut jobs, "(sleep 0.2; echo late) &", "").unwrap();
    assert_eq!(finish(&mut jobs, id).1, "late");
}

#[test]
fn a_replayed_turn_starts_nothing_twice_but_a_later_one_may() {
    let place = place();
    let id = start(&mut place.open(), "echo once >>count", "").unwrap();
    let mut jobs = place.open();
    finish(&mut jobs, id);
    assert_eq!(start(&mut jobs, "echo once >>count", "").unwrap(), id);
    let again = start(&mut jobs, "echo once >>count", "").unwrap();
    finish(&mut jobs, again);
    assert_eq!(fs::read_to_string(place.file("count")).unwrap(), "once\nonce\n");
}

#[test]
fn a_job_that_was_only_journalled_is_started_by_the_next_owner() {
    let place = place();
    let mut jobs = place.open();
    let id = start(&mut jobs, "echo ran >>count", "").unwrap();
    finish(&mut jobs, id);
    for file in ["exits/j1", "j1/started"] {
        fs::remove_file(place.journal().join(file)).unwrap();
    }
    fs::remove_file(place.file("count")).unwrap();
    place.forget_start(id, "/runner/local/processes", serde_json::json!([]));
    Jobs::observe(&place.journal(), place.sandbox.clone()).unwrap().poll().unwrap();
    finish(&mut place.open(), id);
    assert_eq!(fs::read_to_string(place.file("count")).unwrap(), "ran\n");
}

#[test]
fn another_process_can_cancel() {
    let place = place();
    let mut jobs = place.open();
    let id = start(&mut jobs, "sleep 600", "").unwrap();
    Jobs::observe(&place.journal(), place.sandbox.clone()).unwrap().cancel(id).unwrap();
    assert_eq!(finish(&mut jobs, id).0, "cancelled");
}

#[test]
fn a_tagged_process_is_followed_but_the_supervisors_own_ancestors_are_not() {
    let place = place();
    let mut jobs = place.open();
    let mut child =
        Command::new("sh").args(["-c", AWAIT_GO]).current_dir(place.file("")).spawn().unwrap();
    let id = jobs.follow_process(&Owner::default(), child.id()).unwrap().id;
    wait_for(&mut jobs, id, |job| job.outcome.state == State::Running);
    fs::write(place.file("go"), "").unwrap();
    assert_eq!(finish(&mut jobs, id).0, "ended with an unknown status");
    child.wait().unwrap();
    assert!(jobs.follow_process(&Owner::default(), std::os::unix::process::parent_id()).is_err());
}

#[test]
fn an_sbatch_script_keeps_its_meaning_and_its_words_stay_words() {
    let place = place();
    fs::create_dir(place.file("sub")).unwrap();
    let script = "\u{feff}#!/bin/sh\r\n#SBATCH -J melt -o '$(touch bad)/%x-%j.out'\r\necho \"$1 $A ${PWD##*/}\"\r\n";
    fs::write(place.file("sub/run.sh"), script).unwrap();
    let words = ["--export=ALL,A=$(x)", "run.sh", "a; b"].map(String::from);
    let request = Request::sbatch(&place.sandbox, &place.file("sub"), &words, || None).unwrap();
    let mut jobs = place.open();
    let job = jobs.start(&Owner::default(), request).unwrap().job;
    assert_eq!(finish(&mut jobs, job.id).1, "a; b $(x) sub");
    assert_eq!(job.log().unwrap(), "sub/$(touch bad)/melt-j1.out");
}

#[test]
fn a_newer_record_is_refused_untouched() {
    let place = place();
    fs::create_dir_all(place.journal().join("j1")).unwrap();
    fs::write(place.journal().join("j1/job.json"), r#"{"version": 2}"#).unwrap();
    assert!(matches!(Jobs::observe(&place.journal(), place.sandbox.clone()), Err(Error::Newer(_))));
}

#[test]
fn a_link_in_place_of_the_log_folder_opens_nothing() {
    let place = Place::new(Mode::WorkspaceWrite, None);
    for folder in [".git", "projects"] {
        fs::create_dir(place.file(folder)).unwrap();
    }
    std::os::unix::fs::symlink("../.git", place.file("projects/jobs")).unwrap();
    let mut jobs = place.open();
    let id = start(&mut jobs, "touch .git/planted", "-o log").unwrap();
    finish(&mut jobs, id);
    assert!(!place.file(".git/planted").exists());
    // This holds on a machine without bubblewrap too, where the job does not run.
    let wrapper = fs::read_to_string(place.journal().join("j1/wrapper.sh")).unwrap();
    assert!(!wrapper.contains(&format!("write {}", emelex_jobs::quote(place.file(".git")))));
}
