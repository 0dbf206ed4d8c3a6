//! Real clients in front of the scripted model.

use std::env;
use std::process::Command;

use crate::rig::{KEY, Setup};

fn run(script: &str) {
    let python = env::var_os("EMELEX_CLIENTS_PYTHON").unwrap();
    let rig = Setup { context: 100_000, ..Setup::default() }.start();
    let script = format!("{}/../../tests/clients/{script}", env!("CARGO_MANIFEST_DIR"));
    let url = format!("http://{}", rig.address);
    assert!(Command::new(python).args([&script, &url, KEY]).status().unwrap().success());
}

#[test]
#[ignore = "needs the Python clients that .ci/clients installs"]
fn the_official_sdks() {
    run("sdks.py");
}

#[test]
#[ignore = "needs the agents that .ci/clients installs"]
fn codex_and_claude_code() {
    run("tool_turns.py");
}

#[test]
#[ignore = "needs the agents that .ci/clients installs"]
fn agents_as_providers() {
    run("providers.py");
}
