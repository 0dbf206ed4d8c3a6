//! A conversation, and what the model is shown of it.

use crate::{Message, Role, ToolCall};

/// How much of the request in hand is repeated after a summary that covers it.
const REQUEST_BYTES: usize = 2000;

/// A whole conversation, without its system prompt. Messages are only ever added.
///
/// A system message in it is a note from the program, which the model gets on the user's side.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transcript {
    /// Everything that was said.
    pub messages: Vec<Message>,
    /// What the model reads instead of the first messages.
    pub summary: Option<Summary>,
}

/// Stands for the start of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    /// How many messages it replaces. The next one is never a tool's result.
    pub covers: usize,
    /// What happened in them.
    pub text: String,
}

impl Transcript {
    /// How many messages the summary replaces.
    pub fn covered(&self) -> usize {
        self.summary.as_ref().map_or(0, |summary| summary.covers)
    }

    /// The messages for the model, with `pending` at the end. Their roles alternate.
    pub(crate) fn view(&self, pending: &[Message]) -> Vec<Message> {
        let (covered, kept) = self.messages.split_at(self.covered());
        let kept = kept.iter().chain(pending);
        let mut view = Vec::new();
        if let Some(Summary { text, .. }) = &self.summary {
            let mut text = format!("Summary of the conversation so far:\n{text}");
            let is_request = |message: &&Message| message.role == Role::User;
            let request = covered.iter().rfind(is_request);
            if let Some(request) = request.filter(|_| self.is_mid_turn(covered)) {
                let end = request.content.floor_char_boundary(REQUEST_BYTES);
                text += &format!("\n\nGo on with this request:\n{}", &request.content[..end]);
            }
            view.push(Message::user(text));
        }
        for message in kept {
            let role = if message.role == Role::System { Role::User } else { message.role };
            match view.last_mut() {
                Some(last) if last.role == Role::User && role == Role::User => {
                    last.content += &format!("\n\n{}", message.content);
                }
                _ => view.push(Message { role, ..message.clone() }),
            }
        }
        view
    }

    fn is_mid_turn(&self, messages: &[Message]) -> bool {
        messages.last().is_some_and(|last| last.role != Role::Assistant)
    }

    /// The calls at the end that have no result yet.
    pub(crate) fn open_calls(&self) -> &[ToolCall] {
        let results = self.messages.iter().rev().take_while(|last| last.role == Role::Tool).count();
        let caller = self.messages.iter().rev().nth(results);
        caller.and_then(|caller| caller.tool_calls.get(results..)).unwrap_or_default()
    }

    /// Gives every open call a result, and a turn that broke off an ending.
    pub(crate) fn close(&mut self, result: &str) {
        let results: Vec<_> =
            self.open_calls().iter().map(|call| Message::tool(&call.id, result)).collect();
        self.messages.extend(results);
        if self.is_mid_turn(&self.messages) {
            self.messages.push(Message::assistant("I was stopped before I finished."));
        }
    }
}
