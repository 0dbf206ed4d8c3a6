//! The handle that checks and encodes requests, and passes them to the engine's thread.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use emelex_plan::Program;
use emelex_prompt::{Codec, ReplyParser, Thinking};

use crate::output::{Bounds, Output};
use crate::sampler::Sampler;
use crate::sequence::Job;
use crate::worker::Worker;
use crate::{Error, Generation, Options, Prompt, Request, Result, Settings};

/// Runs requests on one program, several at a time.
///
/// Dropping it waits for the step under way, frees the program, and ends unfinished requests with
/// [`Error::Stopped`].
pub struct Engine {
    // Dropping the sender stops the thread, so it must come before the field that waits for it.
    jobs: flume::Sender<Job>,
    _thread: Joiner,
    codec: Option<Arc<Codec>>,
    context: usize,
    vocabulary: usize,
}

struct Joiner(Option<JoinHandle<()>>);

/// A prompt as tokens.
struct Input {
    tokens: Vec<u32>,
    history: usize,
    parser: Option<ReplyParser>,
    score_from: Option<usize>,
    submitted: Instant,
}

impl Engine {
    /// Starts the engine's thread. Without a codec, prompts must be tokens and replies have no text.
    pub fn start(
        program: Box<dyn Program>,
        codec: Option<Arc<Codec>>,
        settings: Settings,
    ) -> Result<Self> {
        let (context, vocabulary, limits) =
            (settings.context(), settings.vocabulary, settings.limits);
        if limits.step_tokens == 0 || limits.step_outputs == 0 || limits.context < 2 {
            return Err(Error::Invalid(format!("nothing can run within {limits:?}")));
        }
        if context < 2 {
            let (needed, budget) = (settings.footprint.state(2), settings.state_budget);
            return Err(Error::Invalid(format!(
                "a sequence needs {needed} bytes or more, but {budget} are free; use a smaller model"
            )));
        }
        let (jobs, queue) = flume::unbounded();
        let thread = thread::Builder::new()
            .name("emelex-engine".into())
            .spawn(move || Worker::new(program, settings).run(&queue));
        Ok(Self {
            jobs,
            _thread: Joiner(Some(thread.map_err(emelex_plan::Error::Io)?)),
            codec,
            context,
            vocabulary,
        })
    }

    /// The tokens that a prompt and its reply may have together: [`Settings::context`].
    pub fn context(&self) -> usize {
        self.context
    }

    /// The tokenizer and template, if the engine has them.
    pub fn codec(&self) -> Option<&Arc<Codec>> {
        self.codec.as_ref()
    }

    /// Checks and tokenizes a request on the caller's thread, and queues it.
    pub fn submit(&self, request: Request) -> Result<Generation> {
        let Request { prompt, mut options } = request;
        let submitted = Instant::now();
        let codec = || {
            self.codec.as_ref().ok_or_else(|| {
                Error::Invalid("the model has no tokenizer, so it takes no text".into())
            })
        };
        let (tokens, history, parser) = match prompt {
            Prompt::Chat(chat) => {
                let has_switch = codec()?
                    .template()
                    .is_some_and(|template| template.capabilities().thinking_toggle);
                if chat.thinking == Thinking::Off && !has_switch {
                    options.thinking_budget = Some(0);
                }
                let encoded = codec()?.encode_chat(&chat, &options.stop)?;
                (encoded.tokens, encoded.history, Some(encoded.parser))
            }
            Prompt::Text(text) => {
                (codec()?.tokenizer().encode(&text)?, 0, Some(codec()?.text_parser(&options.stop)?))
            }
            Prompt::Tokens(tokens) if self.codec.is_none() && options.stop.is_empty() => {
                (tokens, 0, None)
            }
            Prompt::Tokens(tokens) => (tokens, 0, Some(codec()?.text_parser(&options.stop)?)),
        };
        self.queue(Input { tokens, history, parser, score_from: None, submitted }, &options)
    }

    /// Finds the log-probability of each of `tokens[from..]`, given the tokens before it.
    ///
    /// They come in [`Completion::prompt_logprobs`](crate::Completion::prompt_logprobs).
    pub fn score(&self, tokens: Vec<u32>, from: usize) -> Result<Generation> {
        if !(1..tokens.len()).contains(&from) {
            let count = tokens.len();
            return Err(Error::Invalid(format!(
                "cannot score from token {from} of {count}: a scored token needs one before it"
            )));
        }
        let input = Input {
            tokens,
            history: 0,
            parser: None,
            score_from: Some(from),
            submitted: Instant::now(),
        };
        self.queue(input, &Options { max_tokens: Some(0), ..Options::default() })
    }

    fn queue(&self, input: Input, options: &Options) -> Result<Generation> {
        let Input { tokens, history, parser, score_from, submitted } = input;
        let (prompt_len, context) = (tokens.len(), self.context);
        let sampler = Sampler::new(
            options,
            self.codec.as_ref().map(|codec| codec.defaults()).unwrap_or_default(),
            &tokens,
        )?;
        if prompt_len == 0 {
            return Err(Error::Invalid("the prompt is empty".into()));
        }
        if prompt_len + usize::from(options.max_tokens != Some(0)) > context {
            return Err(Error::ContextOverflow { prompt: prompt_len, context });
        }
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= self.vocabulary) {
            return Err(Error::Invalid(format!(
                "the prompt holds token {token}, but the model has only {} tokens",
                self.vocabulary
            )));
        }
        let stop_tokens =
            self.codec.iter().flat_map(|codec| codec.stop_tokens()).chain(&options.stop_tokens);
        let bounds = Bounds {
            max_tokens: options.max_tokens.unwrap_or(usize::MAX).min(context - prompt_len),
            stop_tokens: stop_tokens.copied().filter(|_| !options.ignore_stop_tokens).collect(),
            thinking_budget: options.thinking_budget,
        };
        let (output, generation) = Output::new(parser, bounds, prompt_len, submitted);
        self.jobs
            .send(Job { tokens, prompt_len, history, score_from, sampler, output })
            .map_err(|_| Error::Stopped)?;
        Ok(generation)
    }
}

impl Drop for Joiner {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            thread.join().ok();
        }
    }
}
