//! Sessions under `kill -9`, rivals and a full disk.

use std::collections::HashSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::script::{Script, Step, last_message, say, shell};
use crate::support::{Home, Outcome, wait_until};

const WORKERS: u64 = 4;
const KILLS_EACH: usize = 50;

/// Answers each message with two calls that each leave a number that is never used again.
fn counting_script() -> Script {
    let next = AtomicUsize::new(0);
    Script::deciding(move |request| {
        let mark = || {
            let number = next.fetch_add(1, Ordering::Relaxed);
            ("shell", json!({"command": format!("echo {number} >> ran; echo ran {number}")}))
        };
        match last_message(request)["role"].as_str() {
            Some("user") => Step::Calls(vec![mark(), mark()]),
            _ => Step::Say(format!("answer {}", next.fetch_add(1, Ordering::Relaxed))),
        }
    })
}

fn messages(home: &Home, id: &str) -> Vec<Value> {
    let export = home.run(&format!("memory sessions export {id}")).succeeds().last_record();
    export["messages"].as_array().unwrap().clone()
}

fn begin(home: &Home) -> String {
    let records = home.run("--json chat Go --approve-all").succeeds().records();
    records[0]["session_id"].as_str().unwrap().into()
}

/// Gives how many of the kills left a call's effects unknown.
fn kill_turns(seed: u64) -> usize {
    let (script, mut random) = (counting_script(), fastrand::Rng::with_seed(seed));
    let home = script.home();
    home.run("agent --context-tokens 1000000").succeeds();
    let id = begin(&home);
    let (mut known, mut kills, mut uncertain) = (messages(&home, &id), 0, 0);
    while kills < KILLS_EACH {
        let mut child = home.command("--json resume Go --approve-all").spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        // A turn has 15 records. The kill comes a moment after one of them, or before the first.
        let mut seen: Vec<_> = lines.by_ref().take(random.usize(0..=15)).collect();
        thread::sleep(Duration::from_micros(random.u64(0..4000)));
        child.kill().unwrap();
        let status = child.wait().unwrap().code();
        assert!(matches!(status, None | Some(0)), "{seen:#?}");
        kills += usize::from(status.is_none());
        seen.extend(lines);

        let export = home.run(&format!("memory sessions export {id}")).succeeds().last_record();
        let stored = export["messages"].as_array().unwrap();
        assert!(stored.starts_with(&known), "saved messages changed");
        for record in seen.iter().filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
            let told = match record["type"].as_str().unwrap() {
                "turn_completed" => &record["text"],
                "tool_completed" => &record["output"],
                _ => continue,
            };
            assert!(
                stored[known.len()..].iter().any(|message| message["content"] == *told),
                "lost {record}"
            );
        }
        known = stored.clone();
        if export["open_calls"][0]["state"] == "started" {
            uncertain += 1;
            home.run("resume Go --approve-all").fails(1, &["--accept-unknown-effects"]);
            home.run(&format!("memory sessions recover {id}")).fails(1, &["may or may not"]);
            home.run(&format!("memory sessions recover {id} --accept-unknown-effects")).succeeds();
        }
    }
    home.run("resume Go --approve-all").succeeds();
    check_effects(&messages(&home, &id), &fs::read_to_string(home.work().join("ran")).unwrap());
    uncertain
}

/// Each effect happened once, and the result of each call tells the truth about it.
fn check_effects(messages: &[Value], ran: &str) {
    let mut unexplained: HashSet<_> = ran.lines().collect();
    assert_eq!(unexplained.len(), ran.lines().count(), "a call ran twice");
    let calls = messages.iter().flat_map(|message| message["tool_calls"].as_array()).flatten();
    let mut results = messages.iter().filter(|message| message["role"] == "tool");
    for call in calls {
        let number = call["arguments"]["command"].as_str().unwrap().rsplit(' ').next().unwrap();
        let (result, has_run) =
            (results.next().unwrap()["content"].as_str().unwrap(), unexplained.remove(number));
        let is_true =
            if has_run { result == format!("ran {number}") } else { result.starts_with("Not run") };
        assert!(is_true || result.contains("may have had"), "{number}: {result}");
    }
    assert!(unexplained.is_empty() && results.next().is_none());
}

#[test]
fn two_hundred_kills_lose_nothing_that_was_reported_and_run_nothing_twice() {
    let workers: Vec<_> =
        (0..WORKERS).map(|seed| thread::spawn(move || kill_turns(seed))).collect();
    let uncertain: usize = workers.into_iter().map(|worker| worker.join().unwrap()).sum();
    assert!(uncertain > 0, "no kill came during a call");
}

#[test]
fn one_process_at_a_time_has_a_session() {
    let script = Script::of([say("One."), Step::Stall("Two"), say("Three.")]);
    let home = script.home();
    let id = begin(&home);
    let mut rivals: Vec<_> = (0..6).map(|_| home.command("resume Go").spawn().unwrap()).collect();
    let mut refused = 0;
    while refused < 5 {
        let ended = rivals.iter_mut().position(|rival| rival.try_wait().unwrap().is_some());
        let Some(ended) = ended else {
            thread::sleep(Duration::from_millis(5));
            continue;
        };
        Outcome::from(rivals.remove(ended).wait_with_output().unwrap())
            .fails(1, &["is in use by process"]);
        refused += 1;
    }
    wait_until(|| script.requests().len() == 2);
    home.run(&format!("memory sessions delete {id}")).fails(1, &["is in use"]);
    rivals[0].kill().and_then(|()| rivals[0].wait()).unwrap();
    assert_eq!(home.run("resume Go").succeeds().stdout, "Three.\n");
}

#[test]
fn a_disk_that_takes_no_more_loses_nothing_and_runs_nothing_unrecorded() {
    let huge =
        format!("touch ran # {}", (0..60_000).map(|number| number.to_string()).collect::<String>());
    let script = Script::of([say("One."), shell(&huge), say("Two.")]);
    let home = script.home();
    let id = begin(&home);
    let before = messages(&home, &id);

    let blocks = fs::metadata(home.path().join("memory/memory.db")).unwrap().len() / 512 + 16;
    let emelex = home.command("resume Go --approve-all");
    let mut limited = Command::new("/bin/sh");
    limited.args(["-c", &format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$@\""), "sh"]);
    limited.arg(emelex.get_program()).args(emelex.get_args()).current_dir(home.work());
    limited.env_clear().envs(emelex.get_envs().map(|(name, value)| (name, value.unwrap())));
    Outcome::from(limited.output().unwrap()).fails(1, &["could not be saved", "make room"]);

    assert!(!home.work().join("ran").exists());
    assert_eq!(messages(&home, &id), before);
    assert_eq!(home.run("resume Go").succeeds().stdout, "Two.\n");
}
