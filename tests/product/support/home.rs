//! Runs the real binary in a temporary home.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use super::{Checkpoint, Hub};

pub struct Home {
    folder: TempDir,
    variables: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Home {
    pub fn new() -> Self {
        // Offline, so that a test without a Hub of its own can reach none.
        let home = Self { folder: TempDir::new().unwrap(), variables: vec![] }
            .with_variable("HF_HUB_OFFLINE", "1");
        fs::create_dir(home.work()).unwrap();
        home
    }

    /// A home in which `checkpoint` is installed as `local:tiny`.
    pub fn with_model(checkpoint: Checkpoint) -> Self {
        let home = Self::new();
        home.import("tiny", &checkpoint).succeeds();
        home
    }

    pub fn with_hub(hub: &Hub) -> Self {
        Self::new().with_variable("HF_HUB_OFFLINE", "0").with_variable("HF_ENDPOINT", &hub.url)
    }

    pub fn with_variable(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path().join("home")
    }

    /// The folder that commands run in.
    pub fn work(&self) -> PathBuf {
        self.folder.path().join("work")
    }

    pub fn configure(&self, text: &str) {
        fs::create_dir_all(self.path()).unwrap();
        fs::write(self.path().join("config.toml"), text).unwrap();
    }

    pub fn import(&self, name: &str, checkpoint: &Checkpoint) -> Outcome {
        checkpoint.write(&self.work().join(name));
        self.run(&format!("model import {name}"))
    }

    /// The ids that `models list` prints.
    pub fn snapshots(&self) -> Vec<String> {
        self.run("--json models list")
            .succeeds()
            .records()
            .iter()
            .map(|record| record["id"].as_str().unwrap().into())
            .collect()
    }

    pub fn model_path(&self, model: &str) -> PathBuf {
        self.run(&format!("models path {model}")).succeeds().stdout.trim_end().into()
    }

    /// A command whose arguments are the words of `line`.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_emelex"));
        command.args(line.split_whitespace()).current_dir(self.work());
        command
            .env_clear()
            .env("HOME", self.folder.path())
            .env("EMELEX_HOME", self.path())
            .envs(self.variables.clone());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn run(&self, line: &str) -> Outcome {
        self.command(line).output().unwrap().into()
    }

    pub fn run_with_input(&self, line: &str, input: &[u8]) -> Outcome {
        let mut child = self.command(line).stdin(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        child.wait_with_output().unwrap().into()
    }
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            status: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

impl Outcome {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.status, Some(0), "{self:#?}");
        self
    }

    /// Asserts the exit status, and that stderr holds each of `phrases`.
    #[track_caller]
    pub fn fails(self, status: i32, phrases: &[&str]) -> Self {
        assert_eq!(self.status, Some(status), "{self:#?}");
        for phrase in phrases {
            assert!(self.stderr.contains(phrase), "no `{phrase}` in {self:#?}");
        }
        self
    }

    pub fn records(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn last_record(&self) -> Value {
        self.records().pop().unwrap()
    }
}
