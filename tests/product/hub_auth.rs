use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::{Home, Outcome, Pty};

const LOGIN: &str = "hub auth login --token-stdin";

fn settings(home: &Home) -> String {
    fs::read_to_string(home.path().join("config.toml")).unwrap()
}

#[test]
fn a_token_is_stored_privately_and_yields_to_the_environment() {
    let home = Home::new();
    let source = |variables: &[(&str, &str)]| {
        let mut command = home.command("--json hub auth status");
        let outcome = Outcome::from(command.envs(variables.to_vec()).output().unwrap()).succeeds();
        assert!(!format!("{outcome:?}").contains("hf_"));
        outcome.last_record()["source"].as_str().unwrap().to_owned()
    };
    assert_eq!(source(&[]), "anonymous");
    home.configure("# mine\n[hub]\nretries = 2\n");
    let login = home.run_with_input(LOGIN, b"\xef\xbb\xbfhf_secret\r\nmore\n").succeeds();
    assert!(!format!("{login:?}").contains("hf_secret"));
    assert_eq!(settings(&home), "# mine\n[hub]\nretries = 2\ntoken = \"hf_secret\"\n");
    let mode = home.path().join("config.toml").metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);

    assert_eq!(source(&[]), "stored");
    assert_eq!(source(&[("HF_TOKEN", "hf_other")]), "environment");
    assert_eq!(source(&[("HF_TOKEN", "")]), "disabled");
    assert_eq!(source(&[("HF_ENDPOINT", "http://127.0.0.1")]), "withheld");
    let home = home.with_variable("HF_TOKEN", "hf_other");
    home.run("hub auth logout").fails(0, &["HF_TOKEN is set"]);
    assert_eq!(settings(&home), "# mine\n[hub]\nretries = 2\n");
}

#[test]
fn a_token_that_comes_the_wrong_way_is_refused_unprinted() {
    let home = Home::new();
    for outcome in [
        home.run("hub auth login hf_secret").fails(2, &["never taken as an argument"]),
        home.run("--json hub auth login").fails(2, &["--token-stdin"]),
        home.run_with_input(LOGIN, b"hf_secret two\n").fails(1, &["one word"]),
        home.run_with_input(LOGIN, b"\n").fails(1, &["no token"]),
        home.run_with_input(LOGIN, "hf_secret".repeat(500).as_bytes()).fails(1, &["too long"]),
    ] {
        assert!(!format!("{outcome:?}").contains("hf_secret"));
    }
    assert!(!home.path().exists());
}

#[test]
fn the_prompt_hides_what_is_typed() {
    let home = Home::new();
    let mut terminal = Pty::run(home.command("hub auth login"));
    terminal.expect("(hidden)");
    terminal.press("hf_secrex\x7ft\r");
    assert!(!terminal.expect("is stored").contains("hf_"));
    assert!(settings(&home).contains("\"hf_secret\""));

    let mut terminal = Pty::run(home.command("hub auth login"));
    terminal.expect("(hidden)");
    terminal.press("hf_other\x03");
    assert_eq!(terminal.exit_status(), Some(130));
    assert!(settings(&home).contains("\"hf_secret\""));
}
