//! The agent without a terminal: its provider, settings, records and MCP servers.

use std::fs;

use serde_json::{Value, json};

use crate::support::Home;
use crate::support::script::{Script, Step, call, say, shell};

/// A server with one tool, which gives back the request and two of its variables.
const MCP_SERVER: &str = r#"
while read -r line; do
    id=$(echo "$line" | sed -n 's/.*"id":\([0-9]*\).*/\1/p')
    case $line in
    *'"initialize"'*) result='{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},"serverInfo":{"name":"x","version":"1"}}' ;;
    *tools/list*) result='{"tools":[{"name":"look.up","inputSchema":{"type":"object"}}]}' ;;
    *'"look.up"'*'"word":"sesame"'*) result='{"content":[{"type":"text","text":"open '"$A_TOKEN/$B_TOKEN"'"}]}' ;;
    *) continue ;;
    esac
    echo '{"jsonrpc":"2.0","id":'"$id"',"result":'"$result"'}'
done"#;

fn tool_names(request: &Value) -> Vec<&str> {
    let tools = request["tools"].as_array().into_iter().flatten();
    tools.map(|tool| tool["function"]["name"].as_str().unwrap()).collect()
}

fn add_settings(home: &Home, text: &str) {
    home.configure(&(fs::read_to_string(home.path().join("config.toml")).unwrap() + text));
}

#[test]
fn the_provider_is_stored_shown_and_checked() {
    let home = Home::new();
    home.configure("# mine\n[inference]\nseed = 1\n");
    assert_eq!(home.run("--json agent").succeeds().last_record()["provider"], "local");
    home.run("agent endpoint --model m").fails(2, &["--url"]);
    home.run("agent endpoint --model m --url http://me:pw@localhost/v1")
        .fails(2, &["EMELEX_ENDPOINT_KEY"]);
    home.run("agent endpoint --model m --url http://localhost:1/v1 --reasoning-effort low")
        .succeeds();
    home.run("agent --model n --clear-reasoning-effort").succeeds();
    let shown = home.run("--json agent").last_record();
    assert_eq!(
        [&shown["url"], &shown["model"], &shown["reasoning_effort"]],
        [&json!("http://localhost:1/v1"), &json!("n"), &Value::Null]
    );
    assert_eq!(
        home.run("agent local").succeeds().stdout,
        "Provider  local\nSandbox   workspace-write\n"
    );
    assert!(fs::read_to_string(home.path().join("config.toml")).unwrap().starts_with("# mine\n"));
}

#[test]
fn records_follow_a_call_and_nothing_runs_unapproved() {
    let script = Script::of([shell("touch ran"), say("No."), shell("touch ran"), say("Yes.")]);
    let home = script.home();
    let kinds = |line: &str| {
        let records = home.run(line).succeeds().records();
        records.iter().map(|record| record["type"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(
        kinds("--json chat Go"),
        "session turn_started tool_call approval_requested approval_resolved tool_completed \
        text_delta turn_completed"
    );
    assert!(!home.work().join("ran").exists());
    assert!(
        kinds("--json generate --agent --approve-all Go").contains("tool_started tool_completed")
    );
    assert!(home.work().join("ran").exists());
    assert_eq!(home.run("--json memory sessions list").records().len(), 1);
    home.run("generate --approve-all Go").fails(2, &["--agent"]);
}

#[test]
fn passing_failures_are_retried_and_the_key_reaches_only_its_endpoint() {
    let script = Script::of([
        Step::Status(429, "slow down"),
        Step::Break("Half"),
        shell("echo \"[$EMELEX_ENDPOINT_KEY$HF_TOKEN$PLAIN]\""),
        say("Done."),
        Step::Status(401, "sk-secret is wrong"),
        say("Still here."),
    ]);
    let home = script.home().with_variable("EMELEX_ENDPOINT_KEY", "sk-secret");
    let home = home.with_variable("HF_TOKEN", "hf_secret").with_variable("PLAIN", "kept");
    let outcome = home.run("--json chat Go --approve-all").succeeds();
    assert_eq!(outcome.last_record()["text"], "Done.");
    assert_eq!(script.last_heard(), "[kept]");
    assert_eq!(script.requests()[0]["authorization"], "Bearer sk-secret");
    let refused = home.run("resume Again").fails(1, &["401", "EMELEX_ENDPOINT_KEY"]);
    assert!(!refused.stderr.contains("sk-secret"));

    home.run("agent endpoint --url http://127.0.0.1:1/v1 --model other").succeeds();
    assert_eq!(home.run("resume Again").succeeds().stdout, "Still here.\n");
    assert_eq!(script.requests().last().unwrap()["authorization"], Value::Null);
}

#[test]
fn a_session_keeps_its_settings_and_each_request_extends_the_last() {
    let script = Script::of([call("datetime", json!({})), say("One."), say("Two."), say("Three.")]);
    let home = script.home();
    fs::write(home.work().join("AGENTS.md"), "\u{feff}Use tabs.\r\nBe brief.\r\n").unwrap();
    let first =
        home.run("--json chat Go --no-web --temperature 0.5 --system Terse").succeeds().records();
    fs::write(home.work().join("AGENTS.md"), "Changed.").unwrap();
    home.run("memory knowledge add indent Again-means-twice").succeeds();
    let second = home.run_with_input("--json resume", b"Again").succeeds().records();
    assert_eq!(
        (&second[0]["session_id"], &second[0]["resumed"]),
        (&first[0]["session_id"], &json!(true))
    );
    let id = first[0]["session_id"].as_str().unwrap();
    assert_eq!(home.run(&format!("chat --resume={} More", &id[..6])).succeeds().stdout, "Three.\n");

    let requests = script.requests();
    let system = requests[0]["messages"][0]["content"].as_str().unwrap();
    assert!(system.contains("Terse") && system.ends_with("\nUse tabs.\nBe brief."), "{system}");
    assert!(!system.contains(home.work().to_str().unwrap()));
    for pair in requests.windows(2) {
        let messages = |request: &Value| request["messages"].as_array().unwrap().clone();
        assert!(messages(&pair[1]).starts_with(&messages(&pair[0])));
        assert_eq!((&pair[1]["tools"], &pair[1]["temperature"]), (&pair[0]["tools"], &json!(0.5)));
    }
    assert!(!tool_names(&requests[3]).contains(&"web_fetch"));
    home.run("chat --resume --temperature 1 Go").fails(2, &["keeps its"]);
    fs::create_dir(home.work().join("other")).unwrap();
    home.run("-C other resume Go").fails(1, &["no Session to resume"]);
    home.run(&format!("-C other resume Go --session {id}")).fails(1, &["belongs to", "-C"]);
}

#[test]
fn a_project_can_only_take_tools_away() {
    let script = Script::of([say("One."), shell("touch ran"), say("Two."), say("Three.")]);
    let home = script.home();
    add_settings(&home, "[agent]\nweb = false\n");
    let project = |text: &str| fs::write(home.work().join(".emelex.toml"), text).unwrap();
    home.run("chat Go").succeeds();
    project("[agent]\nweb = true\nshell = false\nfiles = false\n");
    home.run("resume Go --approve-all").succeeds();
    assert!(
        script.last_heard().contains("no longer available") && !home.work().join("ran").exists()
    );
    home.run("chat Go").succeeds();
    assert_eq!(tool_names(&script.requests()[3]), ["datetime"]);
    home.run("chat Go --with-web-search").fails(2, &["agent.web"]);
    for text in [
        "agent.system_prompt = 'x'",
        "provider.url = 'x'",
        "mcp.x.command = 'x'",
        "memory.retention_days = 1",
    ] {
        project(text);
        home.run("chat Go").fails(1, &["a project file cannot hold"]);
    }
}

#[test]
fn mcp_tools_need_approval_and_get_only_the_secrets_named() {
    let look_up = || call("words__look_up", json!({"word": "sesame"}));
    let script = Script::of([look_up(), say("No."), look_up(), say("Yes.")]);
    let home = script.home().with_variable("A_TOKEN", "a").with_variable("B_TOKEN", "b");
    fs::write(home.work().join("server.sh"), MCP_SERVER).unwrap();
    add_settings(
        &home,
        "[mcp.words]\ncommand = 'sh'\nargs = ['{workspace}/server.sh']\npass_env = ['A_TOKEN']\n[mcp.gone]\ncommand = 'false'\n",
    );
    assert!(home.run("chat Go").succeeds().stderr.contains("`gone` cannot be used"));
    assert!(script.last_heard().contains("Denied"));
    home.run("resume Go --approve-all").succeeds();
    assert_eq!(script.last_heard(), "open a/");
}

#[test]
fn a_denied_change_does_not_print_the_secret_that_it_was_for() {
    let append = || call("edit_file", json!({"path": ".env", "old_text": "", "new_text": "B=1"}));
    let script = Script::of([append(), say("No."), append(), say("No.")]);
    let home = script.home();
    fs::write(home.work().join(".env"), "A=hunter2\n").unwrap();
    for line in ["chat Go", "--json chat Go"] {
        let outcome = home.run(line).succeeds();
        let printed = format!("{}{}", outcome.stdout, outcome.stderr);
        assert!(printed.contains("likely secret") && !printed.contains("hunter2"), "{printed}");
    }
}
