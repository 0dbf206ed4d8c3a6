//! A request in the one form that every API is turned into, and its way to an engine.

use std::sync::Arc;

use emelex_engine::{Engine, Prompt, Request};
use emelex_prompt::{Codec, Message};

use crate::error::{Error, Kind, Result, blocking};
use crate::pool::Lease;
use crate::server::Shared;

/// Requests take turns at the tokenizer, so a prompt far beyond the context is refused by its size.
/// Real text has about four bytes a token.
const MAX_BYTES_PER_TOKEN: usize = 32;
const ALWAYS_TOKENIZED_BYTES: usize = 1 << 20;

pub(crate) struct Ask {
    pub model: Option<String>,
    pub request: Request,
    pub is_streamed: bool,
}

/// A request with its model in memory.
pub(crate) struct Ready {
    pub lease: Lease,
    pub request: Request,
}

impl Ask {
    /// Checks what can be checked before a model loads, and then loads it.
    pub async fn ready(self, shared: &Arc<Shared>) -> Result<Ready> {
        self.request.options.validate()?;
        let lease = shared.pool.lease(self.model).await?;
        let (bytes, context) = (text_bytes(&self.request.prompt), lease.engine().context());
        if bytes > context.saturating_mul(MAX_BYTES_PER_TOKEN).max(ALWAYS_TOKENIZED_BYTES) {
            return Err(Error::overflow(format!("the tokens of {bytes} bytes"), context));
        }
        Ok(Ready { lease, request: shared.catalog.apply_defaults(self.request) })
    }

    /// Gives `work` the model's codec and the conversation, without running the model.
    pub async fn inspect<T: Send + 'static>(
        self,
        shared: &Arc<Shared>,
        work: fn(&Codec, &emelex_prompt::Chat) -> emelex_prompt::Result<T>,
    ) -> Result<T> {
        let Ready { lease, request } = self.ready(shared).await?;
        let Prompt::Chat(chat) = request.prompt else {
            return Err(Error::invalid("messages", "a conversation is needed"));
        };
        blocking(move || Ok(work(codec(lease.engine())?, &chat)?)).await
    }
}

pub(crate) fn codec(engine: &Engine) -> Result<&Arc<Codec>> {
    engine.codec().ok_or_else(|| Error::new(Kind::Invalid, emelex_prompt::Error::NoTokenizer))
}

/// Reasoning does not count, since templates may drop it.
fn text_bytes(prompt: &Prompt) -> usize {
    // Even an empty message takes a token.
    let size = |message: &Message| {
        MAX_BYTES_PER_TOKEN + message.content.len() + json_bytes(&message.tool_calls)
    };
    match prompt {
        Prompt::Chat(chat) => {
            chat.messages.iter().map(size).sum::<usize>() + json_bytes(&chat.tools)
        }
        Prompt::Text(text) => text.len(),
        Prompt::Tokens(_) => 0,
    }
}

fn json_bytes(items: &[impl serde::Serialize]) -> usize {
    items.iter().flat_map(serde_json::to_vec).map(|json| json.len()).sum()
}
