//! Shows an agent's events: as records, as plain text, or animated on a terminal.

use std::io::{self, IsTerminal};

use anyhow::Result;
use console::{Style, style};
use emelex::agent::{ApprovalRequest, Cancel, Event, FinishReason, Progress, ToolCall, Turn};
use serde_json::{Value, json};

use super::live::Live;
use super::markdown::Markdown;
use super::status::Status;
use super::{Terminal, approval, excerpt, neutral, write_stderr, write_stdout};

const REPORT_COLUMNS: usize = 160;
const RESULT_LINES: usize = 4;

/// The answer goes to stdout and the rest to stderr. The caller reports a turn's failure.
pub struct TurnView {
    terminal: Terminal,
    cancel: Cancel,
    live: Option<Live>,
    status: Status,
    markdown: Markdown,
    stream: Stream,
    /// The unfinished line of the stream. Under a live region it has not been printed yet.
    line: String,
    has_footer: bool,
    is_asking: bool,
    failure: Option<anyhow::Error>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stream {
    Answer,
    Reasoning,
}

impl TurnView {
    /// If the output fails, the view cancels the turn.
    pub fn new(terminal: Terminal, cancel: &Cancel) -> Self {
        let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        Self {
            terminal,
            cancel: cancel.clone(),
            live: (terminal.is_attended() && !is_dumb).then(Live::start),
            status: Status::new(),
            markdown: Markdown::default(),
            stream: Stream::Answer,
            line: String::new(),
            has_footer: false,
            is_asking: false,
            failure: None,
        }
    }

    /// Whether to end a turn with its token counts.
    pub fn with_footer(self, has_footer: bool) -> Self {
        Self { has_footer, ..self }
    }

    pub fn show(&mut self, event: &Event) {
        if self.failure.is_none() {
            let shown = if self.terminal.json {
                self.terminal.record(&json!(event))
            } else {
                self.render(event)
            };
            self.failure = shown.inspect_err(|_| self.cancel.cancel()).err();
        }
    }

    /// Leaves the terminal clean, and gives the output's failure if it had one.
    pub fn finish(mut self) -> Result<()> {
        self.failure.take().map_or_else(|| self.end_line(), Err)
    }

    fn render(&mut self, event: &Event) -> Result<()> {
        match event {
            Event::TurnStarted => self.doing("Checking the prompt"),
            Event::ModelProgress(progress @ Progress { processed, total, written, .. }) => {
                self.status.advance(*progress);
                match (written, self.line.is_empty()) {
                    (0, _) => self.doing(&format!("Reading {processed} of {total}")),
                    (_, false) if self.stream == Stream::Reasoning => self.doing("Thinking"),
                    _ => self.doing("Writing"),
                }
            }
            Event::TextDelta { text } => self.write(Stream::Answer, text)?,
            Event::ReasoningDelta { text } => self.write(Stream::Reasoning, text)?,
            Event::ToolCall(call) => {
                self.status.end_request();
                self.report(&format!("{} {}\n", style("•").cyan().for_stderr(), describe(call)))?;
                self.markdown = Markdown::default();
            }
            Event::ApprovalRequested(request) => {
                self.live.iter().for_each(Live::hide);
                self.is_asking = approval::can_ask(self.terminal);
                self.report(&preview(request))?;
            }
            Event::ApprovalResolved { .. } => self.is_asking = false,
            Event::ToolStarted { name, .. } => self.doing(&format!("Running {name}")),
            Event::ToolCompleted { output, is_error, .. } => {
                self.report(&result(output, *is_error))?;
                self.doing("Checking the prompt");
            }
            Event::Compacting => self.doing("Summarizing the conversation"),
            Event::Compacted { messages } => {
                self.around(|terminal| {
                    terminal.note(format!("Summarized the first {messages} messages."))
                })?;
            }
            Event::Warning { message } => self.around(|terminal| terminal.warn(message))?,
            Event::TurnCompleted(turn) => self.complete(turn)?,
            Event::Cancelled if self.is_asking => write_stderr("\n"),
            _ => {}
        }
        Ok(())
    }

    fn doing(&mut self, activity: &str) {
        activity.clone_into(&mut self.status.activity);
        if let Some(live) = &self.live {
            live.status(self.status.line());
        }
    }

    fn write(&mut self, stream: Stream, text: &str) -> Result<()> {
        if stream != self.stream {
            self.end_line()?;
            self.stream = stream;
        }
        self.doing(if stream == Stream::Answer { "Writing" } else { "Thinking" });
        self.line += text;
        let whole: String =
            self.line.drain(..self.line.rfind('\n').map_or(0, |at| at + 1)).collect();
        let Some(live) = self.live.as_ref().filter(|_| self.holds_lines()) else {
            return self.print(text);
        };
        live.preview(&self.line, stream == Stream::Reasoning);
        if whole.is_empty() {
            return Ok(());
        }
        if stream == Stream::Reasoning {
            return live.above(|| self.print(&whole));
        }
        let line = |line| self.markdown.line(line, console::colors_enabled()) + "\n";
        let styled: String = whole.split_terminator('\n').map(line).collect();
        live.above(|| write_stdout(&styled))
    }

    /// An answer that is redirected is not on the screen, and goes out at once.
    fn holds_lines(&self) -> bool {
        self.stream == Stream::Reasoning || io::stdout().is_terminal()
    }

    fn print(&self, text: &str) -> Result<()> {
        match self.stream {
            Stream::Answer => return self.terminal.text(text),
            Stream::Reasoning => self.terminal.aside(text),
        }
        Ok(())
    }

    fn end_line(&mut self) -> Result<()> {
        if self.line.is_empty() { Ok(()) } else { self.write(self.stream, "\n") }
    }

    /// Prints whole lines on stderr.
    pub fn around(&mut self, print: impl FnOnce(Terminal)) -> Result<()> {
        self.end_line()?;
        match &self.live {
            Some(live) => live.above(|| print(self.terminal)),
            None => print(self.terminal),
        }
        Ok(())
    }

    fn report(&mut self, lines: &str) -> Result<()> {
        self.around(|_| write_stderr(lines))
    }

    fn complete(&mut self, turn: &Turn) -> Result<()> {
        self.end_line()?;
        self.live = None;
        if turn.finish_reason == FinishReason::Length {
            self.terminal
                .warn("the reply was cut, since it reached max_tokens or filled the context");
        }
        if self.has_footer {
            self.terminal.note(self.status.footer(turn));
        }
        Ok(())
    }
}

/// A call's name, and the arguments that tell it from others.
fn describe(call: &ToolCall) -> String {
    let is_short = |(name, _): &(&String, &Value)| {
        !["content", "old_text", "new_text"].contains(&name.as_str())
    };
    let value = |(name, value): (&String, &Value)| {
        value.as_str().map_or_else(|| format!("{name}={value}"), Into::into)
    };
    let arguments: Vec<_> = call.arguments.iter().filter(is_short).map(value).collect();
    let name = style(excerpt(&call.name, REPORT_COLUMNS)).bold().for_stderr();
    format!("{name} {}", excerpt(&arguments.join(" "), REPORT_COLUMNS))
}

/// Each line is indented, so that none can pass for a line of ours.
fn preview(request: &ApprovalRequest) -> String {
    let heading = neutral::text(&format!("  {} {}:", request.name, request.reason));
    let mut text = format!("{}\n", style(heading).yellow().for_stderr());
    for line in request.preview.split_terminator('\n') {
        let style = match line.as_bytes().first().filter(|_| request.is_diff) {
            Some(b'+') => Style::new().green(),
            Some(b'-') => Style::new().red(),
            Some(b'@') => Style::new().cyan(),
            _ => Style::new(),
        };
        let line = line.strip_suffix('\r').filter(|_| request.is_diff).unwrap_or(line);
        text += &format!("  │ {}\n", style.for_stderr().apply_to(neutral::text(line)));
    }
    text
}

fn result(output: &str, is_error: bool) -> String {
    let style = if is_error { Style::new().red() } else { Style::new().dim() }.for_stderr();
    let shown = output.lines().take(RESULT_LINES).map(|line| excerpt(line, REPORT_COLUMNS));
    let more = output.lines().count().checked_sub(RESULT_LINES).filter(|&more| more > 0);
    let lines = shown.chain(more.map(|more| format!("… {more} more lines")));
    lines.map(|line| format!("  {}\n", style.apply_to(line))).collect()
}
