//! What callers ask for.

use emelex_prompt::{Chat, ToolChoice};
use serde_json::Value;

use crate::{Error, Result};

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_LOGPROBS: usize = 100;

/// A prompt, and how to continue it.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// What the model reads.
    pub prompt: Prompt,
    /// How it writes.
    pub options: Options,
}

/// What the model reads.
#[derive(Clone, Debug, PartialEq)]
pub enum Prompt {
    /// A conversation, for the chat template.
    Chat(Chat),
    /// A document to continue.
    Text(String),
    /// Token ids, taken as they are. These alone need no tokenizer.
    Tokens(Vec<u32>),
}

/// How the model writes. A sampling setting that is `None` takes the checkpoint's default.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    /// The most tokens to write; the context bounds it too. Zero only reads the prompt into the
    /// cache.
    pub max_tokens: Option<usize>,
    /// Divides the logits. Zero takes the likeliest token.
    pub temperature: Option<f32>,
    /// Keeps this many of the likeliest tokens. Zero keeps all.
    pub top_k: Option<usize>,
    /// Keeps the fewest likeliest tokens that hold this share of the probability.
    pub top_p: Option<f32>,
    /// Keeps tokens at least this likely, relative to the likeliest.
    pub min_p: Option<f32>,
    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or
    /// the reply.
    pub repetition_penalty: Option<f32>,
    /// Is subtracted from the logit of each token in the reply.
    pub presence_penalty: f32,
    /// Is subtracted from a token's logit for each time that it is in the reply.
    pub frequency_penalty: f32,
    /// Makes sampling repeatable. `None` takes a fresh seed.
    pub seed: Option<u64>,
    /// Strings that end the answer, and are left out of it. Reasoning and calls are not searched.
    pub stop: Vec<String>,
    /// Tokens that end the reply, besides the checkpoint's own.
    pub stop_tokens: Vec<u32>,
    /// Writes on through every stop token, as benchmarks need.
    pub ignore_stop_tokens: bool,
    /// Ends the reasoning after this many tokens of it.
    pub thinking_budget: Option<usize>,
    /// Reports each sampled token's log-probability, with this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// Holds the answer to this JSON Schema. The prompt is not changed, so it should ask for JSON.
    pub schema: Option<Value>,
    /// Whether a tool must be called.
    pub tool_choice: ToolChoice,
    /// Ends the reply with its first call.
    pub single_call: bool,
    /// Names the conversation, so that [`DiskCache::forget`](crate::DiskCache::forget) can find what
    /// the request leaves on disk. Cached tokens are shared whatever the name.
    pub conversation: Option<String>,
}

impl Options {
    /// Refuses values that are out of range, by name.
    pub fn validate(&self) -> Result<()> {
        let numbers = [
            ("temperature", self.temperature, 0.0, 100.0),
            ("top_p", self.top_p, 0.0, 1.0),
            ("min_p", self.min_p, 0.0, 1.0),
            ("repetition_penalty", self.repetition_penalty, 0.01, 100.0),
            ("presence_penalty", Some(self.presence_penalty), -100.0, 100.0),
            ("frequency_penalty", Some(self.frequency_penalty), -100.0, 100.0),
        ];
        for (name, value, least, most) in numbers {
            if let Some(value) = value.filter(|value| !(least..=most).contains(value)) {
                return Err(Error::Invalid(format!(
                    "{name} is {value}, but must be from {least} to {most}"
                )));
            }
        }
        if let Some(count) = self.logprobs.filter(|&count| count > MAX_LOGPROBS) {
            return Err(Error::Invalid(format!(
                "{count} log-probabilities a token were asked for, but the limit is {MAX_LOGPROBS}"
            )));
        }
        if self.schema.as_ref().is_some_and(|schema| !schema.is_object() && *schema != true) {
            return Err(Error::Invalid("a JSON Schema must be an object".into()));
        }
        if self.stop.len() > MAX_STOP_STRINGS
            || self.stop.iter().any(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len()))
        {
            return Err(Error::Invalid(format!(
                "give at most {MAX_STOP_STRINGS} stop strings, each of 1 to {MAX_STOP_BYTES} bytes"
            )));
        }
        Ok(())
    }
}
