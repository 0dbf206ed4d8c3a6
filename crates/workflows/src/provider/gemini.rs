//! `gemini --output-format stream-json`
//!
//! Its own sandbox needs a container engine or the user's settings, so all of it runs in ours.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use emelex_sandbox::{Folder, Mode};
use serde_json::{Value, json};

use super::external::{Heard, Launch, count, string};

const HOME_VARIABLE: &str = "GEMINI_CLI_HOME";
const SETTINGS: &str = "settings.json";

pub fn command(program: &Path, launch: &Launch) -> io::Result<Command> {
    let (mut sandbox, temporary) = (launch.site.sandbox.clone(), launch.site.temporary());
    sandbox.set_network(true);
    sandbox.release(&["GEMINI_", "GOOGLE_"]);
    let mut command = sandbox.command(program, &temporary);
    let approval = if launch.mode == Mode::ReadOnly { "default" } else { "yolo" };
    command.args(["--output-format", "stream-json", "--skip-trust", "--approval-mode", approval]);
    for folder in &launch.writable {
        command.arg("--include-directories").arg(folder);
    }
    command.env(HOME_VARIABLE, copy_home(launch, &temporary)?);
    Ok(command)
}

/// It gets a copy of its login and settings, since the agent could add hooks to the real ones.
fn copy_home(launch: &Launch, temporary: &Path) -> io::Result<PathBuf> {
    let (copy, name) = (Folder::open(temporary)?, |file: &str| format!("gemini/.gemini/{file}"));
    let real =
        env::var_os(HOME_VARIABLE).map(PathBuf::from).or_else(env::home_dir).unwrap_or_default();
    let mut settings = b"{}".to_vec();
    if let Ok(real) = Folder::open(&real.join(".gemini")) {
        for file in real.names(".") {
            match std::fs::read(real.path().join(&file)) {
                Ok(bytes) if file == SETTINGS => settings = bytes,
                Ok(bytes) => copy.write(name(&file), bytes)?,
                Err(_) => {}
            }
        }
    }
    if let Some(effort) = &launch.settings.reasoning_effort {
        let not_plain = |_| {
            io::Error::other(
                "a reasoning effort needs its settings.json to be JSON without comments",
            )
        };
        let mut all: serde_json::Map<_, _> =
            serde_json::from_slice(&settings).map_err(not_plain)?;
        let level = if matches!(&**effort, "none" | "minimal" | "low") { "LOW" } else { "HIGH" };
        let thinking =
            json!({"generateContentConfig": {"thinkingConfig": {"thinkingLevel": level}}});
        if let Value::Object(models) = all.entry("modelConfigs").or_insert(json!({}))
            && let Value::Array(overrides) = models.entry("customOverrides").or_insert(json!([]))
        {
            overrides.push(json!({"match": {"model": "chat-base-3"}, "modelConfig": thinking}));
        }
        settings = serde_json::to_vec(&all)?;
    }
    copy.write(name(SETTINGS), settings)?;
    Ok(temporary.join("gemini"))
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
