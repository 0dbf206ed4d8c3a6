//! Keeping a conversation within the context.

use serde_json::json;

use super::{Agent, Run};
use crate::{Cancel, Error, Event, Message, Reply, Result, Role, summarize};

/// What a template adds to each message, roughly.
const MESSAGE_TOKENS: usize = 12;
/// The room that is kept for a reply: a fifth of the context, up to this.
const MOST_REPLY_TOKENS: usize = 16_384;

impl Agent {
    /// Replaces the whole conversation with a summary, and says whether there was any to replace.
    pub async fn compact(
        &mut self,
        cancel: &Cancel,
        mut report: impl FnMut(Event) + Send,
    ) -> Result<bool> {
        self.settle()?;
        self.compact_keeping(0, &mut Run::new(cancel, &mut report)).await
    }

    /// The tokens of the next request: the model's last count, and an estimate for the rest.
    pub(super) fn used_tokens(&self) -> usize {
        let (known, since) = match self.measured {
            Some((tokens, messages)) => (tokens, messages),
            None => (self.fixed_tokens(), self.transcript.covered()),
        };
        known + self.tokens(&self.transcript.messages[since..]) + self.tokens(&self.pending)
    }

    pub(super) async fn reply_within_context(&mut self, run: &mut Run<'_>) -> Result<Reply> {
        let context = self.model.context_tokens();
        let limit = context - (context / 5).min(MOST_REPLY_TOKENS);
        // Where instructions and the new message take nearly all, a summary would free nothing.
        let is_worthwhile =
            || self.tokens(&self.transcript.messages[self.transcript.covered()..]) > context / 8;
        if self.used_tokens() > limit && is_worthwhile() {
            let free = limit.saturating_sub(self.fixed_tokens() + self.tokens(&self.pending));
            self.compact_keeping(free / 2, run).await?;
        }
        match self.reply(run).await {
            // The estimate was too low, or the server's context is smaller than was thought.
            Err(overflow @ Error::ContextOverflow { .. }) => {
                let alone = self.tokens(&self.opening.messages) + self.tokens(&self.pending);
                if alone < self.model.context_tokens() && self.compact_keeping(0, run).await? {
                    self.reply(run).await
                } else {
                    Err(overflow)
                }
            }
            outcome => outcome,
        }
    }

    /// Summarizes all but the last messages that fit in `tokens`.
    async fn compact_keeping(&mut self, tokens: usize, run: &mut Run<'_>) -> Result<bool> {
        let (messages, covered) = (&self.transcript.messages, self.transcript.covered());
        let (mut covers, mut kept) = (messages.len(), 0);
        for at in (covered + 1..messages.len()).rev() {
            kept += self.tokens(&messages[at..=at]);
            if kept > tokens {
                break;
            }
            if messages[at].role != Role::Tool && messages[at - 1].role != Role::System {
                covers = at;
            }
        }
        if covers == covered {
            return Ok(false);
        }
        self.save()?;
        (run.report)(Event::Compacting);
        let label = self.options.conversation.clone();
        let summary = summarize(&*self.model, &self.transcript, covers, label, run.cancel).await?;
        if let Some(journal) = &mut self.journal {
            journal.summarize(&summary).map_err(Error::Journal)?;
        }
        (self.transcript.summary, self.measured) = (Some(summary), None);
        (run.report)(Event::Compacted { messages: covers });
        Ok(true)
    }

    /// The system prompt, the tools and the summary.
    fn fixed_tokens(&self) -> usize {
        let summary = self.transcript.summary.as_ref().map_or("", |summary| &summary.text);
        self.tokens(&self.opening.messages)
            + self.model.count_tokens(&json!(self.opening.tools).to_string())
            + MESSAGE_TOKENS * self.opening.tools.len()
            + self.model.count_tokens(summary)
    }

    fn tokens(&self, messages: &[Message]) -> usize {
        let count = |text: &str| if text.is_empty() { 0 } else { self.model.count_tokens(text) };
        let tokens = |message: &Message| {
            let calls = message.tool_calls.iter().map(|call| count(&json!(call).to_string()));
            MESSAGE_TOKENS
                + count(&message.content)
                + count(&message.reasoning)
                + calls.sum::<usize>()
        };
        messages.iter().map(tokens).sum()
    }
}
