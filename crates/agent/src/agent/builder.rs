//! Setting up an agent.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::Value;

use super::Agent;
use crate::examples::examples;
use crate::{
    Action, Approver, Arguments, Chat, Context, DenyAll, Journal, LanguageModel, Message, Options,
    Thinking, Tool, ToolResult, ToolSpec, Transcript,
};

/// How many replies a turn may take, unless configured.
pub const DEFAULT_MAX_STEPS: usize = 100;
/// In a smaller context they would crowd out the work.
const ROOM_FOR_EXAMPLES: usize = 4096;

/// Sets up an [`Agent`].
#[must_use]
pub struct AgentBuilder(Agent);

impl AgentBuilder {
    pub(super) fn new(model: Arc<dyn LanguageModel>) -> Self {
        Self(Agent {
            model,
            opening: Chat::default(),
            options: Options::default(),
            tools: Vec::new(),
            disabled: HashSet::new(),
            approver: Arc::new(DenyAll),
            max_steps: DEFAULT_MAX_STEPS,
            transcript: Transcript::default(),
            journal: None,
            saved: 0,
            pending: Vec::new(),
            is_call_running: false,
            measured: None,
            outputs: Arc::default(),
        })
    }

    /// The system prompt, such as that of [`system_prompt`](crate::system_prompt).
    pub fn system(mut self, text: impl Into<String>) -> Self {
        self.0.opening.messages = vec![Message::system(text)];
        self
    }

    /// Adds a tool, or replaces the one of its name.
    pub fn tool(self, tool: impl Tool + 'static) -> Self {
        self.tools([Arc::new(tool) as Arc<dyn Tool>])
    }

    /// Adds tools, such as those of a [`Toolbox`](crate::Toolbox).
    pub fn tools(mut self, tools: impl IntoIterator<Item = Arc<dyn Tool>>) -> Self {
        for tool in tools {
            let (spec, specs) = (tool.spec(), &mut self.0.opening.tools);
            match specs.iter().position(|known| known.name == spec.name) {
                Some(at) => (specs[at], self.0.tools[at]) = (spec, tool),
                None => {
                    specs.push(spec);
                    self.0.tools.push(tool);
                }
            }
        }
        self
    }

    /// Who decides on calls that need approval.
    pub fn approver(mut self, approver: impl Approver + 'static) -> Self {
        self.0.approver = Arc::new(approver);
        self
    }

    /// Tells the model of a tool that it has used before, but refuses its calls.
    pub fn retired_tool(self, spec: ToolSpec) -> Self {
        self.tool(Retired(spec))
    }

    /// How the model writes.
    pub fn options(mut self, options: Options) -> Self {
        self.0.options = options;
        self
    }

    /// Names the conversation, so that what it leaves in the prompt cache can be deleted with it.
    /// This comes after [`Self::options`].
    pub fn conversation(mut self, name: impl Into<String>) -> Self {
        self.0.options.conversation = Some(name.into());
        self
    }

    /// Whether the model reasons before it answers.
    pub fn thinking(mut self, thinking: Thinking) -> Self {
        self.0.opening.thinking = thinking;
        self
    }

    /// Sets a variable of the chat template, such as `reasoning_effort`.
    pub fn variable(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.0.opening.variables.insert(name.into(), value.into());
        self
    }

    /// How many replies a turn may take.
    pub fn max_steps(mut self, steps: usize) -> Self {
        self.0.max_steps = steps;
        self
    }

    /// Continues a conversation, all of which the journal already has.
    pub fn transcript(mut self, mut transcript: Transcript) -> Self {
        self.0.saved = transcript.messages.len();
        transcript.summary.take_if(|summary| summary.covers > self.0.saved);
        self.0.transcript = transcript;
        self
    }

    /// Where to keep the conversation.
    pub fn journal(mut self, journal: impl Journal + 'static) -> Self {
        self.0.journal = Some(Box::new(journal));
        self
    }

    /// The agent.
    pub fn build(mut self) -> Agent {
        let Agent { model, opening, .. } = &mut self.0;
        if model.needs_examples() && model.context_tokens() >= ROOM_FOR_EXAMPLES {
            opening.messages.extend(examples(&opening.tools));
        }
        self.0
    }
}

struct Retired(ToolSpec);

impl Tool for Retired {
    fn spec(&self) -> ToolSpec {
        self.0.clone()
    }

    fn prepare(&self, _: Arguments, _: &Context) -> ToolResult<Action> {
        Err(format!("`{}` is no longer available. Do without it.", self.0.name))
    }
}
