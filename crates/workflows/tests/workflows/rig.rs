//! A workspace, and a model that answers from a script.

use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use emelex_agent::{
    Cancel, LanguageModel, Message, OnDelta, Reply, Request, Role, ToolCall, async_trait,
};
use emelex_sandbox::Mode;
use emelex_workflows::provider::Builtin;
use emelex_workflows::{Assistant, Event, Kind, Result, Source, Summary, Workflow, Workspace};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const DONE: &str = "<promise>DONE</promise>";

pub enum Say {
    Text(String),
    Call(&'static str, Value),
    /// Stops the run, as Ctrl-C does.
    Interrupt,
}

pub fn text(text: impl ToString) -> Say {
    Say::Text(text.to_string())
}

pub fn shell(command: impl ToString) -> Say {
    Say::Call("shell", json!({"command": command.to_string()}))
}

pub fn job(command: &str) -> Say {
    Say::Call("start_job", json!({"command": command}))
}

#[derive(Default)]
struct Script {
    lines: Mutex<VecDeque<Say>>,
    /// The message that opened each turn or question.
    prompts: Mutex<Vec<String>>,
    cancel: Cancel,
}

#[async_trait]
impl LanguageModel for Script {
    fn context_tokens(&self) -> usize {
        16_000
    }

    async fn reply(
        &self,
        request: Request,
        _: &Cancel,
        _: OnDelta<'_>,
    ) -> emelex_agent::Result<Reply> {
        let last = request.chat.messages.last().unwrap();
        if last.role == Role::User {
            self.prompts.lock().unwrap().push(last.content.clone());
        }
        let next = self.lines.lock().unwrap().pop_front();
        match next.unwrap_or_else(|| panic!("the script has no answer to {last:#?}")) {
            Say::Text(text) => Ok(Message::assistant(text).into()),
            Say::Call(name, arguments) => {
                let call = ToolCall::from_json_text("", name, &arguments.to_string());
                Ok(Message { tool_calls: vec![call], ..Message::assistant("") }.into())
            }
            Say::Interrupt => {
                self.cancel.cancel();
                Err(emelex_agent::Error::Cancelled)
            }
        }
    }
}

pub struct Rig {
    root: TempDir,
}

pub struct Ran<T = Summary> {
    pub result: Result<T>,
    pub prompts: Vec<String>,
    pub events: Vec<Event>,
}

impl Rig {
    pub fn new() -> Self {
        let rig = Self { root: TempDir::new().unwrap() };
        fs::create_dir(rig.path("")).unwrap();
        rig
    }

    pub fn home(&self) -> PathBuf {
        self.root.path().join("home")
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.path().join("my work").join(name)
    }

    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    pub fn read(&self, name: impl AsRef<Path>) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Runs a script in the workspace, as its user.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let git = r#"git() { command git -c user.name=T -c user.email=t@localhost -c commit.gpgSign=false "$@"; }"#;
        let output = Command::new("sh")
            .args(["-ec", &format!("{git}\n{script}")])
            .current_dir(self.path(""))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim_end().into()
    }

    pub fn workflow(&self, kind: Kind) -> Workflow {
        let mut workflow = Workflow::new(
            kind,
            Source::text("Melt it."),
            Workspace::new(&self.home(), &self.path("")).unwrap(),
        );
        (workflow.init_git, workflow.confinement.mode, workflow.arxiv) =
            (true, Mode::DangerFullAccess, None);
        workflow
    }
}

/// Runs a workflow, which must use the whole script.
#[track_caller]
pub fn run(workflow: &Workflow, lines: impl IntoIterator<Item = Say>) -> Ran {
    with_assistant(lines, |assistant| workflow.run(assistant))
}

#[track_caller]
pub fn with_assistant<T>(
    lines: impl IntoIterator<Item = Say>,
    work: impl FnOnce(&mut Assistant) -> Result<T>,
) -> Ran<T> {
    let script =
        Arc::new(Script { lines: Mutex::new(lines.into_iter().collect()), ..Script::default() });
    let (model, events) = (script.clone(), Arc::<Mutex<Vec<_>>>::default());
    let (provider, seen) = (Builtin::new(move || Ok(model.clone())), events.clone());
    let observer = Arc::new(move |event| seen.lock().unwrap().push(event));
    let result =
        work(&mut Assistant::new(Box::new(provider), script.cancel.clone(), observer).unwrap());
    let (prompts, events) =
        (script.prompts.lock().unwrap().clone(), events.lock().unwrap().clone());
    assert!(
        script.lines.lock().unwrap().is_empty(),
        "{:?} came early, after {prompts:#?}",
        result.err()
    );
    Ran { result, prompts, events }
}

impl Ran {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.summary().failures, [""; 0]);
        self
    }

    #[track_caller]
    pub fn summary(&self) -> &Summary {
        self.result.as_ref().unwrap()
    }

    pub fn log(&self) -> String {
        self.events.iter().map(|event| serde_json::to_string(event).unwrap() + "\n").collect()
    }
}

#[track_caller]
pub fn assert_has(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no `{phrase}` in:\n{text}");
    }
}
