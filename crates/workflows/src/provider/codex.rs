//! `codex exec --json`

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::external::{Heard, Launch, count, string};

pub fn command(program: &Path, launch: &Launch) -> Command {
    let mut command = Command::new(program);
    command.args([
        "exec",
        "--json",
        "--skip-git-repo-check",
        "--ephemeral",
        "--sandbox",
        &launch.mode.to_string(),
    ]);
    let settings = [
        ("approval_policy", json!("never")),
        // A login shell would reset PATH, and lose the stand-ins.
        ("allow_login_shell", json!(false)),
        ("sandbox_workspace_write.network_access", json!(launch.site.sandbox.has_network())),
        ("sandbox_workspace_write.exclude_slash_tmp", json!(true)),
    ];
    let effort = launch
        .settings
        .reasoning_effort
        .iter()
        .map(|effort| ("model_reasoning_effort", json!(effort)));
    for (key, value) in settings.into_iter().chain(effort) {
        command.arg("--config").arg(format!("{key}={value}"));
    }
    for folder in &launch.writable {
        command.arg("--add-dir").arg(folder);
    }
    command
}

pub fn hear(event: &Value, heard: &mut Heard) {
    let (item, usage) = (&event["item"], &event["usage"]);
    match (&*string(&event["type"]), &*string(&item["type"])) {
        ("item.completed", "agent_message") => {
            heard.next_message();
            heard.text(&item["text"]);
        }
        ("item.completed", "reasoning") => heard.reasoning(&item["text"]),
        ("item.completed", "error") => heard.warning(&item["message"]),
        (
            stage @ ("item.started" | "item.completed"),
            kind @ ("command_execution" | "file_change" | "mcp_tool_call" | "web_search"),
        ) => {
            match kind {
                "command_execution" => {
                    heard.call(&item["id"], "shell", &json!({"command": item["command"]}))
                }
                _ => heard.call(&item["id"], kind, item),
            }
            if stage == "item.completed" {
                heard.result(&item["id"], &item["aggregated_output"], item["status"] == "failed");
            }
        }
        ("turn.completed", _) => heard.succeed(
            count(&usage["input_tokens"]),
            &usage["cached_input_tokens"],
            &usage["output_tokens"],
        ),
        ("turn.failed", _) => heard.end = Some(Err(string(&event["error"]["message"]))),
        ("error", _) => heard.warning(&event["message"]),
        _ => {}
    }
}
