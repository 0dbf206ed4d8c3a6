//! Prints a reply as it is written.

use anyhow::{Context, Result};
use emelex::generation::{
    Candidate, Completion, Event, FinishReason, Generation, GenerationRequest, Logprobs, Message,
};
use emelex::model::Model;
use serde_json::json;

use crate::terminal::{Spinner, Terminal};
use crate::{interrupt, record};

struct Printer<'a> {
    model: &'a Model,
    terminal: Terminal,
    spinner: Option<Spinner>,
    answer: Message,
}

/// Runs a request until it ends or Ctrl-C cancels it.
pub fn show(model: &Model, request: GenerationRequest, terminal: Terminal) -> Result<Completion> {
    let spinner = Some(terminal.spinner("Reading the prompt"));
    let mut printer = Printer { model, terminal, spinner, answer: Message::assistant("") };
    let outcome = interrupt::block_on(printer.follow(model.stream(request)?));
    let ended = printer.end_lines();
    let completion = outcome?;
    ended?;

    let (answer, usage, context_tokens) =
        (printer.answer, completion.usage, model.fit().context_tokens);
    let fields = json!({
        "text": answer.content, "reasoning": answer.reasoning, "finish_reason": completion.finish_reason,
        "context_tokens": context_tokens, "usage": usage, "drafts": completion.drafts,
        "diverged_at": completion.diverged_at,
    });
    terminal.record(&record("completed", [fields]))?;
    if completion.finish_reason == FinishReason::Length && !terminal.json {
        let is_full = usage.prompt_tokens + usage.completion_tokens >= context_tokens;
        let limit = if is_full {
            "the context is full"
        } else {
            "--max-tokens or the max_tokens setting allows no more"
        };
        terminal.warn(format!(
            "the reply was cut after {} tokens, since {limit}",
            usage.completion_tokens
        ));
    }
    Ok(completion)
}

/// Token counts and speeds, in one line.
pub fn statistics(completion: &Completion) -> String {
    let (usage, timings) = (completion.usage, completion.timings);
    let first = timings.first_token.duration_since(timings.submitted).as_secs_f64();
    let decoding = timings.decode().as_secs_f64();
    let rate = (usage.completion_tokens > 1)
        .then(|| format!(" at {:.1} a second", (usage.completion_tokens - 1) as f64 / decoding));
    format!(
        "{} prompt tokens ({} cached) in {first:.2} s, {} output tokens ({} drafted){}",
        usage.prompt_tokens,
        usage.cached_tokens,
        usage.completion_tokens,
        completion.drafts.accepted,
        rate.unwrap_or_default()
    )
}

impl Printer<'_> {
    async fn follow(&mut self, mut events: Generation) -> Result<Completion> {
        loop {
            // A reader that has fallen behind never waits, and Ctrl-C must still get its turn.
            tokio::task::coop::consume_budget().await;
            match events
                .next()
                .await
                .context("the engine stopped without finishing the reply")??
            {
                Event::Progress { processed, total, cached } => {
                    if let Some(spinner) = &self.spinner {
                        spinner.say(&format!("Reading the prompt: {processed} of {total} tokens"));
                    }
                    self.terminal.record(&json!({"type": "progress", "processed": processed, "total": total, "cached": cached}))?;
                }
                Event::Reasoning(text) => {
                    self.spinner = None;
                    self.terminal.aside(&text);
                    self.terminal.record(&json!({"type": "reasoning", "text": text}))?;
                    self.answer.reasoning += &text;
                }
                Event::Text(text) => self.text(&text)?,
                Event::Logprobs(logprobs) => self.logprobs(&logprobs)?,
                Event::Completed(completion) => return Ok(completion),
                Event::Warning(warning) => self.terminal.warn(warning),
                // No request has tools.
                Event::CallStarted { .. }
                | Event::CallArguments(_)
                | Event::ToolCall(_)
                | Event::BrokenCall(_) => {}
            }
        }
    }

    fn text(&mut self, text: &str) -> Result<()> {
        if self.answer.content.is_empty() {
            self.end_lines()?;
        }
        self.answer.content += text;
        if self.terminal.json {
            self.terminal.record(&json!({"type": "text", "text": text}))
        } else {
            self.terminal.text(text)
        }
    }

    fn logprobs(&self, logprobs: &Logprobs) -> Result<()> {
        let fields = |Candidate { token, logprob }| json!({"token": token, "text": self.model.decode(&[token]), "logprob": logprob});
        let top: Vec<_> = logprobs.top.iter().copied().map(fields).collect();
        self.terminal.record(&record("logprobs", [fields(logprobs.chosen), json!({"top": top})]))
    }

    /// Leaves the cursor at the start of a line, after whichever part was written last.
    fn end_lines(&mut self) -> Result<()> {
        self.spinner = None;
        let is_open = |text: &str| !text.is_empty() && !text.ends_with('\n');
        if self.answer.content.is_empty() && is_open(&self.answer.reasoning) {
            self.terminal.aside("\n");
        }
        if is_open(&self.answer.content) && !self.terminal.json {
            self.terminal.text("\n")
        } else {
            Ok(())
        }
    }
}
