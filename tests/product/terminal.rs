//! A person chats with a scripted model.

use std::fs;
use std::io::Read;
use std::process::Command;

use serde_json::json;

use crate::support::script::{Script, Step, call, say, shell};
use crate::support::{Home, Pty, wait_until};

/// Starts one process in the group, one in a group of its own, and one as a daemon.
const SLEEPERS: &str = "perl -e 'setpgrp; sleep 600' & echo $! >> pids; \
    (perl -MPOSIX -e 'setsid; open F, \">>pids\"; print F \"$$\\n\"; close F; sleep 600' &); \
    echo $$ >> pids; sleep 600";

fn edit(old: &str, new: &str) -> Step {
    call("edit_file", json!({"path": "a.txt", "old_text": old, "new_text": new}))
}

fn answer(terminal: &mut Pty, line: &str) -> String {
    let shown = terminal.expect("Allow?");
    terminal.press(&format!("{line}\r"));
    shown
}

fn read(home: &Home, name: &str) -> String {
    fs::read_to_string(home.work().join(name)).unwrap_or_default()
}

fn is_running(pid: &str) -> bool {
    let state = Command::new("ps").args(["-o", "stat=", "-p", pid]).output().unwrap().stdout;
    state.trim_ascii().first().is_some_and(|state| *state != b'Z')
}

#[test]
fn an_edit_is_shown_as_a_diff_and_made_only_if_approved_and_can_be_undone() {
    let script = Script::of([
        edit("one", "1"),
        edit("two", "2"),
        edit("two", "II"),
        say("Done."),
        say("Ok."),
    ]);
    let home = script.home();
    fs::write(home.work().join("a.txt"), "one\ntwo\n").unwrap();
    let mut terminal = Pty::run(home.command("chat"));
    terminal.say("Edit it");
    let shown = answer(&mut terminal, "y");
    assert!(
        shown.contains("\x1b[31m-one\x1b[0m") && shown.contains("\x1b[32m+1\x1b[0m"),
        "{shown:?}"
    );
    answer(&mut terminal, "");
    answer(&mut terminal, "leave the two");
    terminal.expect("Done.");
    assert_eq!(read(&home, "a.txt"), "1\ntwo\n");
    assert!(script.last_heard().contains("leave the two"));

    terminal.say("/undo");
    terminal.expect("Took back the changes to a.txt");
    assert_eq!(read(&home, "a.txt"), "one\ntwo\n");
    terminal.say("And?");
    terminal.expect("Ok.");
    assert!(script.last_heard().contains("undone your last changes to a.txt"));
}

#[test]
fn what_was_typed_ahead_approves_nothing_and_a_cancelled_question_steals_nothing() {
    let (release, released) = std::sync::mpsc::channel();
    let released = std::sync::Mutex::new(released);
    let script =
        Script::deciding(move |request| match request["messages"].as_array().unwrap().len() {
            2 => released.lock().unwrap().recv().map(|()| shell("touch ran")).unwrap(),
            _ => say("Next."),
        });
    let home = script.home();
    let mut terminal = Pty::run(home.command("chat"));
    terminal.say("Go");
    terminal.expect("Checking");
    terminal.press("yes\r");
    terminal.expect("yes\r\n");
    release.send(()).unwrap();
    terminal.expect("Allow?");
    terminal.press("\x03");
    terminal.expect("Stopped.");
    terminal.say("Again");
    terminal.expect("Next.");
    assert_eq!(script.last_heard(), "Again");
    assert!(!home.work().join("ran").exists());
}

#[test]
fn ctrl_c_in_a_command_leaves_no_process() {
    let script = Script::of([shell(SLEEPERS), say("Fine.")]);
    let home = script.home();
    let mut terminal = Pty::run(home.command("chat"));
    terminal.say("Sleep");
    answer(&mut terminal, "y");
    wait_until(|| read(&home, "pids").lines().count() == 3);
    assert!(read(&home, "pids").lines().all(is_running));
    terminal.press("\x03");
    terminal.expect("Stopped.");
    assert!(!read(&home, "pids").lines().any(is_running));
    terminal.say("Well?");
    terminal.expect("Fine.");
    assert!(script.requests()[1].to_string().contains("Stopped while it was running"));
}

#[test]
fn a_command_does_not_outlive_a_killed_chat() {
    let script = Script::of([shell("sleep 600 & echo $! > pid; wait")]);
    let home = script.home();
    let mut child = home.command("chat Go --approve-all").spawn().unwrap();
    wait_until(|| read(&home, "pid").ends_with('\n'));
    child.kill().and_then(|()| child.wait()).unwrap();
    wait_until(|| !is_running(read(&home, "pid").trim()));
}

#[test]
fn a_resize_and_ctrl_c_in_a_reply_leave_the_text_and_no_status() {
    let script =
        Script::of([Step::Stall("A **bold** line\nand one that is not yet finished at all")]);
    let home = script.home();
    let mut terminal = Pty::run(home.command("chat"));
    terminal.say("Go");
    terminal.expect("finished at all");
    terminal.resize(20);
    terminal.expect("and one that is not\r\n yet finished at al\r\nl\r\n");
    terminal.press("\x03");
    terminal.expect("Stopped.");
    let screen = terminal.screen();
    assert!(
        screen.ends_with("> Go\nA bold line\nand one that is not yet finished at all\nStopped."),
        "{screen}"
    );
}

#[test]
fn several_lines_reach_the_model_as_they_were_typed() {
    let script = Script::of([say("One."), say("Two.")]);
    let home = script.home();
    let mut terminal = Pty::run(home.command("chat"));
    terminal.say("  first\x1b\rsecond\n/quit ");
    terminal.expect("One.");
    assert_eq!(script.last_heard(), "  first\nsecond\n/quit ");
    terminal.say("\x1b[200~/help\r\tpasted\x1b[201~");
    terminal.expect("Two.");
    assert_eq!(script.last_heard(), "/help\n\tpasted");
}

#[test]
fn the_tool_selector_turns_tools_off_and_on_for_this_process() {
    let turn = || [call("read_file", json!({"path": "a.txt"})), say("Done.")];
    let script = Script::of([turn(), turn(), turn()].concat());
    let home = script.home();
    fs::write(home.work().join("a.txt"), "text").unwrap();
    let mut terminal = Pty::run(home.command("chat"));
    for (keys, result) in [(" \r", "turned off"), (" q", "turned off"), (" \r", "text")] {
        terminal.say("/tools");
        terminal.expect("datetime");
        for key in keys.split_inclusive(' ') {
            terminal.wait_for_raw_mode();
            terminal.press(key);
            terminal.expect(if key == " " { "datetime" } else { "\x1b[?25h" });
        }
        terminal.say("Read");
        terminal.expect("Done.");
        assert!(script.last_heard().contains(result), "{keys:?}: {}", script.last_heard());
    }
    terminal.say("/tools");
    terminal.expect("datetime");
    terminal.wait_for_raw_mode();
    terminal.press("\x03");
    assert_eq!(terminal.exit_status(), Some(130));
    assert_eq!(home.run("--json memory status").last_record()["pending_jobs"], 1);
}

#[test]
fn escape_sequences_from_the_model_and_from_tools_stay_text() {
    let command = "printf '\\033]0;tool\\007\\033[2J'; : \x1b[8m\rhidden";
    let script = Script::of([
        shell(command),
        call("\x1b[2Jtool", json!({})),
        say("\x1b]52;c;x\x07 \u{9b}2J end"),
    ]);
    let home = script.home();
    let mut terminal = Pty::run(home.command("chat"));
    terminal.say("Go");
    let shown = answer(&mut terminal, "y") + &terminal.expect("prompt tokens");
    for raw in ["\x1b]", "\x1b[2J", "\x1b[8m", "\x07", "\u{9b}", "\rhidden"] {
        assert!(!shown.contains(raw), "{raw:?} in {shown:?}");
    }
    for spelled in [r"\u001b[8m\u000dhidden", r"\u001b]0;tool", r"\u001b]52;c;x"] {
        assert!(shown.contains(spelled), "no {spelled} in {shown:?}");
    }
}

#[test]
fn a_closed_pipe_ends_the_turn_quietly() {
    for line in ["chat Go", "--json chat Go", "generate --agent Go"] {
        let script = Script::deciding(|_| {
            Step::Say((0..40_000).map(|number| format!("{number} ")).collect())
        });
        let home = script.home();
        let mut child = home.command(line).spawn().unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0; 1]).unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!((output.status.code(), &*output.stderr), (Some(0), &b""[..]), "{line}");
    }
}

#[test]
fn compact_and_clear_change_what_the_model_is_shown() {
    let script = Script::of([say("Noted."), say("The code is 17."), say("17."), say("No idea.")]);
    let home = script.home();
    let mut terminal = Pty::run(home.command("chat"));
    terminal.say("Remember seventeen");
    terminal.say("/compact");
    terminal.expect("Summarized the first 2 messages");
    terminal.say("Code?");
    terminal.expect("17.");
    assert_eq!(
        script.last_heard(),
        "Summary of the conversation so far:\nThe code is 17.\n\nCode?"
    );
    terminal.say("/clear");
    terminal.say("Code?");
    terminal.expect("No idea.");
    assert_eq!(script.last_heard(), "Code?");
    terminal.say("/clear");
    terminal.say("/quit");
    assert_eq!(terminal.exit_status(), Some(0));
    assert_eq!(home.run("--json memory sessions list").records().len(), 2);
}
