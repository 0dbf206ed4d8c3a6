//! `/v1/responses`

mod request;
mod tools;

use serde_json::{Value, json};

use self::tools::Toolbox;
use super::{Api, Fields, Frames, merged, openai};
use crate::ask::Ask;
use crate::error::{Kind, Result};
use crate::reply::{Block, BlockKind, BlockState, Ending, Reply, Step};

pub(crate) struct Responses {
    toolbox: Toolbox,
    /// The request's fields that a response repeats.
    echo: Value,
    sequence: usize,
    samples_sent: usize,
}

impl Api for Responses {
    /// Codex compacts its history only on seeing this as a failed response.
    const REFUSES_IN_STREAM: Option<Kind> = Some(Kind::Overflow);

    fn read(fields: &Fields) -> Result<(Ask, Self)> {
        let (ask, toolbox) = request::read(fields)?;
        let mut echo = json!({"tools": [], "tool_choice": "auto", "parallel_tool_calls": true});
        for name in ["tools", "tool_choice", "parallel_tool_calls", "temperature", "top_p"]
            .into_iter()
            .chain(["instructions", "max_output_tokens", "metadata", "text"])
        {
            if let Some(value) = fields.get(name)? {
                echo[name] = value;
            }
        }
        Ok((ask, Self { toolbox, echo, sequence: 0, samples_sent: 0 }))
    }

    fn whole(&self, reply: &Reply) -> Value {
        let blocks = reply.blocks.iter().enumerate();
        let output = blocks
            .filter(|(_, block)| block.state != BlockState::Broken)
            .map(|(index, _)| self.item(reply, index));
        let (status, details) = match reply.ending {
            None => ("in_progress", None),
            Some(Ending::Length) => ("incomplete", Some(json!({"reason": "max_output_tokens"}))),
            Some(_) => ("completed", None),
        };
        let response = json!({
            "id": format!("resp_{}", reply.id),
            "object": "response",
            "created_at": reply.created,
            "model": reply.model,
            "status": status,
            "error": null,
            "incomplete_details": details,
            "output": output.collect::<Value>(),
            "usage": reply.ending.is_some().then(|| usage(reply)),
            "store": false,
        });
        merged(response, self.echo.clone())
    }

    fn stream(&mut self, reply: &Reply, step: Step<'_>, frames: &mut Frames) {
        let about = |kind| (kind, json!({"response": self.whole(reply)}));
        let events = match step {
            Step::Accepted => vec![about("response.created"), about("response.in_progress")],
            Step::Started => return,
            Step::Waiting => vec![about("response.in_progress")],
            Step::Opened(block) => self.opened(reply, block),
            Step::Grew(block, text) => Vec::from_iter(self.grew(reply, block, text)),
            // Codex runs a call as soon as it is done, whatever its status.
            Step::Closed(block) if block.state == BlockState::Broken => return,
            Step::Closed(block) => self.closed(reply, block),
            Step::Ended if matches!(reply.ending, Some(Ending::Length)) => {
                vec![about("response.incomplete")]
            }
            Step::Ended => vec![about("response.completed")],
            Step::Failed(error) => {
                let error = openai::error(error);
                let response = merged(self.whole(reply), json!({"status": "failed"}));
                let details = &error["error"];
                let flat = ["code", "message", "param"].map(|name| (name, details[name].clone()));
                vec![
                    ("error", merged(Value::from_iter(flat), error.clone())),
                    ("response.failed", json!({"response": merged(response, error)})),
                ]
            }
        };
        for (kind, fields) in events {
            frames.typed(&merged(json!({"type": kind, "sequence_number": self.sequence}), fields));
            self.sequence += 1;
        }
    }
}

type Event = (&'static str, Value);

impl Responses {
    fn opened(&self, reply: &Reply, block: &Block) -> Vec<Event> {
        let mut events = vec![self.about_item("response.output_item.added", reply)];
        if !block.is_call() {
            events[0].1["item"]["content"] = json!([]);
            let part = json!({"part": part(block, json!([]))});
            events.push(("response.content_part.added", located(reply, part)));
        }
        events
    }

    fn grew(&mut self, reply: &Reply, block: &Block, text: &str) -> Option<Event> {
        let from = std::mem::replace(&mut self.samples_sent, reply.samples.len());
        let (kind, fields) = match &block.kind {
            BlockKind::Reasoning => ("response.reasoning_text.delta", json!({"delta": text})),
            BlockKind::Text => {
                let logprobs = openai::logprobs(&reply.samples[from..]);
                ("response.output_text.delta", json!({"delta": text, "logprobs": logprobs}))
            }
            // Its input lies inside a JSON string, which is read once it is whole.
            BlockKind::Call { name, .. } if self.toolbox.is_freeform(name) => return None,
            BlockKind::Call { .. } => {
                ("response.function_call_arguments.delta", json!({"delta": text}))
            }
        };
        Some((kind, located(reply, fields)))
    }

    fn closed(&self, reply: &Reply, block: &Block) -> Vec<Event> {
        let done = self.about_item("response.output_item.done", reply);
        let (item, text) = (&done.1["item"], &block.text);
        let part = &item["content"][0];
        let part_done = ("response.content_part.done", json!({"part": part}));
        let events = match &block.kind {
            BlockKind::Reasoning => {
                vec![("response.reasoning_text.done", json!({"text": text})), part_done]
            }
            BlockKind::Text => {
                let fields = json!({"text": text, "logprobs": part["logprobs"]});
                vec![("response.output_text.done", fields), part_done]
            }
            BlockKind::Call { name, .. } if self.toolbox.is_freeform(name) => vec![
                ("response.custom_tool_call_input.delta", json!({"delta": item["input"]})),
                ("response.custom_tool_call_input.done", json!({"input": item["input"]})),
            ],
            BlockKind::Call { .. } => {
                let fields = json!({"name": item["name"], "arguments": text});
                vec![("response.function_call_arguments.done", fields)]
            }
        };
        let events = events.into_iter().map(|(kind, fields)| (kind, located(reply, fields)));
        events.chain([done]).collect()
    }

    fn about_item(&self, kind: &'static str, reply: &Reply) -> Event {
        let index = reply.blocks.len() - 1;
        (kind, json!({"output_index": index, "item": self.item(reply, index)}))
    }

    fn item(&self, reply: &Reply, index: usize) -> Value {
        let block = &reply.blocks[index];
        let content = || [part(block, openai::logprobs(&reply.samples[block.samples.clone()]))];
        let fields = match &block.kind {
            BlockKind::Reasoning => {
                json!({"type": "reasoning", "summary": [], "content": content()})
            }
            BlockKind::Text => {
                json!({"type": "message", "role": "assistant", "content": content()})
            }
            BlockKind::Call { id, name } => self.toolbox.call(id, name, block),
        };
        let status = if block.state == BlockState::Open { "in_progress" } else { "completed" };
        merged(fields, json!({"id": item_id(reply, index), "status": status}))
    }
}

fn part(block: &Block, logprobs: Value) -> Value {
    if block.kind == BlockKind::Reasoning {
        json!({"type": "reasoning_text", "text": block.text})
    } else {
        json!({"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs})
    }
}

/// Says that an event is about the last item.
fn located(reply: &Reply, fields: Value) -> Value {
    let index = reply.blocks.len() - 1;
    let mut place = json!({"item_id": item_id(reply, index), "output_index": index});
    if !reply.blocks[index].is_call() {
        place["content_index"] = 0.into();
    }
    merged(place, fields)
}

fn item_id(reply: &Reply, index: usize) -> String {
    let prefix = match reply.blocks[index].kind {
        BlockKind::Reasoning => "rs",
        BlockKind::Text => "msg",
        BlockKind::Call { .. } => "fc",
    };
    format!("{prefix}_{}{index}", reply.id)
}

fn usage(reply: &Reply) -> Value {
    let usage = reply.usage;
    json!({
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    })
}
