//! A model in this process.

use std::time::{Duration, Instant};

use async_trait::async_trait;
use emelex_engine::{Engine, Event, Generation, Options, Prompt};

use super::{Delta, LanguageModel, OnDelta, Reply, Request};
use crate::{Cancel, Error, FinishReason, Message, Progress, Result};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(120);

#[async_trait]
impl LanguageModel for Engine {
    fn context_tokens(&self) -> usize {
        self.context()
    }

    fn count_tokens(&self, text: &str) -> usize {
        let tokens = self.codec().and_then(|codec| codec.tokenizer().encode(text).ok());
        tokens.map_or(text.len(), |tokens| tokens.len())
    }

    fn needs_examples(&self) -> bool {
        let template = self.codec().and_then(|codec| codec.template());
        template.is_some_and(|template| !template.capabilities().tools)
    }

    fn read_ahead(&self, Request { chat, options }: Request) -> Option<Generation> {
        let options = Options { max_tokens: Some(0), ..options };
        self.submit(emelex_engine::Request { prompt: Prompt::Chat(chat), options }).ok()
    }

    async fn reply(&self, request: Request, cancel: &Cancel, report: OnDelta<'_>) -> Result<Reply> {
        let Request { chat, options } = request;
        let mut generation =
            self.submit(emelex_engine::Request { prompt: Prompt::Chat(chat), options })?;
        let (mut message, mut has_broken_call) = (Message::assistant(""), false);
        let (mut progress, mut reported) = (Progress::default(), Instant::now());
        loop {
            // A reader that has fallen behind never waits, and others must still get their turn.
            tokio::task::coop::consume_budget().await;
            let Some(event) = cancel.run_until_cancelled(generation.next()).await else {
                generation.canceller().cancel();
                while generation.next().await.is_some() {}
                return Err(Error::Cancelled);
            };
            match event.unwrap_or(Err(emelex_engine::Error::Stopped))? {
                Event::Progress { processed, total, cached } => {
                    progress = Progress { processed, total, cached, written: 0 };
                    report(Delta::Progress(progress));
                }
                Event::Text(text) => {
                    message.content += &text;
                    report(Delta::Text(text));
                }
                Event::Reasoning(text) => {
                    message.reasoning += &text;
                    report(Delta::Reasoning(text));
                }
                Event::CallArguments(json) => report(Delta::Arguments(json)),
                Event::ToolCall(call) => message.tool_calls.push(call),
                Event::BrokenCall(_) => has_broken_call = true,
                Event::Warning(warning) => report(Delta::Warning(warning)),
                Event::CallStarted { .. } | Event::Logprobs(_) => {}
                Event::Completed(end) if end.finish_reason == FinishReason::Cancelled => {
                    return Err(Error::Cancelled);
                }
                Event::Completed(end) => {
                    let (finish_reason, usage) = (end.finish_reason, end.usage);
                    return Ok(Reply { message, has_broken_call, finish_reason, usage });
                }
            }
            if generation.written() > progress.written && reported.elapsed() >= PROGRESS_INTERVAL {
                (progress.written, reported) = (generation.written(), Instant::now());
                report(Delta::Progress(Progress { processed: progress.total, ..progress }));
            }
        }
    }
}

impl From<emelex_engine::Error> for Error {
    fn from(error: emelex_engine::Error) -> Self {
        match error {
            emelex_engine::Error::ContextOverflow { context, .. } => {
                Self::ContextOverflow { message: error.to_string(), context: Some(context) }
            }
            error => Self::Model(error.into()),
        }
    }
}
