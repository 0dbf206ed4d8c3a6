//! `/v1/messages`

mod request;

use emelex_engine::Prompt;
use emelex_prompt::Role;
use serde_json::{Map, Value, json};

use super::{Api, Fields, Frames, merged};
use crate::ask::Ask;
use crate::error::{Error, Kind, Result};
use crate::reply::{Block, BlockKind, Ending, Reply, Step};

/// Clients drop reasoning that has no signature. Nothing checks this one.
const SIGNATURE: &str = "emelex";

pub(crate) struct Messages;

impl Messages {
    /// Reads as much as counting its tokens needs.
    pub fn read_prompt(fields: &Fields) -> Result<Ask> {
        request::read(fields)
    }
}

impl Api for Messages {
    fn read(fields: &Fields) -> Result<(Ask, Self)> {
        let mut ask = Self::read_prompt(fields)?;
        ask.request.options.max_tokens = Some(fields.require("max_tokens")?);
        let is_prefilled = matches!(&ask.request.prompt, Prompt::Chat(chat)
            if chat.messages.last().is_some_and(|last| last.role == Role::Assistant));
        if is_prefilled {
            let problem = "the assistant's message cannot be continued; end with the user's, and \
                give the answer's form in output_config.format";
            return Err(Error::invalid("messages", problem));
        }
        Ok((ask, Self))
    }

    fn whole(&self, reply: &Reply) -> Value {
        let message = json!({
            "id": format!("msg_{}", reply.id),
            "type": "message",
            "role": "assistant",
            "model": reply.model,
            "content": reply.whole_blocks().map(content).collect::<Value>(),
            "usage": usage(reply),
        });
        merged(message, stop(reply))
    }

    fn stream(&mut self, reply: &Reply, step: Step<'_>, frames: &mut Frames) {
        let index = reply.blocks.len().saturating_sub(1);
        let delta = |delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
        let event = match step {
            Step::Accepted => return,
            Step::Waiting => json!({"type": "ping"}),
            Step::Started => json!({"type": "message_start", "message": self.whole(reply)}),
            Step::Opened(block) => {
                json!({"type": "content_block_start", "index": index, "content_block": content(block)})
            }
            Step::Grew(block, text) => delta(match block.kind {
                BlockKind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                BlockKind::Text => json!({"type": "text_delta", "text": text}),
                BlockKind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
            }),
            Step::Closed(block) => {
                if block.kind == BlockKind::Reasoning {
                    frames
                        .typed(&delta(json!({"type": "signature_delta", "signature": SIGNATURE})));
                }
                json!({"type": "content_block_stop", "index": index})
            }
            Step::Ended => {
                let (delta, usage) = (stop(reply), usage(reply));
                frames.typed(&json!({"type": "message_delta", "delta": delta, "usage": usage}));
                json!({"type": "message_stop"})
            }
            Step::Failed(failure) => error(failure),
        };
        frames.typed(&event);
    }
}

fn content(block: &Block) -> Value {
    match &block.kind {
        BlockKind::Reasoning => {
            let signature = if block.text.is_empty() { "" } else { SIGNATURE };
            json!({"type": "thinking", "thinking": block.text, "signature": signature})
        }
        BlockKind::Text => json!({"type": "text", "text": block.text}),
        BlockKind::Call { id, name } => {
            let input: Map<_, _> = serde_json::from_str(&block.text).unwrap_or_default();
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
    }
}

fn stop(reply: &Reply) -> Value {
    let (reason, sequence) = match &reply.ending {
        None => (None, None),
        Some(Ending::Stop) => (Some("end_turn"), None),
        Some(Ending::StopString(text)) => (Some("stop_sequence"), Some(text)),
        Some(Ending::Calls) => (Some("tool_use"), None),
        Some(Ending::Length) => (Some("max_tokens"), None),
    };
    json!({"stop_reason": reason, "stop_sequence": sequence})
}

/// Clients add up the three kinds of input to find the prompt's length.
fn usage(reply: &Reply) -> Value {
    let usage = reply.usage;
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
    })
}

pub(crate) fn error(error: &Error) -> Value {
    let kind = match error.kind {
        Kind::Invalid | Kind::Overflow | Kind::WrongMethod => "invalid_request_error",
        Kind::Unauthorized => "authentication_error",
        Kind::UnknownModel | Kind::UnknownRoute => "not_found_error",
        Kind::TooSlow => "timeout_error",
        Kind::TooLarge => "request_too_large",
        Kind::QueueFull => "rate_limit_error",
        Kind::Unavailable => "overloaded_error",
        Kind::Internal => "api_error",
    };
    json!({"type": "error", "error": {"type": kind, "message": error.message}})
}
