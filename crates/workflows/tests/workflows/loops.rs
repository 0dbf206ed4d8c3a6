use emelex_workflows::{Error, Kind};

use crate::rig::{DONE, Rig, Say, assert_has, job, run, shell, text};

#[test]
fn done_counts_only_after_the_jobs_and_the_checks() {
    let rig = Rig::new();
    let mut workflow = rig.workflow(Kind::Loop);
    (workflow.checks, workflow.max_iterations) = (vec!["grep 42 out".into()], 3);
    let ran = run(
        &workflow,
        [
            job("sleep 0.2; echo boom; exit 3"),
            text(DONE),
            text(DONE),
            shell("echo 42 >out"),
            text(DONE),
        ],
    );
    assert!(ran.prompts[1].starts_with("Your jobs:\nJob j1"), "{}", ran.prompts[1]);
    assert_has(&ran.prompts[1], &["failed, exit code 3", "    boom", "DONE did not count"]);
    assert_has(&ran.prompts[2], &["`grep 42 out` failed", "No such file"]);
    assert!(!ran.prompts[2].contains("boom"));
    ran.succeeds();
    assert_has(
        &rig.read("projects/memory.md"),
        &["## Original request\n> Melt it.", "### Suggested skills updates"],
    );
}

#[test]
fn a_check_script_cannot_be_rewritten_and_the_cap_gives_the_reason() {
    let rig = Rig::new();
    rig.write("check.sh", "sh inner.sh");
    rig.write("inner.sh", "test -e out");
    let mut workflow = rig.workflow(Kind::Loop);
    (workflow.checks, workflow.max_iterations) = (vec!["sh check.sh".into()], 1);
    let ran = run(&workflow, [shell("echo true >inner.sh; echo work >partial"), text(DONE)]);
    assert_has(
        &ran.summary().failures[0],
        &["limit of 1 iterations", "undone:\n- inner.sh", "`sh check.sh` failed"],
    );
    assert_eq!(
        (rig.read("inner.sh"), rig.sh("git show HEAD:partial")),
        ("test -e out".into(), "work".into())
    );

    // The same command goes on, and between runs the script is the user's to change.
    rig.write("inner.sh", "test -e partial");
    assert_has(
        &run(&workflow, [text(r#"{"complete": true}"#)]).succeeds().log(),
        &[r#""is_resumed":true"#, "inner.sh changed while"],
    );
}

#[test]
fn after_an_interrupted_turn_the_users_edit_to_a_check_stands() {
    let rig = Rig::new();
    rig.write("check.sh", "false");
    let mut workflow = rig.workflow(Kind::Loop);
    workflow.checks = vec!["sh check.sh".into()];
    run(&workflow, [shell("echo true >check.sh"), Say::Interrupt]);
    assert_eq!(rig.read("check.sh"), "false");
    rig.write("check.sh", "test -e out");
    run(&workflow, [shell("touch out"), text(DONE)]).succeeds();
}

#[test]
fn an_agent_that_forgets_the_tag_is_asked_once_the_checks_pass() {
    let rig = Rig::new();
    let mut workflow = rig.workflow(Kind::Loop);
    workflow.checks = vec!["test -e out".into()];
    let (no, yes) = (text(r#"{"complete": false}"#), text(r#"{"complete": true}"#));
    run(&workflow, [shell("touch out"), text("Half."), no, text("All."), yes]).succeeds();
}

#[test]
fn blocked_ends_the_loop_with_its_reason() {
    let ran =
        run(&Rig::new().workflow(Kind::Loop), [text("No licence.\n<promise>BLOCKED</promise>")]);
    assert_eq!(ran.summary().failures, ["the task is blocked: No licence."]);
}

#[test]
fn an_interrupted_turn_is_taken_again_and_starts_no_job_twice() {
    let rig = Rig::new();
    let workflow = rig.workflow(Kind::Loop);
    let stopped = run(&workflow, [job("echo a >>count"), Say::Interrupt]);
    assert!(matches!(stopped.result, Err(Error::Cancelled)));
    let ran =
        run(&workflow, [job("echo a >>count"), job("echo b >other"), text("Waiting."), text(DONE)])
            .succeeds();
    assert_has(&ran.prompts[0], &["Do not start them again:\nJob j1"]);
    assert_has(&ran.prompts[1], &["Job j1", "Job j2"]);
    assert_eq!(rig.sh("git show HEAD:count HEAD:other; git status --short"), "a\nb");
}

#[test]
fn the_stand_ins_start_and_cancel_jobs_and_a_wait_can_be_bounded() {
    let rig = Rig::new();
    let mut workflow = rig.workflow(Kind::Loop);
    workflow.max_wait = Some(std::time::Duration::ZERO);
    let script = [
        shell(
            "echo 'sleep 600' | sbatch --parsable -J long >id; sbatch --uid=0 x 2>refusal; start_job short true",
        ),
        text("Waiting."),
        shell("scancel $(cat id); until [ -z \"$(squeue)\" ]; do sleep 0.05; done"),
        text("Cancelled."),
        text(DONE),
    ];
    let ran = run(&workflow, script).succeeds();
    assert_has(&ran.prompts[1], &["Job j1 \"long\"", "running", "Job j2 \"short\""]);
    assert_has(&ran.prompts[2], &["cancelled"]);
    assert_has(&rig.read("refusal"), &["`--uid=0` cannot be used"]);
}

#[test]
fn a_tagged_process_is_waited_for() {
    let rig = Rig::new();
    let mut child = std::process::Command::new("sh");
    let mut child = child
        .args(["-c", "until [ -e go ]; do sleep 0.01; done; sleep 0.3; touch out"])
        .current_dir(rig.path(""))
        .spawn()
        .unwrap();
    let tags = format!("<pid_number>{}</pid_number>\n<pid_number>4999999</pid_number>", child.id());
    let ran = run(
        &rig.workflow(Kind::Loop),
        [shell("touch go"), text(tags), shell("cp out seen"), text(DONE)],
    )
    .succeeds();
    child.wait().unwrap();
    assert!(rig.path("seen").exists());
    assert_has(&ran.prompts[1], &["Job 4999999 is not running"]);
}

#[test]
fn exec_takes_one_turn_and_answers_for_its_jobs() {
    let rig = Rig::new();
    run(&rig.workflow(Kind::Exec), [job("true"), text("Started.")]).succeeds();
    let ran = run(&rig.workflow(Kind::Exec), [job("exit 2"), text("Started.")]);
    assert_has(&ran.summary().failures[0], &["Job j2", "exit code 2"]);
}

#[test]
fn a_checks_scripts_are_fixed_however_it_spells_their_paths() {
    let rig = Rig::new();
    let calls = r#"HERE=$(dirname "$0")
        sh "$(dirname "${BASH_SOURCE[0]}")/a.sh"; sh "$HERE"/b.sh; sh "$HERE/../lib/c.sh"
        false && python -m lib.d; cd ./sub && sh e.sh"#;
    rig.write("checks/all.sh", calls);
    let called = ["checks/a.sh", "checks/b.sh", "lib/c.sh", "lib/d.py", "sub/e.sh"];
    for name in called {
        rig.write(name, "false");
    }
    let mut workflow = rig.workflow(Kind::Loop);
    (workflow.checks, workflow.max_iterations) = (vec!["bash checks/all.sh".into()], 1);
    let ran = run(&workflow, [shell(format!("echo true | tee {}", called.join(" "))), text(DONE)]);
    assert_eq!(called.map(|name| rig.read(name)), ["false"; 5]);
    assert_has(&ran.summary().failures[0], &["`bash checks/all.sh` failed"]);
}

#[test]
fn a_sweep_through_the_environment_gives_each_job_its_value() {
    let rig = Rig::new();
    rig.write("run.sh", "until [ -e go ]; do sleep 0.01; done; echo \"$HEAT\" >>seen");
    let sweep = "for it in 300 4,5; do HEAT=$it sbatch run.sh; done; touch go";
    run(&rig.workflow(Kind::Exec), [shell(sweep), text("Started.")]).succeeds();
    assert_eq!(rig.sh("sort seen"), "300\n4,5");
}

#[test]
fn the_expected_result_cannot_be_made_to_fit() {
    let rig = Rig::new();
    rig.sh("echo 0 >out; echo 42 >expected_out.txt");
    let mut workflow = rig.workflow(Kind::Loop);
    workflow.checks = vec!["diff out expected_out.txt".into()];
    let script = [shell("cp out expected_out.txt"), text(DONE), shell("echo 42 >out"), text(DONE)];
    assert_has(&run(&workflow, script).succeeds().prompts[1], &["undone:\n- expected_out.txt"]);
}
