//! `emelex memory`

use std::fs;

use serde_json::{Value, json};

use crate::support::script::{Script, Step, say};
use crate::support::{Checkpoint, Home};

fn sql(home: &Home, statements: &str) {
    let database = rusqlite::Connection::open(home.path().join("memory/memory.db")).unwrap();
    database.execute_batch(statements).unwrap();
}

fn field(home: &Home, line: &str, name: &str) -> Vec<Value> {
    let records = home.run(&format!("--json memory {line}")).succeeds().records();
    records.iter().map(|record| record[name].clone()).collect()
}

#[test]
fn knowledge_has_versions_and_belongs_to_its_workspace() {
    let home = Home::new();
    fs::create_dir(home.work().join("other")).unwrap();
    for line in ["add tests cargo-nextest", "add style tabs", "add tests pytest", "pin style"] {
        home.run(&format!("memory knowledge {line}")).succeeds();
    }
    assert_eq!(field(&home, "knowledge list", "key"), ["style", "tests"]);
    assert_eq!(field(&home, "knowledge history tests", "active"), [false, true]);
    assert!(field(&home, "knowledge search nextest", "key").is_empty());
    home.run("memory knowledge activate 1 1").succeeds();
    assert_eq!(field(&home, "knowledge search \"nextest* AND (", "text"), ["cargo-nextest"]);
    home.run("memory knowledge activate tests 3").fails(1, &["no version 3"]);
    home.run("-C other memory knowledge show 1").fails(1, &["no Knowledge `1`"]);
    assert_eq!(field(&home, "export", "versions")[1].as_array().unwrap().len(), 2);
    home.run("memory knowledge forget tests").succeeds();
    assert!(field(&home, "knowledge search tests", "key").is_empty());
}

#[test]
fn a_closed_chat_is_distilled_later_and_recalled_once_where_relevant() {
    let facts = json!({"facts": [
        {"key": "Build Tool", "text": "Builds use meson."}, {"key": "style", "text": "Spaces."},
    ]});
    let script = Script::of([say("Ok."), say(&facts.to_string()), say("A."), say("B."), say("C.")]);
    let home = script.home();
    home.run("memory knowledge add style Tabs.").succeeds();
    home.run("memory knowledge pin style").succeeds();
    home.run("chat We-use-meson").succeeds();
    assert_eq!(script.requests().len(), 1);
    assert_eq!(field(&home, "work", "facts"), [2]);
    assert_eq!(field(&home, "knowledge list", "text"), ["Tabs.", "Builds use meson."]);

    home.run("chat Hello").succeeds();
    assert!(script.last_heard().contains("Tabs.") && !script.last_heard().contains("meson"));
    home.run("resume How-do-I-build?").succeeds();
    assert!(
        script.last_heard().contains("build-tool: Builds use meson.")
            && !script.last_heard().contains("Tabs.")
    );
    home.run("resume Build").succeeds();
    assert_eq!(script.last_heard(), "Build");
}

#[test]
fn a_job_backs_off_fails_for_good_and_can_be_retried() {
    assert_eq!(field(&Home::new(), "work", "distilled"), [0], "no job needs no model");
    let refusal = Step::Status(400, "no such luck");
    let script = Script::of([
        say("Ok."),
        refusal.clone(),
        say("not JSON"),
        refusal,
        say(r#"{"facts": []}"#),
    ]);
    let home = script.home();
    home.run("chat Go").succeeds();
    for _ in 0..3 {
        assert_eq!(field(&home, "status", "failed_jobs"), [0]);
        home.run("memory work").fails(1, &["job 1 failed"]);
        home.run("memory work").succeeds();
        sql(&home, "UPDATE jobs SET due_at = 0");
    }
    home.run("memory work").succeeds();
    assert!(home.run("memory failures").succeeds().stdout.contains("no such luck"));
    home.run("memory retry 2").fails(1, &["no failed job 2"]);
    home.run("memory retry 1").succeeds();
    assert_eq!(field(&home, "work", "distilled"), [1]);
    assert_eq!(field(&home, "status", "pending_jobs"), [0]);
}

#[test]
fn a_session_is_not_sent_to_another_provider() {
    let script = Script::of([say("Done.")]);
    let home = script.home();
    home.run("chat Go").succeeds();
    sql(&home, "UPDATE session_settings SET json = replace(json, '/v1', '/elsewhere/v1')");
    home.run("memory work").fails(1, &["is not sent to", "memory.model"]);
    assert_eq!(field(&home, "status", "pending_jobs"), [1]);
}

#[test]
fn deleting_a_session_drops_its_text_and_its_cached_state() {
    let home = Home::with_model(Checkpoint::greeting());
    let cached = || {
        fs::read_dir(home.path().join("cache/prompts")).map_or(0, |files| {
            files
                .flatten()
                .filter(|file| file.path().extension().is_some_and(|end| end == "state"))
                .count()
        })
    };
    home.run_with_input("chat --no-tools", "private words ".repeat(50).as_bytes()).succeeds();
    let id = field(&home, "sessions list", "id")[0].as_str().unwrap().to_owned();
    assert!(
        home.run(&format!("memory sessions show {id}")).succeeds().stdout.contains("private words")
    );
    assert!(cached() > 0);
    home.run(&format!("memory sessions delete {id}")).succeeds();
    assert_eq!(cached(), 0);
    let bytes = fs::read(home.path().join("memory/memory.db")).unwrap();
    assert!(!String::from_utf8_lossy(&bytes).contains("private words"));
    home.run(&format!("memory sessions show {id}")).fails(1, &["no single Session"]);
}

#[test]
fn old_sessions_go_only_if_a_retention_is_set() {
    let script = Script::of([say("Old."), say("New.")]);
    let home = script.home();
    home.run("chat old").succeeds();
    sql(&home, "UPDATE sessions SET updated_at = updated_at - 3 * 86400000");
    home.run("chat new").succeeds();
    home.run("memory gc").succeeds();
    assert_eq!(field(&home, "sessions list --all", "title"), ["new", "old"]);
    home.configure("[memory]\nretention_days = 2\n");
    home.run("memory gc").succeeds();
    assert_eq!(field(&home, "sessions list", "title"), ["new"]);
}

#[test]
fn a_newer_or_damaged_database_is_refused_untouched() {
    let home = Home::new();
    home.run("memory knowledge add a b").succeeds();
    let path = home.path().join("memory/memory.db");
    let sound = fs::read(&path).unwrap();
    sql(&home, "PRAGMA user_version = 99");
    let newer = fs::read(&path).unwrap();
    let mut scribbled = sound.clone();
    scribbled[5 * 4096..][..4096].fill(0xa5);
    let cases = [
        (newer, "newer Emelex"),
        (scribbled, "damaged"),
        (sound[..sound.len() / 2].to_vec(), "damaged"),
        (b"not a database, but something that matters".to_vec(), "damaged"),
    ];
    for (bytes, complaint) in cases {
        fs::write(&path, &bytes).unwrap();
        for line in ["memory status", "memory gc", "memory knowledge add c d", "resume Go"] {
            home.run(line).fails(1, &[complaint, "untouched"]);
        }
        assert!(fs::read(&path).unwrap() == bytes);
    }
}

#[test]
fn a_damaged_session_does_not_hold_back_the_rest_of_an_export() {
    let script = Script::of([say("Sound."), say("Doomed.")]);
    let home = script.home();
    for line in ["chat first", "chat second", "memory knowledge add style Tabs."] {
        home.run(line).succeeds();
    }
    sql(&home, "UPDATE messages SET json = replace(json, 'Doomed', 'Damned')");
    let export = home.run("memory export").fails(1, &["damaged Sessions"]).stdout;
    assert!(export.contains("Sound.") && export.contains("Tabs."), "{export}");
}

#[test]
fn a_server_that_refuses_the_thinking_switch_is_asked_without_it() {
    let refusal = Step::Status(400, "Unknown parameter: chat_template_kwargs");
    let script = Script::of([say("Ok."), refusal, say(r#"{"facts": []}"#)]);
    let home = script.home();
    home.run("chat Go").succeeds();
    assert_eq!(field(&home, "work", "distilled"), [1]);
    assert_eq!(script.requests()[2]["chat_template_kwargs"], Value::Null);
}
