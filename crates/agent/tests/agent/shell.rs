use std::time::Duration;

use emelex_agent::Toolbox;
use serde_json::json;

use crate::rig::{Rig, assert_has};

#[test]
fn output_and_status_are_reported_in_order() {
    let mut rig = Rig::new();
    let mut run = |command| rig.call("shell", json!({"command": command}));
    assert_eq!(run("echo 1; echo 2 >&2; cat; echo 3; exit 4"), "Error: Exit code 4.\n1\n2\n3");
    assert_eq!(run("printf 'a\\377'"), "a\u{fffd}");
    assert_has(&run("kill -9 $$"), &["signal 9"]);
    assert_has(&run("sleep 600 & echo started"), &["started", "Background processes were killed"]);
}

#[test]
fn a_command_that_never_stops_writing_is_killed_in_time() {
    let toolbox = Toolbox { shell_timeout: Duration::from_secs(1), ..Toolbox::default() };
    let mut rig = Rig::with(toolbox, |workspace| workspace, |agent| agent);
    let command = format!("yes {}", "y".repeat(200));
    assert_has(&rig.call("shell", json!({"command": command})), &["killed after 1 s"]);
}

#[test]
fn a_command_too_long_to_show_is_denied_and_a_long_diff_is_abridged() {
    let mut rig = Rig::new();
    let command = |chars: usize| json!({"command": format!(": {}", "é".repeat(chars - r#"{"command":": "}"#.len()))});
    assert_has(&rig.call("shell", command(2048)), &["succeeded"]);
    assert_has(&rig.call("shell", command(2049)), &["Denied", "Split it"]);
    assert!(rig.asked.is_empty());
    rig.call("write_file", json!({"path": "f", "content": "line\n".repeat(10_000)}));
    assert_has(&rig.asked[0].preview, &["characters are not shown", "SHA-256"]);
}
