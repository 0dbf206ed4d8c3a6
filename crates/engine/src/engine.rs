//! The handle that checks and encodes requests, and passes them to the engine's thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Instant, SystemTime};

use emelex_plan::Program;
use emelex_prompt::{Codec, Constraints, ReplyParser, Thinking, ToolChoice};

use crate::cache::Owner;
use crate::job::{Job, Place};
use crate::output::{Bounds, Output};
use crate::sampler::Sampler;
use crate::speculation::{Drafter, Head};
use crate::worker::Worker;
use crate::{Error, Event, Generation, Options, Prompt, Request, Result, Settings};

/// Runs requests on one program, several at a time.
///
/// Dropping it waits for the step under way, ends unfinished requests with [`Error::Stopped`], writes
/// the prompt cache to disk if it has one there, and frees the program.
pub struct Engine {
    // Dropping the sender stops the thread, so it must come before the field that waits for it.
    jobs: flume::Sender<Job>,
    _thread: Joiner,
    codec: Option<Arc<Codec>>,
    context: usize,
    vocabulary: usize,
    speculation: bool,
    waiting: Arc<AtomicUsize>,
    queue_limit: usize,
    has_failed: Arc<AtomicBool>,
}

struct Joiner(Option<JoinHandle<()>>);

/// A prompt as tokens.
#[derive(Default)]
struct Input {
    tokens: Vec<u32>,
    history: usize,
    message_starts: Vec<usize>,
    parser: Option<ReplyParser>,
    score_from: Option<usize>,
}

impl Engine {
    /// Starts the engine's thread. Without a codec, prompts must be tokens and replies have no text.
    pub fn start(
        program: Box<dyn Program>,
        codec: Option<Arc<Codec>>,
        settings: Settings,
    ) -> Result<Self> {
        Self::with_head(program, None, codec, settings)
    }

    /// Like [`Engine::start`]. With a head, `program` must be that of the head's
    /// [trunk](emelex_plan::DraftHead::trunk).
    pub fn with_head(
        program: Box<dyn Program>,
        head: Option<Head>,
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
        let (speculation, queue_limit) = (settings.speculation, settings.queue);
        let (jobs, queue) = flume::unbounded();
        let has_failed = Arc::<AtomicBool>::default();
        let failure = has_failed.clone();
        let thread = thread::Builder::new()
            .name("emelex-engine".into())
            .spawn(move || Worker::new(program, head, settings).run(&queue, &failure));
        Ok(Self {
            jobs,
            _thread: Joiner(Some(thread.map_err(emelex_plan::Error::Io)?)),
            codec,
            context,
            vocabulary,
            speculation,
            waiting: Arc::default(),
            queue_limit,
            has_failed,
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

    /// Checks and tokenizes a request and compiles its grammars on the caller's thread, and queues it.
    pub fn submit(&self, request: Request) -> Result<Generation> {
        let Request { prompt, mut options } = request;
        let (place, submitted) = self.arrive()?;
        let codec = || {
            self.codec.as_ref().ok_or_else(|| {
                Error::Invalid("the model has no tokenizer, so it takes no text".into())
            })
        };
        let stop = options.stop.clone();
        let plain = |tokens| {
            Ok::<_, Error>(Input {
                tokens,
                parser: Some(codec()?.text_parser(&stop)?),
                ..Input::default()
            })
        };
        let input = match prompt {
            Prompt::Chat(chat) => {
                let has_switch = codec()?
                    .template()
                    .is_some_and(|template| template.capabilities().thinking_toggle);
                if chat.thinking == Thinking::Off && !has_switch {
                    options.thinking_budget = Some(0);
                }
                let encoded = codec()?.encode_chat(&chat, &stop)?;
                Input {
                    tokens: encoded.tokens,
                    history: encoded.history,
                    message_starts: encoded.message_starts,
                    parser: Some(encoded.parser),
                    score_from: None,
                }
            }
            Prompt::Tokens(tokens) if self.codec.is_none() && !needs_text(&options) => {
                Input { tokens, ..Input::default() }
            }
            Prompt::Tokens(tokens) => plain(tokens)?,
            Prompt::Text(text) => plain(codec()?.tokenizer().encode(&text)?)?,
        };
        self.queue(input, &options, place, submitted)
    }

    /// Whether the device has failed, so that only a new engine can answer.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }

    /// The number of requests that wait to start.
    pub fn waiting(&self) -> usize {
        self.waiting.load(Ordering::Relaxed)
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
        let (place, submitted) = self.arrive()?;
        let input = Input { tokens, score_from: Some(from), ..Input::default() };
        self.queue(input, &Options { max_tokens: Some(0), ..Options::default() }, place, submitted)
    }

    /// A full queue refuses a request before any work is spent on it.
    fn arrive(&self) -> Result<(Place, Instant)> {
        Ok((Place::take(&self.waiting, self.queue_limit)?, Instant::now()))
    }

    fn queue(
        &self,
        input: Input,
        options: &Options,
        place: Place,
        submitted: Instant,
    ) -> Result<Generation> {
        let Input { tokens, history, message_starts, mut parser, score_from } = input;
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
        let Options { schema, tool_choice, single_call, .. } = options;
        let constraints =
            Constraints { schema: schema.as_ref(), tool_choice, single_call: *single_call };
        let warnings = match (&self.codec, &mut parser) {
            (Some(codec), Some(parser)) => codec.constrain(parser, constraints)?,
            _ => Vec::new(),
        };
        let (output, generation) = Output::new(parser, bounds, prompt_len, submitted);
        warnings.into_iter().for_each(|warning| output.send(Event::Warning(warning)));
        let (drafter, place) = (self.speculation.then(Drafter::new), Some(place));
        let job = Job {
            tokens,
            prompt_len,
            history,
            message_starts,
            score_from,
            owner: Owner::of(options.conversation.as_deref()),
            made: SystemTime::now(),
            sampler,
            drafter,
            output,
            place,
        };
        self.jobs.send(job).map_err(|_| Error::Stopped)?;
        Ok(generation)
    }
}

fn needs_text(options: &Options) -> bool {
    !options.stop.is_empty() || options.schema.is_some() || options.tool_choice != ToolChoice::Auto
}

impl Drop for Joiner {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            thread.join().ok();
        }
    }
}
