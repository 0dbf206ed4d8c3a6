//! An agent whose conversation is saved as it goes, and that recalls Knowledge.

use serde_json::json;

use super::{Agent, AgentBuilder, AgentSettings, Cancel, Event, Role, Turn};
use crate::memory::{JobKind, OwnedSession};
use crate::{Emelex, Result};

const RECALL_HEADING: &str = "Notes from earlier work in this project, which may be out of date:";
/// Recalled Knowledge takes at most this part of the context in one turn.
const RECALL_SHARE: usize = 8;

/// A durable conversation, which this process has until it is dropped.
pub struct Session {
    agent: Agent,
    stored: OwnedSession,
    emelex: Emelex,
}

impl Session {
    /// Begins a Session in the workspace. `agent` comes from [`AgentSettings::agent`].
    pub fn begin(emelex: &Emelex, settings: &AgentSettings, agent: AgentBuilder) -> Result<Self> {
        let (workspace, model) = (emelex.directory(), settings.source.to_string());
        let stored = emelex.memory()?.create_session(workspace, &model, &json!(settings))?;
        Self::resume(emelex, stored, agent)
    }

    /// Goes on with a Session. It is an error if a crash has left a call's effects unknown.
    pub fn resume(emelex: &Emelex, stored: OwnedSession, agent: AgentBuilder) -> Result<Self> {
        stored.recover(false)?;
        let agent = agent.transcript(stored.record()?.transcript).conversation(stored.id());
        Ok(Self { agent: agent.journal(stored.clone()).build(), stored, emelex: emelex.clone() })
    }

    /// The Session's id.
    pub fn id(&self) -> &str {
        self.stored.id()
    }

    /// The agent, for its transcript and its tools.
    pub fn agent(&mut self) -> &mut Agent {
        &mut self.agent
    }

    /// [`Agent::turn`], with the Knowledge that bears on the message.
    pub async fn turn(
        &mut self,
        message: impl Into<String>,
        cancel: &Cancel,
        report: impl FnMut(Event) + Send,
    ) -> Result<Turn> {
        let message = message.into();
        self.recall(&message)?;
        Ok(self.agent.turn(message, cancel, report).await?)
    }

    /// [`Agent::compact`]. If that does not finish, it is left as a job.
    pub async fn compact(
        &mut self,
        cancel: &Cancel,
        report: impl FnMut(Event) + Send,
    ) -> Result<bool> {
        self.stored.queue(JobKind::Compaction)?;
        Ok(self.agent.compact(cancel, report).await?)
    }

    /// Leaves a job that draws Knowledge from what was said. No model runs now.
    pub fn close(self) -> Result<()> {
        Ok(self.stored.queue(JobKind::Distillation)?)
    }

    /// [`Self::close`], but a Session in which nothing was said is deleted.
    pub fn close_or_discard(self) -> Result<()> {
        let stored = self.stored.clone();
        self.close()?;
        Ok(stored.delete_if_empty()?)
    }

    /// Entries go in with the message, not the system prompt, so the cached prefix stays whole.
    fn recall(&mut self, question: &str) -> Result<()> {
        let most = self.emelex.config().memory.recall_entries;
        let entries = self.stored.memory().recall(self.emelex.directory(), question, most)?;
        let (transcript, model) = (self.agent.transcript(), self.agent.model());
        let in_view = &transcript.messages[transcript.covered()..];
        let notes: Vec<_> = in_view.iter().filter(|note| note.role == Role::System).collect();
        let (mut text, mut room) = (String::new(), model.context_tokens() / RECALL_SHARE);
        for entry in entries {
            let line = format!("- {}: {}\n", entry.key, entry.text);
            let is_told = notes.iter().any(|note| note.content.contains(&line));
            if let Some(left) = room.checked_sub(model.count_tokens(&line)).filter(|_| !is_told) {
                (text, room) = (text + &line, left);
            }
        }
        if !text.is_empty() {
            self.agent.note(format!("{RECALL_HEADING}\n{text}"));
        }
        Ok(())
    }
}
