//! The workflow commands, unconfined and with local jobs. The rigs add the sandbox and SLURM.

use std::fs;

use serde_json::json;

use crate::support::script::{Script, Step, call, say, shell};
use crate::support::{Home, press_ctrl_c, wait_until};

const DONE: &str = "<promise>DONE</promise>";

fn home(script: &Script) -> Home {
    let home = script.home();
    home.run("agent --bypass-sandbox").succeeds();
    home
}

fn job(command: &str) -> Step {
    call("start_job", json!({"command": command, "name": "melt"}))
}

#[test]
fn bad_requests_are_refused_before_anything_is_written() {
    let home = home(&Script::of([]));
    home.run("exec gaol.md --init-git").fails(2, &["no file `gaol.md`"]);
    home.run("loop go --no-init-git").fails(1, &["not in a Git repository", "--init-git"]);
    home.run("loop go --detach").fails(1, &["not in a Git repository"]);
    fs::write(home.path().join("bad.json"), "{\n\"max_jobs\": -1}").unwrap();
    home.run("loop go --init-git --hpc-profile ../home/bad.json")
        .fails(1, &["bad.json:2: `max_jobs`"]);
    home.run("hpc set ../home/bad.json").fails(1, &["bad.json:2: `max_jobs`"]);
    let bare = home.with_variable("PATH", "/nowhere");
    if cfg!(target_os = "linux") {
        bare.run("exec go --init-git --sandbox workspace-write")
            .fails(1, &["cannot be confined", "--bypass-sandbox"]);
    }
    assert_eq!(fs::read_dir(bare.work()).unwrap().count(), 0);
}

#[test]
fn a_stopped_loop_reattaches_and_jobs_can_be_seen_and_cancelled_meanwhile() {
    let script = Script::of([
        job("echo melting; sleep 600"),
        say("Waiting."),
        say("It was cancelled.\n<promise>BLOCKED</promise>"),
    ]);
    let home = home(&script);
    let child = home.command("loop go --init-git").spawn().unwrap();
    let has_waited =
        || fs::read_dir(home.path().join("workspaces")).is_ok() && script.requests().len() == 2;
    wait_until(|| has_waited() && home.run("jobs logs j1").stdout == "melting\n");
    home.run("exec other").fails(1, &["another run owns this repository", &child.id().to_string()]);
    press_ctrl_c(&child);
    assert_eq!(child.wait_with_output().unwrap().status.code(), Some(130));

    assert_eq!(home.run("--json jobs list").succeeds().last_record()["state"], "running");
    home.run("jobs cancel j2").fails(1, &["no job j2"]);
    home.run("jobs cancel j1").succeeds();
    assert!(home.run("jobs list --all").succeeds().stdout.contains("cancelled"));
    home.run("loop go").fails(1, &["Continuing loop", "the task is blocked: It was cancelled."]);
    assert!(
        script.last_heard().contains("cancelled\n") || script.last_heard().contains("cancelled.")
    );
}

#[test]
fn a_detached_loop_finishes_by_itself() {
    let script = Script::of([shell("touch out"), say(DONE)]);
    let home = home(&script);
    let started = home
        .run_with_input("--json loop --detach --init-git --check=true", b"From standard input")
        .succeeds();
    let log = || fs::read_to_string(started.last_record()["log"].as_str().unwrap()).unwrap();
    wait_until(|| log().contains(r#""type":"run_ended""#));
    assert!(
        log().contains(r#""failures":[]"#) && log().contains(r#""type":"tool_call""#),
        "{}",
        log()
    );
    assert!(script.requests()[0].to_string().contains("From standard input"));
}

#[test]
fn a_project_can_only_tighten_the_sandbox() {
    let home = Home::new();
    let mode = |project: &str| {
        fs::write(home.work().join(".emelex.toml"), project).unwrap();
        home.run("--json agent")
    };
    assert_eq!(
        mode("sandbox.mode = 'danger-full-access'").last_record()["sandbox"],
        "workspace-write"
    );
    assert_eq!(mode("sandbox.mode = 'read-only'").last_record()["sandbox"], "read-only");
    mode("sandbox.writable_roots = ['/']").fails(1, &["a project file cannot hold"]);
}

#[test]
fn chat_routes_to_a_package_and_otherwise_leaves_the_workspace_alone() {
    let index = "projects/package/skills/index/SKILL.md";
    let script =
        Script::of([say("Hello."), call("read_file", json!({"path": index})), say("Read.")]);
    let home = script.home();
    let skills = home.path().with_file_name("meep/skills/index");
    fs::create_dir_all(&skills).unwrap();
    fs::write(
        skills.join("SKILL.md"),
        "---\ndescription: Photonic cavities\n---\nUse reduced units.",
    )
    .unwrap();
    home.run("packages install ../meep").succeeds();
    home.run("chat --package other hello").fails(1, &["`other` is not installed"]);
    home.run("chat hello").succeeds();
    assert_eq!(fs::read_dir(home.work()).unwrap().count(), 0);

    let routed = home.run_with_input("chat", b"Model two photonic cavities").succeeds();
    assert!(routed.stderr.contains("Using the package meep"), "{routed:?}");
    assert!(
        script.requests()[1].to_string().contains(index)
            && script.last_heard().contains("reduced units")
    );
    assert!(home.work().join("projects/memory.md").exists());
}
