//! `gemini --output-format stream-json`

use std::process::Command;
use std::{fs, io};

use emelex_sandbox::Mode;
use serde_json::{Value, json};

use super::external::{Heard, Launch, count, string};

pub fn configure(command: &mut Command, launch: &Launch) -> io::Result<()> {
    let approval = if launch.mode == Mode::ReadOnly { "default" } else { "yolo" };
    command.args(["--output-format", "stream-json", "--skip-trust", "--approval-mode", approval]);
    for folder in &launch.writable {
        command.arg("--include-directories").arg(folder);
    }
    let mut settings = json!({
        "security": {"toolSandboxing": launch.mode != Mode::DangerFullAccess},
        "tools": {"sandboxNetworkAccess": launch.site.sandbox.has_network()},
        // The workspace's own settings could add hooks, which run outside the sandbox.
        "hooksConfig": {"enabled": launch.mode == Mode::DangerFullAccess},
    });
    if let Some(effort) = &launch.settings.reasoning_effort {
        let level = if matches!(&**effort, "minimal" | "low") { "LOW" } else { "HIGH" };
        let thinking =
            json!({"generateContentConfig": {"thinkingConfig": {"thinkingLevel": level}}});
        settings["modelConfigs"] = json!({"customOverrides": [{"match": {"model": "chat-base-3"}, "modelConfig": thinking}]});
    }
    // It has no flags for these, and only its system settings outrank the workspace's.
    let path = launch.site.private().join("gemini.json");
    fs::write(&path, settings.to_string())?;
    command.env("GEMINI_CLI_SYSTEM_SETTINGS_PATH", path);
    Ok(())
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
