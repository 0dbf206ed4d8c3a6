//! A scripted model, and a workspace to use it in.

use std::collections::VecDeque;
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use emelex_agent::{
    Agent, AgentBuilder, ApprovalRequest, ApproveAll, Cancel, Delta, Error, Event, LanguageModel,
    Message, OnDelta, Reply, Request, Result, ToolCall, Toolbox, Turn, Workspace, async_trait,
};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const CONTEXT: usize = 4000;

/// Gives its replies in order, and refuses a prompt that is too long as a real model does.
#[derive(Default)]
pub struct Scripted {
    replies: Mutex<VecDeque<Reply>>,
    pub requests: Mutex<Vec<Request>>,
    /// All that it was asked to summarize.
    pub summarized: Mutex<String>,
}

#[async_trait]
impl LanguageModel for Scripted {
    fn context_tokens(&self) -> usize {
        CONTEXT
    }

    async fn reply(&self, request: Request, cancel: &Cancel, report: OnDelta<'_>) -> Result<Reply> {
        if self.count_tokens(&json!(request.chat).to_string()) >= CONTEXT {
            return Err(Error::ContextOverflow { message: "too long".into(), context: None });
        }
        if let Some(text) = request.chat.messages[0].content.strip_prefix("<conversation>") {
            self.summarized.lock().unwrap().push_str(text);
            return Ok(Message::assistant("A summary.").into());
        }
        self.requests.lock().unwrap().push(request);
        let reply = self.replies.lock().unwrap().pop_front();
        let reply = reply.ok_or(Error::Model("the script has ended".into()))?;
        report(Delta::Text(reply.message.content.clone()));
        if cancel.is_cancelled() { Err(Error::Cancelled) } else { Ok(reply) }
    }
}

pub fn calls(calls: impl IntoIterator<Item = (&'static str, Value)>) -> Reply {
    let call = |(name, arguments): (&str, Value)| {
        ToolCall::from_json_text("", name, &arguments.to_string())
    };
    Message { tool_calls: calls.into_iter().map(call).collect(), ..Message::assistant("") }.into()
}

pub fn say(text: &str) -> Reply {
    Message::assistant(text).into()
}

pub struct Rig {
    pub agent: Agent,
    pub model: Arc<Scripted>,
    pub workspace: Arc<Workspace>,
    /// What the approver was asked in the last turn.
    pub asked: Vec<ApprovalRequest>,
    runtime: tokio::runtime::Runtime,
    folder: TempDir,
}

impl Rig {
    /// All default tools, with every call approved.
    pub fn new() -> Self {
        Self::with(Toolbox::default(), |workspace| workspace, |agent| agent)
    }

    pub fn with(
        toolbox: Toolbox,
        confine: impl FnOnce(Workspace) -> Workspace,
        adjust: impl FnOnce(AgentBuilder) -> AgentBuilder,
    ) -> Self {
        let (folder, model) = (TempDir::new().unwrap(), Arc::<Scripted>::default());
        fs::create_dir(folder.path().join("work")).unwrap();
        let workspace = Arc::new(confine(Workspace::open(folder.path().join("work")).unwrap()));
        let agent =
            Agent::builder(model.clone()).tools(toolbox.build(&workspace)).approver(ApproveAll);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Self { agent: adjust(agent).build(), model, workspace, asked: Vec::new(), runtime, folder }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join("work").join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Runs a turn, and shows each event to `watch` as it happens.
    pub fn watch(
        &mut self,
        message: &str,
        replies: impl IntoIterator<Item = Reply>,
        mut watch: impl FnMut(&Event, &Cancel) + Send,
    ) -> Result<Turn> {
        *self.model.replies.lock().unwrap() = replies.into_iter().collect();
        let (cancel, asked) = (Cancel::new(), &mut self.asked);
        asked.clear();
        self.runtime.block_on(self.agent.turn(message, &cancel, |event| {
            watch(&event, &cancel);
            if let Event::ApprovalRequested(request) = event {
                asked.push(request);
            }
        }))
    }

    pub fn turn(&mut self, replies: impl IntoIterator<Item = Reply>) -> Result<Turn> {
        self.watch("Go", replies, |_, _| {})
    }

    /// What the model is told about one call, with `meanwhile` run while approval is awaited.
    pub fn call_while(
        &mut self,
        name: &'static str,
        arguments: Value,
        meanwhile: impl Fn() + Send + Sync,
    ) -> String {
        let mut told = String::new();
        let watch = |event: &Event, _: &Cancel| match event {
            Event::ApprovalRequested(_) => meanwhile(),
            Event::ToolCompleted { output, .. } => told.clone_from(output),
            _ => {}
        };
        self.watch("Go", [calls([(name, arguments)]), say("Done.")], watch).unwrap();
        told
    }

    pub fn call(&mut self, name: &'static str, arguments: Value) -> String {
        self.call_while(name, arguments, || {})
    }

    pub fn contents(&self) -> Vec<&str> {
        self.agent.transcript().messages.iter().map(|message| &*message.content).collect()
    }
}

#[track_caller]
pub fn assert_has(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in {text:?}");
    }
}
