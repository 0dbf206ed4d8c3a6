//! Another maker's agent as a model that runs its own tools: each reply is one run of its program.

use std::io::{BufRead, BufReader, Seek, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, thread};

use emelex_agent::{
    Agent, AgentBuilder, BoxError, Cancel, Chat, Delta, Event, LanguageModel, Message, OnDelta,
    Reply, Request, Role, ToolCall, Usage, async_trait,
};
use emelex_sandbox::process::{self, Identity};
use emelex_sandbox::{Access, Folder, Mode};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::mpsc;

use super::{Provider, claude, codex, gemini};
use crate::{Error, Result, Site};

/// A program that prints nothing for this long has hung.
const SILENCE: Duration = Duration::from_secs(60 * 60);
/// Below the context of any model that these programs offer.
const CONTEXT_TOKENS: usize = 128_000;

/// An agent program that Emelex can drive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Program {
    /// OpenAI's Codex.
    Codex,
    /// Anthropic's Claude Code.
    Claude,
    /// Google's Gemini CLI.
    Gemini,
}

/// A program with its settings. It uses its own login, and a sandbox in the nearest mode.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct External {
    /// Which program.
    pub program: Program,
    /// Its model, if not its default.
    pub model: Option<String>,
    /// Its reasoning effort, if not its default.
    pub reasoning_effort: Option<String>,
    /// Whether it only reads, whatever the sandbox would allow.
    pub is_read_only: bool,
}

/// What a program is told to run with.
pub(super) struct Launch<'a> {
    pub settings: &'a External,
    pub site: &'a Site,
    pub mode: Mode,
    /// The folders that it may change, beside the workspace.
    pub writable: Vec<PathBuf>,
}

/// What a program has said so far.
pub(super) struct Heard<'a> {
    report: OnDelta<'a>,
    /// The text since the last tool call.
    pub answer: String,
    pub usage: Usage,
    /// How the program said that the turn ended.
    pub end: Option<Result<(), String>>,
    calls: Vec<(String, String)>,
}

struct Driver {
    settings: External,
    path: PathBuf,
    site: Site,
    /// Whether it only has a question to answer.
    is_asked: bool,
}

/// Ends the program with all that it started, however the reply ends.
struct Running(std::process::Child);

impl External {
    /// The program as a model that changes what `site` allows, for an agent with no tools of its own.
    pub fn working_at(&self, site: &Site) -> Result<Arc<dyn LanguageModel>> {
        self.driver(site, false)
    }

    fn driver(&self, site: &Site, is_asked: bool) -> Result<Arc<dyn LanguageModel>> {
        let name = self.program.to_string();
        let missing = format!(
            "`{name}` is not on PATH; install it and log in, or choose another provider with `emelex agent`"
        );
        let path = site.sandbox.find_program(&name).ok_or(Error::Provider(missing.into()))?;
        Ok(Arc::new(Driver { settings: self.clone(), path, site: site.clone(), is_asked }))
    }
}

impl Provider for External {
    fn model(&mut self, site: &Site) -> Result<Arc<dyn LanguageModel>> {
        self.driver(site, true)
    }

    fn agent(&mut self, site: &Site, instructions: &str) -> Result<AgentBuilder> {
        Ok(Agent::builder(self.working_at(site)?).system(instructions))
    }

    fn is_external(&self) -> bool {
        true
    }
}

#[async_trait]
impl LanguageModel for Driver {
    fn context_tokens(&self) -> usize {
        CONTEXT_TOKENS
    }

    async fn reply(
        &self,
        request: Request,
        cancel: &Cancel,
        report: OnDelta<'_>,
    ) -> emelex_agent::Result<Reply> {
        tokio::select! {
            () = cancel.cancelled() => Err(emelex_agent::Error::Cancelled),
            reply = self.run(&request.chat, report) => {
                reply.map_err(|error| emelex_agent::Error::Model(format!("{} failed: {error}", self.settings.program).into()))
            }
        }
    }
}

impl Driver {
    async fn run(&self, chat: &Chat, report: OnDelta<'_>) -> Result<Reply, BoxError> {
        let (mut prompt, errors) =
            (tempfile::tempfile()?, tempfile::NamedTempFile::new_in(self.site.private())?);
        prompt.write_all(render(chat).as_bytes()).and_then(|()| prompt.rewind())?;
        let mut command = self.command()?;
        command.stdin(prompt).stdout(Stdio::piped()).stderr(errors.as_file().try_clone()?);
        let mut running = Running(process::tether(&mut command).spawn()?);
        let (output, (sender, mut lines)) = (running.0.stdout.take(), mpsc::channel(64));
        thread::spawn(move || {
            let mut lines = output
                .into_iter()
                .flat_map(|output| BufReader::new(output).split(b'\n'))
                .map_while(Result::ok);
            lines.try_for_each(|line| sender.blocking_send(line))
        });

        let mut heard = Heard {
            report,
            answer: String::new(),
            usage: Usage::default(),
            end: None,
            calls: Vec::new(),
        };
        let hear = match self.settings.program {
            Program::Codex => codex::hear,
            Program::Claude => claude::hear,
            Program::Gemini => gemini::hear,
        };
        let mut last_word = tokio::time::Instant::now();
        loop {
            match tokio::time::timeout(Duration::from_secs(1), lines.recv()).await {
                Ok(Some(line)) => {
                    last_word = tokio::time::Instant::now();
                    serde_json::from_slice(&line).iter().for_each(|event| hear(event, &mut heard));
                }
                Ok(None) => break,
                // What it left running may hold the pipe open.
                Err(_) if running.0.try_wait()?.is_some() => break,
                Err(_) if last_word.elapsed() > SILENCE => {
                    return Err("it timed out, silent for an hour".into());
                }
                Err(_) => {}
            }
        }
        let status = running.0.wait()?;
        match heard.end {
            Some(Ok(())) if status.success() => {
                Ok(Reply { usage: heard.usage, ..Message::assistant(heard.answer).into() })
            }
            Some(Err(problem)) => Err(problem.into()),
            _ => {
                let errors = Folder::open(self.site.private())?.tail(
                    errors.path().file_name().unwrap_or_default(),
                    10,
                    1500,
                );
                Err(format!("it ended without an answer ({status}): {errors}").into())
            }
        }
    }

    fn command(&self) -> std::io::Result<Command> {
        let (settings, site, sandbox) = (&self.settings, &self.site, &self.site.sandbox);
        let mode = if settings.is_read_only || self.is_asked && sandbox.is_confined() {
            Mode::ReadOnly
        } else {
            sandbox.mode()
        };
        let writable = sandbox
            .paths(Access::Writable)
            .filter(|path| !path.starts_with(sandbox.workspace()) && path.is_dir());
        let launch = Launch { settings, site, mode, writable: writable.map(Into::into).collect() };
        let mut command = match settings.program {
            Program::Codex => codex::command(&self.path, &launch),
            Program::Claude => claude::command(&self.path, &launch),
            Program::Gemini => gemini::command(&self.path, &launch)?,
        };
        command.args(settings.model.iter().map(|model| format!("--model={model}")));
        // It needs a key for its own service, which may have any name, but never these.
        for name in ["HF_TOKEN", "EMELEX_ENDPOINT_KEY"] {
            command.env_remove(name);
        }
        if command.get_current_dir().is_none() {
            command.current_dir(sandbox.workspace()).env("TMPDIR", site.temporary());
        }
        // The program itself may not be confined, and must not find a `git` or a `node` of its agent's making.
        site.lead_path(&mut command, Some(sandbox.trusted_path()));
        Ok(command)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if matches!(self.0.try_wait(), Ok(None)) {
            Identity::of(self.0.id()).inspect(|process| process.end());
            let _ = self.0.wait();
        }
    }
}

impl Heard<'_> {
    pub fn text(&mut self, text: &Value) {
        let text = string(text);
        self.answer += &text;
        (self.report)(Delta::Text(text));
    }

    /// Begins a message, after which the one before is no longer the answer.
    pub fn next_message(&mut self) {
        if !std::mem::take(&mut self.answer).is_empty() {
            (self.report)(Delta::Text("\n\n".into()));
        }
    }

    pub fn reasoning(&mut self, text: &Value) {
        (self.report)(Delta::Reasoning(string(text)));
    }

    pub fn warning(&mut self, text: &Value) {
        (self.report)(Delta::Warning(string(text)));
    }

    pub fn call(&mut self, id: &Value, name: &str, arguments: &Value) {
        let (id, name) = (string(id), name.to_owned());
        if self.calls.iter().all(|(known, _)| *known != id) {
            self.answer.clear();
            self.calls.push((id.clone(), name.clone()));
            let arguments = arguments.as_object().cloned().unwrap_or_default();
            (self.report)(Delta::Tool(Event::ToolCall(ToolCall {
                id: id.clone(),
                name: name.clone(),
                arguments,
            })));
            (self.report)(Delta::Tool(Event::ToolStarted { id, name }));
        }
    }

    pub fn result(&mut self, id: &Value, output: &Value, is_error: bool) {
        if let Some((id, name)) = self.calls.iter().find(|(known, _)| id == known).cloned() {
            (self.report)(Delta::Tool(Event::ToolCompleted {
                id,
                name,
                output: string(output),
                is_error,
            }));
        }
    }

    pub fn succeed(&mut self, prompt: u64, cached: &Value, completion: &Value) {
        let (cached_tokens, completion_tokens) =
            (count(cached) as usize, count(completion) as usize);
        self.usage = Usage { prompt_tokens: prompt as usize, cached_tokens, completion_tokens };
        self.end = Some(Ok(()));
    }
}

pub(super) fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or_default()
}

/// The text of a string, or of a list of content blocks.
pub(super) fn string(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(blocks) => {
            blocks.iter().map(|block| string(block.get("text").unwrap_or(block))).collect()
        }
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

/// The whole conversation as one prompt, so that a Session does not depend on the program's own store.
fn render(chat: &Chat) -> String {
    let last_answer = chat.messages.iter().rposition(|message| message.role == Role::Assistant);
    let part = |(at, message): (usize, &Message)| match message.role {
        Role::User if last_answer.is_some_and(|last| at < last) => {
            format!("<earlier_user_message>\n{}\n</earlier_user_message>", message.content)
        }
        Role::Assistant => {
            format!("<your_earlier_answer>\n{}\n</your_earlier_answer>", message.content)
        }
        _ => message.content.clone(),
    };
    crate::prompts::paragraphs(chat.messages.iter().enumerate().map(part))
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
