//! `claude --print --output-format stream-json`

use std::path::Path;
use std::process::Command;

use emelex_sandbox::{Access, Mode};
use serde_json::{Value, json};

use super::external::{Heard, Launch, count, string};

pub fn command(program: &Path, launch: &Launch) -> Command {
    let mut command = Command::new(program);
    command.args([
        "--print",
        "--output-format",
        "stream-json",
        "--verbose",
        "--include-partial-messages",
    ]);
    command.arg("--no-session-persistence");
    command
        .args(launch.settings.reasoning_effort.iter().map(|effort| format!("--effort={effort}")));
    if launch.mode == Mode::DangerFullAccess {
        command.args(["--permission-mode", "bypassPermissions"]);
        return command;
    }
    // The workspace's own settings could add hooks and MCP servers, which run outside the sandbox.
    command
        .args(["--setting-sources", "user", "--strict-mcp-config"])
        .arg(format!("--settings={}", settings(launch)));
    if launch.mode == Mode::ReadOnly {
        command.args(["--permission-mode", "dontAsk", "--tools=Read,Grep,Glob"]);
    } else {
        command.args(["--permission-mode", "acceptEdits"]);
        for folder in &launch.writable {
            command.arg("--add-dir").arg(folder);
        }
    }
    command
}

/// Its sandbox covers commands only, so the file tools get the same rules as permissions.
fn settings(launch: &Launch) -> Value {
    let sandbox = &launch.site.sandbox;
    let is_inside = |path: &&Path| path.starts_with(sandbox.workspace()) && path.exists();
    let has_no_opening = |path: &&Path| {
        let mut opened = sandbox.paths(Access::Writable).chain(sandbox.paths(Access::ReadOnly));
        path.exists() && !opened.any(|other| other != *path && other.starts_with(path))
    };
    let hidden: Vec<_> = sandbox
        .paths(Access::Hidden)
        .filter(has_no_opening)
        .filter(|it| !it.ends_with(".claude"))
        .collect();
    let (protected, readable): (Vec<_>, Vec<_>) =
        sandbox.paths(Access::ReadOnly).filter(has_no_opening).partition(is_inside);
    let rules = |tool: &str, paths: &[&Path]| {
        let rule = |path: &&Path| {
            format!("{tool}(/{}{})", path.display(), if path.is_dir() { "/**" } else { "" })
        };
        paths.iter().map(rule).collect::<Vec<_>>()
    };
    let text = |paths: &[&Path]| {
        paths.iter().map(|path| path.to_string_lossy().into()).collect::<Vec<String>>()
    };
    let web =
        if sandbox.has_network() { vec!["WebFetch".into(), "WebSearch".into()] } else { vec![] };
    json!({
        "sandbox": {
            "enabled": true,
            "failIfUnavailable": true,
            "autoAllowBashIfSandboxed": true,
            "allowUnsandboxedCommands": false,
            "filesystem": {"denyRead": text(&hidden), "denyWrite": text(&protected)},
        },
        "permissions": {
            "allow": ([rules("Read", &readable), web, vec!["Bash".into()]].concat()),
            "deny": ([rules("Read", &hidden), rules("Edit", &protected)].concat()),
        },
    })
}

pub fn hear(event: &Value, heard: &mut Heard) {
    let (inner, usage) = (&event["event"], &event["usage"]);
    let blocks = event["message"]["content"].as_array().into_iter().flatten();
    match &*string(&event["type"]) {
        _ if event["parent_tool_use_id"].is_string() => {}
        "stream_event" if inner["type"] == "message_start" => heard.next_message(),
        "stream_event" if inner["delta"]["type"] == "text_delta" => {
            heard.text(&inner["delta"]["text"])
        }
        "stream_event" if inner["delta"]["type"] == "thinking_delta" => {
            heard.reasoning(&inner["delta"]["thinking"])
        }
        "assistant" => {
            for block in blocks.filter(|block| block["type"] == "tool_use") {
                heard.call(&block["id"], &string(&block["name"]), &block["input"]);
            }
        }
        "user" => {
            for block in blocks.filter(|block| block["type"] == "tool_result") {
                heard.result(&block["tool_use_id"], &block["content"], block["is_error"] == true);
            }
        }
        "result" if event["is_error"] == true => {
            let words = [&event["result"], &event["errors"], &event["subtype"]].map(string);
            heard.end = Some(Err(words.into_iter().find(|it| !it.is_empty()).unwrap_or_default()));
        }
        "result" => {
            if heard.answer.is_empty() {
                heard.text(&event["result"]);
            }
            heard.answer = string(&event["result"]);
            let parts = ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"];
            heard.succeed(
                parts.iter().map(|part| count(&usage[part])).sum(),
                &usage[parts[1]],
                &usage["output_tokens"],
            );
        }
        _ => {}
    }
}
