use serde_json::json;

use crate::support::{Checkpoint, GREETING, Home, Pty};

/// The prompt size in the line that follows a reply.
fn prompt_tokens(terminal: &mut Pty) -> usize {
    let before = terminal.expect(" prompt tokens");
    before.rsplit(|char: char| !char.is_ascii_digit()).next().unwrap().parse().unwrap()
}

#[test]
fn turns_build_on_each_other_until_cleared() {
    let home = Home::with_model(Checkpoint::greeting());
    let mut terminal = Pty::run(home.command("chat --system Terse --no-tools"));
    terminal.say("one");
    terminal.expect(GREETING);
    let first = prompt_tokens(&mut terminal);
    terminal.say("two");
    assert_eq!(
        prompt_tokens(&mut terminal),
        first + GREETING.len() + ">\n<user\ntwo>\n<assistant\n".len()
    );
    terminal.say("/clear");
    terminal.say("a\nb");
    assert_eq!(
        prompt_tokens(&mut terminal),
        first,
        "Ctrl-J is part of the message, and the system prompt stays"
    );
    terminal.say("/quit");
    assert_eq!(terminal.exit_status(), Some(0));
}

#[test]
fn commands_never_reach_the_model_but_paths_do() {
    let home = Home::with_model(Checkpoint::greeting());
    let mut terminal = Pty::run(home.command("chat"));
    for (line, answer) in [
        ("/help", "/clear"),
        ("/model", "local:tiny@"),
        ("/mdoel", "no command /mdoel"),
        ("/etc/hosts is?", GREETING),
    ] {
        terminal.say(line);
        terminal.expect(answer);
    }
    terminal.expect("> ");
    terminal.press("\x04");
    assert_eq!(terminal.exit_status(), Some(0));
}

#[test]
fn ctrl_c_and_errors_end_the_turn_and_not_the_chat() {
    let home = Home::with_model(
        Checkpoint::endless().with_config("max_position_embeddings", json!(1 << 20)),
    );
    let mut terminal = Pty::run(home.command("chat --no-tools"));
    terminal.say("go");
    terminal.expect("kept repeating itself");
    for _ in 0..2 {
        // Reading this takes the model a long time.
        terminal.expect("> ");
        terminal.press(&format!("\x1b[200~{}\x1b[201~\r", "word\n".repeat(20_000)));
        terminal.expect("Reading");
        terminal.press("\x03");
        terminal.expect("Stopped");
    }
    terminal.expect("> ");
    terminal.press("\x03");
    assert_eq!(terminal.exit_status(), Some(130));

    let home = Home::with_model(Checkpoint::greeting());
    let mut terminal = Pty::run(home.command("chat --context-tokens 128"));
    terminal.expect("are left out");
    terminal.say(&"x".repeat(130));
    terminal.expect("error:");
    terminal.say("short");
    terminal.expect(GREETING);
}

#[test]
fn json_opens_with_the_session_and_runs_one_turn() {
    let home = Home::with_model(Checkpoint::greeting());
    let records = home.run_with_input("--json chat", b"Hello").succeeds().records();
    assert_eq!(records[0]["model_snapshot"], home.snapshots()[0]);
    let mut kinds: Vec<_> = records.iter().map(|record| record["type"].as_str().unwrap()).collect();
    let mut seen = std::collections::HashSet::new();
    kinds.retain(|kind| seen.insert(*kind));
    assert_eq!(
        kinds,
        ["session", "turn_started", "model_progress", "text_delta", "turn_completed"]
    );
    let failed = home.run_with_input("--json chat", &[b'x'; 3000]).fails(1, &[]);
    assert_eq!(failed.last_record()["type"], "turn_failed");
}

#[test]
fn the_model_is_the_named_then_the_default_then_the_only_or_chosen_one() {
    let home = Home::new();
    home.run("chat Hello").fails(1, &["no model is installed", "--model"]);
    home.import("a", &Checkpoint::saying("old")).succeeds();
    home.import("a", &Checkpoint::saying("A")).succeeds();
    assert_eq!(home.run("chat Hello").succeeds().stdout, "A\n");

    home.import("b", &Checkpoint::saying("Bravo")).succeeds();
    home.run("chat Hello").fails(2, &["local:a, local:b"]);
    let mut terminal = Pty::run(home.command("chat Hello"));
    terminal.expect("local:b");
    terminal.press("\x1b[B\r");
    terminal.expect("Bravo");

    home.run("models default local:b").succeeds();
    assert_eq!(home.run("chat Hello").succeeds().stdout, "Bravo\n");
    assert_eq!(home.run("chat Hello --model local:a").succeeds().stdout, "A\n");
}
