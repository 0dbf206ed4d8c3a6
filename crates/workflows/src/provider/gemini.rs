//! `gemini --output-format stream-json`

use std::process::Command;
use std::{env, fs, io};

use emelex_sandbox::Mode;
use serde_json::{Value, json};

use super::external::{Heard, Launch, count, string};

const SYSTEM_SETTINGS_VARIABLE: &str = "GEMINI_CLI_SYSTEM_SETTINGS_PATH";
const SYSTEM_SETTINGS: &str = if cfg!(target_os = "macos") {
    "/Library/Application Support/GeminiCli/settings.json"
} else {
    "/etc/gemini-cli/settings.json"
};

pub fn configure(command: &mut Command, launch: &Launch) -> io::Result<()> {
    let approval = if launch.mode == Mode::ReadOnly { "default" } else { "yolo" };
    command.args(["--output-format", "stream-json", "--skip-trust", "--approval-mode", approval]);
    for folder in &launch.writable {
        command.arg("--include-directories").arg(folder);
    }
    let mut settings = json!({});
    if launch.mode != Mode::DangerFullAccess {
        // The workspace's own settings could add hooks, servers and commands, which run outside the sandbox.
        command.args(["--allowed-mcp-server-names", "(none)"]);
        let network = launch.site.sandbox.has_network();
        settings = json!({
            "security": {"toolSandboxing": true},
            "tools": {"sandboxNetworkAccess": network, "discoveryCommand": "", "callCommand": ""},
            "hooksConfig": {"enabled": false},
        });
    }
    if let Some(effort) = &launch.settings.reasoning_effort {
        let level = if matches!(&**effort, "minimal" | "low") { "LOW" } else { "HIGH" };
        let thinking =
            json!({"generateContentConfig": {"thinkingConfig": {"thinkingLevel": level}}});
        settings["modelConfigs"] = json!({"customOverrides": [{"match": {"model": "chat-base-3"}, "modelConfig": thinking}]});
    }
    // It has no flags for these, and only its system settings outrank the workspace's.
    let system = env::var_os(SYSTEM_SETTINGS_VARIABLE).unwrap_or(SYSTEM_SETTINGS.into());
    if let Ok(text) = fs::read(system) {
        overlay(&mut settings, serde_json::from_slice(&text)?);
    }
    let path = launch.site.private().join("gemini.json");
    fs::write(&path, settings.to_string())?;
    command.env(SYSTEM_SETTINGS_VARIABLE, path);
    Ok(())
}

/// What an administrator has set stays in force.
fn overlay(ours: &mut Value, theirs: Value) {
    match (ours, theirs) {
        (Value::Object(ours), Value::Object(theirs)) => {
            theirs
                .into_iter()
                .for_each(|(key, value)| overlay(ours.entry(key).or_insert(Value::Null), value));
        }
        (ours, theirs) => *ours = theirs,
    }
}

pub fn hear(event: &Value, heard: &mut Heard) {
    let (stats, error) = (&event["stats"], &event["error"]["message"]);
    match &*string(&event["type"]) {
        "message" if event["role"] == "assistant" => heard.text(&event["content"]),
        "tool_use" => {
            heard.call(&event["tool_id"], &string(&event["tool_name"]), &event["parameters"])
        }
        "tool_result" => heard.result(
            &event["tool_id"],
            event.get("output").unwrap_or(error),
            event["status"] == "error",
        ),
        "error" => heard.warning(&event["message"]),
        "result" if event["status"] == "success" => {
            heard.succeed(count(&stats["input_tokens"]), &stats["cached"], &stats["output_tokens"])
        }
        "result" => heard.end = Some(Err(string(error))),
        _ => {}
    }
}
