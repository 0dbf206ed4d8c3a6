//! The caller's end of a request.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use emelex_prompt::{Message, ToolCall};

use crate::{Completion, Error, Event, Logprobs, Result};

/// The events of one request. They wait here until they are read, so a slow reader holds up
/// nobody. Dropping this cancels the request.
#[derive(Debug)]
pub struct Generation {
    events: flume::Receiver<Result<Event>>,
    canceller: Canceller,
    pub(crate) written: Arc<AtomicUsize>,
    ended: bool,
}

/// Cancels a request from any thread.
#[derive(Clone, Debug, Default)]
pub struct Canceller(Arc<AtomicBool>);

/// All that a request gave.
#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    /// The answer.
    pub text: String,
    /// What the model thought first.
    pub reasoning: String,
    /// The complete calls.
    pub tool_calls: Vec<ToolCall>,
    /// The text of calls that were cut off or cannot be read.
    pub broken_calls: Vec<String>,
    /// One entry for each sampled token, if they were asked for.
    pub logprobs: Vec<Logprobs>,
    /// What the user should know.
    pub warnings: Vec<String>,
    /// How the request ended.
    pub completion: Completion,
}

impl Generation {
    pub(crate) fn new(events: flume::Receiver<Result<Event>>, canceller: Canceller) -> Self {
        Self { events, canceller, written: Arc::default(), ended: false }
    }

    /// Waits for the next event. There is none after [`Event::Completed`] or an error.
    ///
    /// No event is lost if the future is dropped.
    pub async fn next(&mut self) -> Option<Result<Event>> {
        if self.ended {
            return None;
        }
        let received = self.events.recv_async().await;
        Some(self.note(received))
    }

    /// [`Generation::next`], blocking the thread.
    pub fn blocking_next(&mut self) -> Option<Result<Event>> {
        (!self.ended).then(|| self.note(self.events.recv()))
    }

    /// Waits for the request to end, and gathers the events that have not been read.
    pub async fn reply(mut self) -> Result<Reply> {
        let mut events = Vec::new();
        while let Some(event) = self.next().await {
            events.push(event?);
        }
        Reply::from_events(events)
    }

    /// [`Generation::reply`], blocking the thread.
    pub fn blocking_reply(mut self) -> Result<Reply> {
        Reply::from_events(std::iter::from_fn(|| self.blocking_next()).collect::<Result<Vec<_>>>()?)
    }

    /// The tokens of the reply so far, whether or not their events have been read.
    pub fn written(&self) -> usize {
        self.written.load(Ordering::Relaxed)
    }

    /// A handle that cancels this request.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    fn note(&mut self, received: Result<Result<Event>, flume::RecvError>) -> Result<Event> {
        let event = received.unwrap_or(Err(Error::Stopped));
        self.ended = matches!(event, Err(_) | Ok(Event::Completed(_)));
        event
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.canceller.cancel();
    }
}

impl Canceller {
    /// Ends the request after the step under way, with
    /// [`FinishReason::Cancelled`](crate::FinishReason::Cancelled).
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl Reply {
    /// Gathers a request's events, which must reach [`Event::Completed`].
    pub fn from_events(events: impl IntoIterator<Item = Event>) -> Result<Self> {
        let (mut text, mut reasoning) = (String::new(), String::new());
        let (mut tool_calls, mut broken_calls, mut logprobs) = (Vec::new(), Vec::new(), Vec::new());
        let mut warnings = Vec::new();
        for event in events {
            match event {
                Event::Progress { .. } | Event::CallStarted { .. } | Event::CallArguments(_) => {}
                Event::Warning(warning) => warnings.push(warning),
                Event::Text(more) => text += &more,
                Event::Reasoning(more) => reasoning += &more,
                Event::ToolCall(call) => tool_calls.push(call),
                Event::BrokenCall(call) => broken_calls.push(call),
                Event::Logprobs(entry) => logprobs.push(entry),
                Event::Completed(completion) => {
                    return Ok(Self {
                        text,
                        reasoning,
                        tool_calls,
                        broken_calls,
                        logprobs,
                        warnings,
                        completion,
                    });
                }
            }
        }
        Err(Error::Invalid("the reply's last event has already been read".into()))
    }

    /// The reply as the assistant's next message in the conversation.
    pub fn message(&self) -> Message {
        Message {
            reasoning: self.reasoning.clone(),
            tool_calls: self.tool_calls.clone(),
            ..Message::assistant(&self.text)
        }
    }
}
