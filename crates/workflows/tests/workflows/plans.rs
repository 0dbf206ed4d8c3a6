use emelex_workflows::{Error, Kind, Source, Stage};
use serde_json::{Value, json};

use crate::rig::{DONE, Rig, Say, assert_has, job, run, shell, text};

const SUMMARIES: &str = "$(echo projects/research/*/summaries)";

fn plan(tasks: &Value) -> [Say; 2] {
    [(); 2].map(|()| text(json!({"assumptions": ["Reduced units"], "tasks": tasks})))
}

fn report() -> [Say; 2] {
    [text("It melted at 9."), text("It melted.")]
}

#[test]
fn tasks_overlap_follow_their_dependencies_and_are_reported_as_they_went() {
    let rig = Rig::new();
    let tasks = json!([
        {"id": "plot", "objective": "Plot", "depends_on": ["melt"], "plot_requirements": ["T"], "checks": ["true"]},
        {"id": "melt", "objective": "Melt", "checks": ["test -s T.dat"]},
        {"id": "quench", "objective": "Quench"},
        {"id": "anneal", "objective": "Anneal", "depends_on": ["quench"]},
    ]);
    let results = "- t | temperature | 1.65 | N=4 | T.dat\\n- u | energy | 7 | N=4 | T.dat";
    let work = [
        job("until [ -e go ] || [ -e ../go ]; do sleep 0.01; done; echo 1.647 >T.dat"),
        text("Waiting."),
        // Only a task that works while the first one waits can let its job end.
        shell("touch ../go"),
        text("No data.\n<promise>BLOCKED</promise>"),
        shell(format!(
            "awk '1; /^### Key results/ {{ print \"{results}\" }}' projects/memory.md >m; mv m projects/memory.md"
        )),
        text(DONE),
        text(DONE),
        shell(format!(
            "mkdir {SUMMARIES}/plot; echo 'echo \"<svg/>\" >\"T plot.svg\"' >{SUMMARIES}/plot/run_plot.sh"
        )),
        text(DONE),
    ];
    let ran =
        run(&rig.workflow(Kind::Research), plan(&tasks).into_iter().chain(work).chain(report()));
    assert_has(&ran.prompts[6], &["plot/run_plot.sh is missing"]);
    assert_eq!(ran.summary().failures.len(), 2);

    let report = rig.read(ran.summary().report.as_ref().unwrap());
    let commit = rig.sh("git log -1 --format=%H -- T.dat");
    let expected = [
        "2 of 4 tasks are done. **Not done: quench, anneal.**",
        "no check that tests the work: plot.",
        "| quench |  | blocked | 1 | No data. |",
        "SHA-256 `",
        &format!("commit `{commit}`. The value appears in it."),
        "**The value does not appear in it.**",
        "`true` was written by the model, and passed. **It passed before any work.**",
        "![T plot.svg](../../../T%20plot.svg)",
        "It melted.",
    ];
    assert_has(&report, &expected);
    let rerun = "test -z \"$(git status --short)\"; git clone -q . ../clone; cd ../clone; rm T.dat *.svg; cd projects; research/*/00_run_all.sh; cat ../T*";
    assert_eq!(rig.sh(&format!("LC_ALL=C; {rerun}")), "<svg/>\n1.647");
}

#[test]
fn an_edited_plan_is_used_a_bad_one_is_kept_and_a_restart_deletes_nothing() {
    let rig = Rig::new();
    let mut workflow = rig.workflow(Kind::Reproduce);
    workflow.stage = Stage::ReportOnly;
    assert!(matches!(run(&workflow, []).result, Err(Error::NothingToReport)));
    workflow.stage = Stage::PlanOnly;
    let tasks = json!([{"id": "a", "objective": "First", "checks": ["test -e never"]}]);
    let ran = run(&workflow, [text(r#"{"tasks": []}"#)].into_iter().chain(plan(&tasks))).succeeds();
    assert_has(&ran.prompts[1], &["refused", "from 1 to 500 tasks"]);
    let path = ran.summary().plan.clone().unwrap();
    let (name, original) = (path.to_str().unwrap(), rig.read(&path));

    workflow.stage = Stage::All;
    let bad = original.replace("\"depends_on\": []", "\"depends_on\": [\"b\"]");
    rig.write(name, &bad);
    assert_has(
        &run(&workflow, []).result.unwrap_err().to_string(),
        &["plan.json:", "`tasks[0].depends_on`"],
    );
    assert_eq!(rig.read(&path), bad);

    rig.write(name, original.replace("First", "Edited").replace("never", "out"));
    workflow.checks = vec!["test -e last".into()];
    let weaken = format!("sed 's/test -e out/true/' '{name}' >p; mv p '{name}'");
    let work = [
        shell(weaken),
        text(DONE),
        shell("touch out"),
        text(DONE),
        shell("touch last"),
        text(DONE),
    ];
    let ran = run(&workflow, work.into_iter().chain(report())).succeeds();
    assert_has(&ran.prompts[0], &["Edited"]);
    assert_has(&ran.prompts[2], &["`test -e last` failed"]);
    let written = [
        "`test -e out` was written by the user",
        "`test -e last` was written by the user",
        "perhaps by the agent",
    ];
    assert_has(&rig.read(ran.summary().report.as_ref().unwrap()), &written);
    run(&workflow, []).succeeds();

    rig.sh("rm out");
    workflow.stage = Stage::ReportOnly;
    assert_has(&run(&workflow, report()).summary().failures[0], &["is no longer"]);

    (workflow.stage, workflow.restart) = (Stage::PlanOnly, true);
    assert_ne!(run(&workflow, plan(&tasks)).summary().plan.as_ref(), Some(&path));
    assert!(path.with_file_name("report.html").exists());
}

#[test]
fn a_paper_longer_than_the_context_is_read_in_parts() {
    let rig = Rig::new();
    let mut workflow = rig.workflow(Kind::Reproduce);
    (workflow.source, workflow.stage) =
        (Source::text("A sentence of the paper.\n".repeat(1200)), Stage::PlanOnly);
    let notes = [text("Density 0.8442"), text("Cutoff 2.5")];
    let ran =
        run(&workflow, notes.into_iter().chain(plan(&json!([{"id": "a", "objective": "A"}]))))
            .succeeds();
    assert_has(&ran.prompts[2], &["Density 0.8442\n\nCutoff 2.5"]);
}
