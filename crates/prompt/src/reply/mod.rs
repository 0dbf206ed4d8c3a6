//! Sorts a model's tokens into text, reasoning and tool calls as they arrive.

mod calls;
mod guide;
mod harmony;
mod lexer;
mod prose;
mod scanner;
mod steering;

use std::sync::Arc;

use self::calls::Call;
use self::guide::Guide;
use self::harmony::Destination;
use self::lexer::{Lexer, Piece};
use self::prose::Prose;
use self::scanner::Scanner;
use crate::dialect::{Calls, Dialect, Reasoning};
use crate::{Result, Tokenizer, Tool, ToolCall};

/// A piece of a reply. Text never ends inside a character.
#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    /// More of the answer.
    Text(String),
    /// More of the reasoning.
    Reasoning(String),
    /// A call has begun. Its arguments follow, and then [`Part::ToolCall`] or [`Part::BrokenCall`].
    CallStarted {
        /// The id that the call will have.
        id: String,
        /// The tool's name.
        name: String,
    },
    /// More of the JSON of the open call's arguments.
    CallArguments(String),
    /// A complete call.
    ToolCall(ToolCall),
    /// The text of a call that was cut off or cannot be read. It must not be run.
    BrokenCall(String),
}

/// Reads one reply. What it gives does not depend on how the text was split into tokens.
pub struct ReplyParser {
    lexer: Lexer,
    dialect: Dialect,
    tools: Vec<Tool>,
    end_of_reasoning: Vec<u32>,
    section: Section,
    prose: Prose,
    stop: Scanner<String>,
    guide: Option<Guide>,
    has_answer: bool,
    has_calls: bool,
    /// Whether the grammars allow nothing more.
    is_complete: bool,
    stop_string: Option<String>,
    parts: Vec<Part>,
}

enum Section {
    Answer,
    Reasoning,
    /// A Harmony message before its `<|message|>`.
    Header(Vec<Piece>),
    Call(Call),
}

impl ReplyParser {
    pub(crate) fn new(
        tokenizer: Arc<Tokenizer>,
        dialect: Dialect,
        tools: Vec<Tool>,
        stop: &[String],
    ) -> Result<Self> {
        let end_of_reasoning = dialect
            .reasoning
            .map(|reasoning| tokenizer.encode_bare(reasoning.forced_end(!tools.is_empty())));
        Ok(Self {
            end_of_reasoning: end_of_reasoning.transpose()?.unwrap_or_default(),
            lexer: Lexer::new(tokenizer, dialect),
            dialect,
            tools,
            section: Section::Answer,
            prose: Prose::default(),
            stop: Scanner::new(stop.iter().filter(|stop| !stop.is_empty()).cloned().collect()),
            guide: None,
            has_answer: false,
            has_calls: false,
            is_complete: false,
            stop_string: None,
            parts: Vec::new(),
        })
    }

    /// Starts where the generation prompt leaves off, which may be inside the reasoning.
    pub(crate) fn resume_after(&mut self, generation_prompt: &str, pads_first_word: bool) {
        let prompt = generation_prompt.trim_end();
        match self.dialect.reasoning {
            Some(Reasoning::Harmony) => self.section = Section::Header(Vec::new()),
            Some(dialect)
                if prompt
                    .strip_suffix(dialect.label())
                    .is_some_and(|rest| rest.ends_with(dialect.opener())) =>
            {
                self.enter(Section::Reasoning, "");
            }
            dialect => {
                self.prose = Prose::new(
                    if pads_first_word { " " } else { "" },
                    dialect.is_some(),
                    self.dialect.calls.is_some(),
                )
            }
        }
    }

    /// Reads one token. Stop tokens are the caller's to keep out.
    pub fn push(&mut self, token: u32) -> Vec<Part> {
        let ends_grammar = self.guide.as_mut().is_some_and(|guide| guide.advance(token));
        let mut last_marker = None;
        for piece in self.lexer.push(token) {
            if let Piece::Marker(marker) = piece {
                last_marker = Some(marker);
            }
            self.read(piece);
        }
        if ends_grammar {
            self.end_grammar();
        }
        self.begin_grammar(last_marker, ends_grammar);
        if let (true, Section::Call(call)) = (self.is_constrained(), &mut self.section) {
            call.stream(&self.tools, &mut self.parts);
        }
        std::mem::take(&mut self.parts)
    }

    /// Gives what was held back. If the reply was `cut_off`, a call that is still open is broken.
    pub fn finish(&mut self, cut_off: bool) -> Vec<Part> {
        for piece in self.lexer.flush() {
            self.read(piece);
        }
        match std::mem::replace(&mut self.section, Section::Answer) {
            Section::Header(header) if !cut_off => self.end_header(&header),
            Section::Call(call) => self.end_call(call, cut_off),
            section => {
                self.section = section;
                let held = self.prose.end(false);
                self.emit(held);
            }
        }
        self.release_answer();
        std::mem::take(&mut self.parts)
    }

    /// Whether the reply is over: it has reached a stop string, or all that its grammar allows.
    pub fn stopped(&self) -> bool {
        self.stop_string.is_some() || self.is_complete
    }

    /// The stop string that the answer has reached. Nothing more is given after that.
    pub fn stop_string(&self) -> Option<&str> {
        self.stop_string.as_deref()
    }

    /// Whether a complete call has been given.
    pub fn has_calls(&self) -> bool {
        self.has_calls
    }

    /// Whether the model is reasoning.
    pub fn is_reasoning(&self) -> bool {
        matches!(self.section, Section::Reasoning)
    }

    /// Whether the model is reasoning, and at a point where that can be ended cleanly.
    pub fn can_end_reasoning(&self) -> bool {
        self.is_reasoning() && self.prose.is_past_label() && !self.lexer.is_inside_character()
    }

    /// The tokens that take the model from its reasoning to its answer.
    pub fn end_of_reasoning(&self) -> &[u32] {
        &self.end_of_reasoning
    }

    fn read(&mut self, piece: Piece) {
        match (&mut self.section, piece) {
            _ if self.stop_string.is_some() => {}
            (_, Piece::Marker(marker)) if self.dialect.reasoning == Some(Reasoning::Harmony) => {
                self.read_harmony_marker(marker)
            }
            (Section::Header(header), piece) => header.push(piece),
            (Section::Call(call), Piece::Marker(marker)) if call.ends_before(marker) => {
                self.enter(Section::Answer, "");
                self.read_marker(marker);
            }
            (Section::Call(call), piece) => call.push(piece),
            (_, Piece::Marker(marker)) => self.read_marker(marker),
            (_, Piece::Text(text)) => self.read_text(text),
            (_, Piece::Special(_)) => {}
        }
    }

    fn read_text(&mut self, text: String) {
        if self.dialect.calls == Some(Calls::Llama)
            && matches!(self.section, Section::Answer)
            && !self.has_answer
        {
            let (space, rest) = text.split_at(text.len() - text.trim_start().len());
            if rest.starts_with('{') {
                self.read_text(space.into());
                return self.enter(
                    Section::Call(Call::new(Calls::Llama, None, vec![Piece::Text(rest.into())])),
                    "",
                );
            }
        }
        let text = self.prose.push(&text);
        self.emit(text);
    }

    fn read_marker(&mut self, marker: &'static str) {
        // In an answer that is held to a schema, a marker can only be part of a string.
        if self.has_answer && self.guide.as_ref().is_some_and(Guide::holds_answer) {
            return self.read_text(marker.into());
        }
        let is_reasoning = self.is_reasoning();
        if let Some(dialect) = self.dialect.reasoning {
            // Once the answer has begun, a model that writes `<think>` is quoting it.
            let may_think = !self.has_answer || dialect == Reasoning::Gemma;
            if marker == dialect.opener() && may_think && !is_reasoning {
                return self.enter(Section::Reasoning, dialect.label());
            }
            if marker == dialect.closer() && (may_think || is_reasoning) {
                return self.enter(Section::Answer, "");
            }
        }
        match self.dialect.calls {
            Some(dialect) if dialect.markers().openers.contains(&marker) => {
                self.enter(
                    Section::Call(Call::new(dialect, None, vec![Piece::Marker(marker)])),
                    "",
                );
            }
            Some(dialect)
                if dialect.markers().closers.contains(&marker) && self.prose.is_empty() => {}
            _ => self.read_text(marker.into()),
        }
    }

    fn read_harmony_marker(&mut self, marker: &'static str) {
        match (&mut self.section, marker) {
            (Section::Header(header), "<|message|>") => {
                let next = match harmony::destination(&std::mem::take(header)) {
                    Destination::Reasoning => Section::Reasoning,
                    Destination::Answer => Section::Answer,
                    Destination::Tool(name) => {
                        Section::Call(Call::new(Calls::Harmony, Some(name), Vec::new()))
                    }
                };
                self.enter(next, "");
            }
            (_, "<|end|>" | "<|start|>") => self.enter(Section::Header(Vec::new()), ""),
            (Section::Header(header), _) => header.push(Piece::Marker(marker)),
            (_, "<|channel|>") => self.enter(Section::Header(Vec::new()), ""),
            _ => {}
        }
    }

    fn enter(&mut self, next: Section, label: &'static str) {
        let held = self.prose.end(true);
        self.emit(held);
        self.release_answer();
        let trims_end = matches!(next, Section::Reasoning) || self.dialect.calls.is_some();
        self.prose = Prose::new(label, true, trims_end);
        match std::mem::replace(&mut self.section, next) {
            Section::Call(call) => self.end_call(call, false),
            Section::Header(header) => self.end_header(&header),
            _ => {}
        }
    }

    fn end_header(&mut self, header: &[Piece]) {
        match harmony::destination(header) {
            Destination::Answer => self.emit_answer(harmony::stray_answer(header)),
            Destination::Reasoning => {}
            Destination::Tool(_) => {
                self.parts.push(Part::BrokenCall(header.iter().map(Piece::as_str).collect()))
            }
        }
    }

    fn end_call(&mut self, mut call: Call, cut_off: bool) {
        match call.parse(&self.tools).filter(|_| !cut_off) {
            _ if self.stop_string.is_some() => {}
            Some(calls) => {
                self.has_calls |= !calls.is_empty();
                call.report(calls, &mut self.parts);
            }
            None if call.may_be_answer() => self.emit_answer(call.text()),
            None => self.parts.push(Part::BrokenCall(call.text())),
        }
    }

    fn emit(&mut self, text: String) {
        match self.section {
            _ if text.is_empty() => {}
            Section::Reasoning => self.parts.push(Part::Reasoning(text)),
            _ => self.emit_answer(text),
        }
    }

    fn emit_answer(&mut self, text: String) {
        if self.stop_string.is_none() {
            self.has_answer |= !text.trim().is_empty();
            self.stop.push(&text);
            let (text, stop) = self.stop.next();
            self.stop_string = stop;
            self.parts.extend((!text.is_empty()).then_some(Part::Text(text)));
        }
    }

    /// Gives up the answer text that looked like the start of a stop string.
    fn release_answer(&mut self) {
        let held = self.stop.flush();
        self.parts
            .extend((!held.is_empty() && self.stop_string.is_none()).then_some(Part::Text(held)));
    }
}
