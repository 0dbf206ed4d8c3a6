//! A reply in the one form that every API is written from: blocks that open, grow and close.

use std::ops::Range;
use std::time::{SystemTime, UNIX_EPOCH};

use emelex_engine::{Candidate, Completion, Event, FinishReason, Usage};
use emelex_prompt::Codec;

use crate::error::Error;

/// JSON has no infinities, and this is what OpenAI gives for an impossible token.
const LEAST_LOGPROB: f32 = -9999.0;

pub(crate) struct Reply {
    /// Unique, and without the prefix that each API puts before it.
    pub id: String,
    pub model: String,
    /// Seconds since 1970.
    pub created: u64,
    pub blocks: Vec<Block>,
    pub usage: Usage,
    pub reasoning_tokens: usize,
    /// The sampled tokens but for a stop token, if log-probabilities were asked for.
    pub samples: Vec<Sample>,
    pub ending: Option<Ending>,
    has_started: bool,
}

pub(crate) struct Block {
    pub kind: BlockKind,
    /// For a call, the JSON of its arguments.
    pub text: String,
    pub state: BlockState,
    /// Its share of [`Reply::samples`].
    pub samples: Range<usize>,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum BlockKind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BlockState {
    Open,
    Whole,
    /// A call that was cut off. Nothing may lead a client to run it.
    Broken,
}

pub(crate) enum Ending {
    Stop,
    StopString(String),
    Calls,
    Length,
}

pub(crate) struct Sample {
    pub chosen: Token,
    pub top: Vec<Token>,
}

pub(crate) struct Token {
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

/// What has just happened to a reply. A block is always its last one.
#[derive(Clone, Copy)]
pub(crate) enum Step<'a> {
    /// The request is in the queue.
    Accepted,
    /// It has left the queue, so the prompt's share of the usage is known.
    Started,
    /// Nothing has happened for a while.
    Waiting,
    Opened(&'a Block),
    Grew(&'a Block, &'a str),
    Closed(&'a Block),
    Ended,
    Failed(&'a Error),
}

type Watcher<'a> = &'a mut dyn FnMut(&Reply, Step<'_>);

impl Reply {
    pub fn new(model: String) -> Self {
        Self {
            id: format!("{:032x}", fastrand::u128(..)),
            model,
            created: unix_seconds(SystemTime::now()),
            blocks: Vec::new(),
            usage: Usage::default(),
            reasoning_tokens: 0,
            samples: Vec::new(),
            ending: None,
            has_started: false,
        }
    }

    /// Takes in one event, and shows `watch` each step that it makes.
    pub fn advance(&mut self, event: Event, codec: &Codec, watch: Watcher<'_>) {
        match event {
            Event::Progress { total, cached, .. } => self
                .start(Usage { prompt_tokens: total, cached_tokens: cached, ..self.usage }, watch),
            Event::Reasoning(text) => self.write(BlockKind::Reasoning, &text, watch),
            Event::Text(text) => self.write(BlockKind::Text, &text, watch),
            Event::CallStarted { id, name } => self.open(BlockKind::Call { id, name }, watch),
            Event::CallArguments(text) => self.grow(&text, watch),
            Event::ToolCall(_) => self.close(BlockState::Whole, watch),
            Event::BrokenCall(_) if self.open_block().is_some_and(Block::is_call) => {
                self.close(BlockState::Broken, watch)
            }
            Event::BrokenCall(text) => self.write(BlockKind::Text, &text, watch),
            Event::Logprobs(entry) if !codec.stop_tokens().contains(&entry.chosen.token) => {
                let spell = |Candidate { token, logprob }| Token {
                    bytes: codec.tokenizer().bytes(token),
                    logprob: logprob.max(LEAST_LOGPROB),
                };
                let top = entry.top.into_iter().map(spell).collect();
                self.samples.push(Sample { chosen: spell(entry.chosen), top });
            }
            Event::Logprobs(_) | Event::Warning(_) => {}
            Event::Completed(completion) => self.end(completion, watch),
        }
    }

    /// The text of all blocks of one kind.
    pub fn text_of(&self, kind: &BlockKind) -> String {
        self.blocks.iter().filter(|block| block.kind == *kind).map(|block| &*block.text).collect()
    }

    pub fn whole_blocks(&self) -> impl Iterator<Item = &Block> {
        self.blocks.iter().filter(|block| block.state == BlockState::Whole)
    }

    fn start(&mut self, usage: Usage, watch: Watcher<'_>) {
        if !std::mem::replace(&mut self.has_started, true) {
            self.usage = usage;
            watch(self, Step::Started);
        }
    }

    fn write(&mut self, kind: BlockKind, text: &str, watch: Watcher<'_>) {
        if self.open_block().is_none_or(|block| block.kind != kind) {
            self.open(kind, watch);
        }
        self.grow(text, watch);
    }

    fn open(&mut self, kind: BlockKind, watch: Watcher<'_>) {
        self.close(BlockState::Whole, watch);
        let from = self.blocks.last().map_or(0, |block| block.samples.end);
        let (text, samples) = (String::new(), from..from);
        self.blocks.push(Block { kind, text, state: BlockState::Open, samples });
        watch(self, Step::Opened(&self.blocks[self.blocks.len() - 1]));
    }

    fn grow(&mut self, text: &str, watch: Watcher<'_>) {
        if let Some(last) = self.blocks.len().checked_sub(1) {
            self.blocks[last].text += text;
            self.blocks[last].samples.end = self.samples.len();
            watch(self, Step::Grew(&self.blocks[last], text));
        }
    }

    fn close(&mut self, state: BlockState, watch: Watcher<'_>) {
        if self.open_block().is_some() {
            let last = self.blocks.len() - 1;
            self.blocks[last].state = state;
            watch(self, Step::Closed(&self.blocks[last]));
        }
    }

    fn end(&mut self, completion: Completion, watch: Watcher<'_>) {
        self.start(completion.usage, watch);
        self.close(BlockState::Whole, watch);
        let is_cut = self.blocks.iter().any(|block| block.state == BlockState::Broken);
        self.usage = completion.usage;
        self.reasoning_tokens = completion.reasoning_tokens;
        self.ending = Some(match completion.finish_reason {
            _ if is_cut => Ending::Length,
            FinishReason::Stop => completion.stop_string.map_or(Ending::Stop, Ending::StopString),
            FinishReason::ToolCalls => Ending::Calls,
            FinishReason::Length | FinishReason::Cancelled => Ending::Length,
        });
        watch(self, Step::Ended);
    }

    fn open_block(&self) -> Option<&Block> {
        self.blocks.last().filter(|block| block.state == BlockState::Open)
    }
}

impl Block {
    pub fn is_call(&self) -> bool {
        matches!(self.kind, BlockKind::Call { .. })
    }
}

impl Token {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into()
    }
}

pub(crate) fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
