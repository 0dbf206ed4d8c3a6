//! All that the program prints and reads. Data goes to stdout, and everything else to stderr.

pub mod approval;
pub mod ask;
pub mod cards;
pub mod editor;
pub mod input;
mod live;
mod markdown;
mod neutral;
mod status;
pub mod transfers;
pub mod turn;
pub mod viewport;

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::ColorChoice;
use console::{Style, Term};
use indicatif::ProgressBar;
use serde_json::{Value, json};

use crate::interrupt::Interrupted;

/// Whoever read stdout has gone.
#[derive(Debug, thiserror::Error)]
#[error("the output was closed")]
pub struct ClosedPipe;

/// Prints for people or, with `--json`, for programs.
#[derive(Clone, Copy)]
pub struct Terminal {
    pub json: bool,
}

impl Terminal {
    pub fn new(json: bool, color: ColorChoice) -> Self {
        if color != ColorChoice::Auto {
            console::set_colors_enabled(color == ColorChoice::Always);
            console::set_colors_enabled_stderr(color == ColorChoice::Always);
        }
        Self { json }
    }

    /// Whether a person is there to answer.
    pub fn is_attended(self) -> bool {
        !self.json && io::stdin().is_terminal() && io::stderr().is_terminal()
    }

    /// Prints a result: `record` for programs, or else `lines`.
    pub fn result(self, record: &Value, lines: impl Display) -> Result<()> {
        if self.json { self.record(record) } else { self.text(&format!("{lines}\n")) }
    }

    /// Prints a record if it is for a program.
    pub fn record(self, record: &Value) -> Result<()> {
        if self.json { write_stdout(&json_line(record)) } else { Ok(()) }
    }

    pub fn text(self, text: &str) -> Result<()> {
        write_stdout(&neutral::text(text))
    }

    /// Tells a person something on the side. Programs are not told.
    pub fn note(self, line: impl Display) {
        self.aside(&format!("{line}\n"));
    }

    /// Like [`Self::note`], without ending the line.
    pub fn aside(self, text: &str) {
        if !self.json {
            write_stderr(Style::new().dim().for_stderr().apply_to(neutral::text(text)));
        }
    }

    pub fn side_record(self, record: &Value) {
        write_stderr(json_line(record));
    }

    pub fn warn(self, message: impl Display) {
        self.complain("warning", Style::new().yellow(), &message.to_string());
    }

    pub fn error(self, error: &anyhow::Error) {
        self.complain("error", Style::new().red(), &describe(error));
    }

    /// Shows a failure and goes on without the result. An interruption is passed on.
    pub fn unless_failed<T>(self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if error.is::<Interrupted>() => Err(error),
            outcome => Ok(outcome.inspect_err(|error| self.error(error)).ok()),
        }
    }

    /// Shows that work is going on, until the result is dropped.
    pub fn spinner(self, message: &str) -> Spinner {
        if self.json || !io::stderr().is_terminal() {
            return Spinner(ProgressBar::hidden());
        }
        let spinner = Spinner(ProgressBar::new_spinner());
        spinner.say(message);
        spinner.0.enable_steady_tick(Duration::from_millis(120));
        spinner
    }

    fn complain(self, kind: &str, style: Style, message: &str) {
        if self.json {
            self.side_record(&json!({"type": kind, "message": message}));
        } else {
            write_stderr(format!(
                "{} {}\n",
                style.bold().for_stderr().apply_to(format!("{kind}:")),
                neutral::text(message)
            ));
        }
    }
}

/// An animated line on stderr.
pub struct Spinner(ProgressBar);

impl Spinner {
    pub fn say(&self, message: &str) {
        self.0.set_message(neutral::text(message));
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

/// An error with those of its causes that it does not already state.
pub fn describe(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(error.to_string(), |message, cause| {
        if message.contains(&cause) { message } else { format!("{message}: {cause}") }
    })
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

/// The start of a text, as one line.
pub fn excerpt(text: &str, columns: usize) -> String {
    let start = &text[..text.floor_char_boundary(8 * columns)];
    let line = neutral::text(&start.split_whitespace().collect::<Vec<_>>().join(" "));
    console::truncate_str(&line, columns, "…").into()
}

/// Lines up rows in columns.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let width = |column: usize| {
        rows.iter().map(|row| console::measure_text_width(&row[column])).max().unwrap_or(0)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Leaves the terminal fit for the shell when the process ends abruptly.
pub fn restore() {
    if io::stderr().is_terminal() {
        let _ = Term::stderr().show_cursor();
        write_stderr("\n");
    }
}

fn json_line(record: &Value) -> String {
    neutral::json(&record.to_string()) + "\n"
}

fn write_stdout(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
        outcome => outcome.context("cannot write the output"),
    }
}

fn write_stderr(text: impl Display) {
    // There is nowhere left to report this failure.
    let _ = io::stderr().write_all(text.to_string().as_bytes());
}
