//! The turn loop.

mod builder;
mod calls;
mod compaction;

use std::collections::HashSet;
use std::sync::Arc;

use serde::Serialize;

pub use self::builder::{AgentBuilder, DEFAULT_MAX_STEPS};
use crate::output::Outputs;
use crate::repetition::{Calls, Tail};
use crate::{
    Approver, Cancel, Chat, Delta, Error, Event, FinishReason, Journal, LanguageModel, Message,
    Options, Reply, Request, Result, Tool, ToolSpec, Transcript, Usage,
};

const NOT_RUN: &str = "Not run: the turn was stopped.";
const INTERRUPTED: &str = "Stopped while it was running. It may have had some of its effects.";
const CUT_CALL: &str = "Your tool call was cut off because it was too long, so it did not run. \
    Do the work in smaller calls.";
const UNREADABLE_CALL: &str = "Your tool call could not be read, so it did not run. Make it again, with valid JSON arguments.";

/// A conversation with a model that may call tools.
pub struct Agent {
    model: Arc<dyn LanguageModel>,
    /// What every request begins with: the system prompt, the tools and any examples.
    opening: Chat,
    options: Options,
    tools: Vec<Arc<dyn Tool>>,
    disabled: HashSet<String>,
    approver: Arc<dyn Approver>,
    max_steps: usize,
    transcript: Transcript,
    journal: Option<Box<dyn Journal>>,
    /// How many messages the journal has.
    saved: usize,
    /// Messages that join the transcript with the model's next reply.
    pending: Vec<Message>,
    is_call_running: bool,
    /// The last count of the model's own: its tokens, and the messages that they were for.
    measured: Option<(usize, usize)>,
    outputs: Arc<Outputs>,
}

/// A turn that ended with an answer.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Turn {
    /// The model's last message.
    pub text: String,
    /// What it thought before that message.
    pub reasoning: String,
    /// Why that message ended.
    pub finish_reason: FinishReason,
    /// The tokens of all the turn's requests together.
    pub usage: Usage,
    /// How many replies the model wrote.
    pub steps: usize,
    /// The tokens that the conversation now takes.
    pub context_used: usize,
    /// The tokens that it may take.
    pub context_tokens: usize,
}

/// What lasts for one turn.
struct Run<'a> {
    id: u64,
    cancel: &'a Cancel,
    report: &'a mut (dyn FnMut(Event) + Send),
    calls: Calls,
}

impl Agent {
    /// Starts with no instructions and no tools, and denies whatever needs approval.
    pub fn builder(model: Arc<dyn LanguageModel>) -> AgentBuilder {
        AgentBuilder::new(model)
    }

    /// Answers a message, calling tools for as long as the model asks to.
    ///
    /// However a turn ends, the next can follow it. One that ends before the model's first reply
    /// leaves no trace; after that, whatever happened stays in the conversation.
    pub async fn turn(
        &mut self,
        message: impl Into<String>,
        cancel: &Cancel,
        mut report: impl FnMut(Event) + Send,
    ) -> Result<Turn> {
        report(Event::TurnStarted);
        let mut run = Run::new(cancel, &mut report);
        let outcome = self.answer(message.into(), &mut run).await;
        // A journal that fails here fails the next turn, before that does anything.
        let _ = self.settle();
        report(match &outcome {
            Ok(turn) => Event::TurnCompleted(turn.clone()),
            Err(Error::Cancelled) => Event::Cancelled,
            Err(error) => Event::TurnFailed { message: error.to_string() },
        });
        outcome
    }

    /// Tells the model something with the next message, which leaves the cached prefix as it is.
    pub fn note(&mut self, text: impl Into<String>) {
        let note = Message::system(text);
        if !self.pending.contains(&note) {
            self.pending.push(note);
        }
    }

    /// Has a local model read the conversation so far, as while the user types, until the result
    /// is dropped.
    pub fn read_ahead(&self) -> Option<emelex_engine::Generation> {
        self.model.read_ahead(self.request(&[Message::user("?")]))
    }

    /// The model that answers.
    pub fn model(&self) -> &Arc<dyn LanguageModel> {
        &self.model
    }

    /// The conversation so far.
    pub fn transcript(&self) -> &Transcript {
        &self.transcript
    }

    /// The tools that the model is told of, and whether each may run.
    pub fn tools(&self) -> impl Iterator<Item = (&ToolSpec, bool)> {
        self.opening.tools.iter().map(|spec| (spec, !self.disabled.contains(&spec.name)))
    }

    /// Lets a tool run, or refuses its calls. The model is told of it either way.
    pub fn enable_tool(&mut self, name: &str, is_enabled: bool) {
        if is_enabled {
            self.disabled.remove(name);
        } else {
            self.disabled.insert(name.into());
        }
    }

    async fn answer(&mut self, message: String, run: &mut Run<'_>) -> Result<Turn> {
        self.settle()?;
        self.pending.push(Message::user(message));
        let mut usage = Usage::default();
        for steps in 1..=self.max_steps {
            let Reply { mut message, has_broken_call, finish_reason, usage: used } =
                self.reply_within_context(run).await?;
            usage.prompt_tokens += used.prompt_tokens;
            usage.cached_tokens += used.cached_tokens;
            usage.completion_tokens += used.completion_tokens;
            name_calls(&mut message);
            self.transcript.messages.append(&mut self.pending);
            self.transcript.messages.push(message.clone());
            let tokens = used.prompt_tokens + used.completion_tokens;
            self.measured = (tokens > 0).then_some((tokens, self.transcript.messages.len()));
            self.save()?;

            for (index, call) in message.tool_calls.iter().enumerate() {
                self.call(call, message.tool_calls.len() - index, run).await?;
            }
            if message.tool_calls.is_empty() && !has_broken_call {
                return Ok(Turn {
                    text: message.content,
                    reasoning: message.reasoning,
                    finish_reason,
                    usage,
                    steps,
                    context_used: self.used_tokens(),
                    context_tokens: self.model.context_tokens(),
                });
            }
            if has_broken_call {
                let is_cut = finish_reason == FinishReason::Length;
                self.object(if is_cut { CUT_CALL } else { UNREADABLE_CALL }, run);
            }
            if run.calls.are_stuck() {
                return Err(Error::Repeating);
            }
        }
        Err(Error::TooManySteps(self.max_steps))
    }

    fn object(&mut self, objection: &str, run: &mut Run<'_>) {
        run.calls.is_repeat(objection);
        (run.report)(Event::Warning { message: "the model wrote a broken tool call".into() });
        // Some templates allow nothing between a result and the next reply.
        if self.transcript.messages.last().is_some_and(|last| last.tool_call_id.is_none()) {
            self.transcript.messages.push(Message::system(objection));
        }
    }

    fn request(&self, pending: &[Message]) -> Request {
        let mut chat = self.opening.clone();
        chat.messages.extend(self.transcript.view(pending));
        Request { chat, options: self.options.clone() }
    }

    async fn reply(&self, run: &mut Run<'_>) -> Result<Reply> {
        let (stop, mut tail) = (run.cancel.child_token(), Tail::default());
        let mut report = |delta: Delta| {
            if let Delta::Text(text) | Delta::Reasoning(text) | Delta::Arguments(text) = &delta
                && tail.loops(text)
            {
                stop.cancel();
            }
            (run.report)(match delta {
                Delta::Progress(progress) => Event::ModelProgress(progress),
                Delta::Text(text) => Event::TextDelta { text },
                Delta::Reasoning(text) => Event::ReasoningDelta { text },
                Delta::Warning(message) => Event::Warning { message },
                Delta::Tool(event) => event,
                Delta::Arguments(_) => return,
            });
        };
        match self.model.reply(self.request(&self.pending), &stop, &mut report).await {
            Err(Error::Cancelled) if !run.cancel.is_cancelled() => Err(Error::Repeating),
            outcome => outcome,
        }
    }

    /// Ends a turn that broke off, even by having its future dropped, and saves what is unsaved.
    fn settle(&mut self) -> Result<()> {
        self.pending.retain(|message| message.role == crate::Role::System);
        if std::mem::take(&mut self.is_call_running)
            && let Some(call) = self.transcript.open_calls().first()
        {
            self.transcript.messages.push(Message::tool(&call.id, INTERRUPTED));
        }
        self.transcript.close(NOT_RUN);
        self.save()
    }

    fn save(&mut self) -> Result<()> {
        let unsaved = &self.transcript.messages[self.saved..];
        if let Some(journal) = self.journal.as_mut().filter(|_| !unsaved.is_empty()) {
            journal.append(unsaved).map_err(Error::Journal)?;
        }
        self.saved = self.transcript.messages.len();
        Ok(())
    }
}

impl<'a> Run<'a> {
    fn new(cancel: &'a Cancel, report: &'a mut (dyn FnMut(Event) + Send)) -> Self {
        Self { id: fastrand::u64(..), cancel, report, calls: Calls::default() }
    }
}

/// Some servers give calls no id, or all the same one.
fn name_calls(message: &mut Message) {
    let mut seen = HashSet::new();
    for call in &mut message.tool_calls {
        if call.id.is_empty() || !seen.insert(call.id.clone()) {
            call.id = std::iter::repeat_with(fastrand::alphanumeric).take(9).collect();
        }
    }
}
