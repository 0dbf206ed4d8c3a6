//! `/v1/chat/completions`

mod request;

use serde_json::{Value, json};

use super::openai::{self, Envelope};
use super::{Api, Fields, Frames};
use crate::ask::Ask;
use crate::error::Result;
use crate::reply::{Block, BlockKind, Reply, Sample, Step};

pub(crate) struct ChatCompletions(Envelope);

impl Api for ChatCompletions {
    fn read(fields: &Fields) -> Result<(Ask, Self)> {
        let ask = request::read(fields)?;
        let wants_samples = ask.request.options.logprobs.is_some();
        Ok((ask, Self(Envelope::read(fields, "chatcmpl-", wants_samples)?)))
    }

    fn whole(&self, reply: &Reply) -> Value {
        let calls: Vec<_> = reply.whole_blocks().filter_map(call).collect();
        let text = reply.text_of(&BlockKind::Text);
        let content = (!text.is_empty() || calls.is_empty()).then_some(text);
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        let reasoning = reply.text_of(&BlockKind::Reasoning);
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        let choice = json!({"message": message, "logprobs": self.0.samples(reply).map(logprobs)});
        self.0.whole(reply, "chat.completion", choice)
    }

    fn stream(&mut self, reply: &Reply, step: Step<'_>, frames: &mut Frames) {
        let of_last_call = |mut call: Value| {
            call["index"] =
                (reply.blocks.iter().filter(|block| block.is_call()).count() - 1).into();
            json!({"tool_calls": [call]})
        };
        let delta = match step {
            Step::Accepted => json!({"role": "assistant", "content": ""}),
            Step::Waiting | Step::Ended => json!({}),
            Step::Opened(block) => match call(block) {
                Some(call) => of_last_call(call),
                None => return,
            },
            Step::Grew(block, text) => match block.kind {
                BlockKind::Reasoning => json!({"reasoning_content": text}),
                BlockKind::Text => json!({"content": text}),
                BlockKind::Call { .. } => of_last_call(json!({"function": {"arguments": text}})),
            },
            Step::Started | Step::Closed(_) => return,
            Step::Failed(error) => return frames.data(openai::error(error)),
        };
        let choice = json!({"delta": delta, "logprobs": self.0.new_samples(reply).map(logprobs)});
        self.0.send(reply, "chat.completion.chunk", choice, frames);
    }
}

fn call(block: &Block) -> Option<Value> {
    let BlockKind::Call { id, name } = &block.kind else { return None };
    Some(json!({"id": id, "type": "function", "function": {"name": name, "arguments": block.text}}))
}

fn logprobs(samples: &[Sample]) -> Value {
    json!({"content": openai::logprobs(samples), "refusal": null})
}
