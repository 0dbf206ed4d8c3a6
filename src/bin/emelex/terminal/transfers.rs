//! Shows a download as it goes.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use console::Term;
use emelex::hub::Progress;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};

use super::{Terminal, neutral, size};

const RECORD_INTERVAL: Duration = Duration::from_millis(250);
const TOTAL_ROW: &str = "{spinner} {wide_msg} {percent:>3}% {decimal_bytes:>10} of {decimal_total_bytes} {decimal_bytes_per_sec} {eta}";
const FILE_ROW: &str = "  {wide_msg} {bar:20} {decimal_bytes:>10} of {decimal_total_bytes}";
const NARROW_TOTAL_ROW: &str = "{spinner} {wide_msg} {percent:>3}% {decimal_bytes_per_sec} {eta}";
const NARROW_FILE_ROW: &str = "  {wide_msg} {percent:>3}%";
const WIDE_COLUMNS: u16 = 72;

/// Live rows on a terminal, a few lines in a log, or records.
pub struct Transfers {
    terminal: Terminal,
    emit: fn(Terminal, &Value),
    last_record: RefCell<Instant>,
    rows: Option<RefCell<Rows>>,
}

#[derive(Default)]
struct Rows {
    region: MultiProgress,
    total: Option<ProgressBar>,
    files: HashMap<String, ProgressBar>,
    planned: usize,
    verified: usize,
}

impl Transfers {
    /// With `--json`, records go to `emit`.
    pub fn new(terminal: Terminal, emit: fn(Terminal, &Value)) -> Self {
        let is_live = !terminal.json && io::stderr().is_terminal();
        Self {
            terminal,
            emit,
            last_record: Instant::now().into(),
            rows: is_live.then(RefCell::default),
        }
    }

    pub fn show(&self, progress: Progress) {
        if self.terminal.json {
            return self.record(&progress);
        }
        let note = match &progress {
            Progress::Waiting => {
                Some("Waiting for another process that is installing this model".into())
            }
            Progress::Planned { id, total_bytes, .. } => {
                Some(format!("Downloading {} ({})", id.model(), size(*total_bytes)))
            }
            Progress::Retrying { cause, wait_ms } => {
                Some(format!("Trying again in {:.1} s: {cause}", *wait_ms as f64 / 1e3))
            }
            _ => None,
        };
        match (&self.rows, note) {
            (Some(rows), Some(note)) => rows.borrow().region.suspend(|| self.terminal.note(note)),
            (None, Some(note)) => self.terminal.note(note),
            (_, None) => {}
        }
        if let Some(rows) = &self.rows {
            rows.borrow_mut().update(progress);
        }
    }

    fn record(&self, progress: &Progress) {
        if !matches!(progress, Progress::Advanced { .. })
            || self.last_record.borrow().elapsed() >= RECORD_INTERVAL
        {
            self.last_record.replace(Instant::now());
            (self.emit)(self.terminal, &crate::record("download", [json!(progress)]));
        }
    }
}

impl Rows {
    fn update(&mut self, progress: Progress) {
        if let Progress::Planned { files, total_bytes, .. } = progress {
            self.planned = files;
            self.total
                .insert(self.row([TOTAL_ROW, NARROW_TOTAL_ROW], total_bytes))
                .enable_steady_tick(Duration::from_millis(120));
        }
        let Some(total) = &self.total else { return };
        match progress {
            Progress::Started { file, resumed_bytes, total_bytes } => {
                let row = self
                    .row([FILE_ROW, NARROW_FILE_ROW], total_bytes)
                    .with_message(neutral::text(&file))
                    .with_position(resumed_bytes);
                self.files.insert(file, row);
                // Resumed bytes count as done, but not as speed.
                if resumed_bytes > 0 {
                    total.inc(resumed_bytes);
                    total.reset_eta();
                }
            }
            Progress::Advanced { file, bytes } => {
                if let Some(row) = self.files.get(&file) {
                    total.set_position(total.position() - row.position() + bytes);
                    row.set_position(bytes);
                }
                return;
            }
            Progress::Verified { file } => {
                self.files.remove(&file);
                self.verified += 1;
            }
            Progress::Finalizing => return total.set_message("Finalizing"),
            _ => {}
        }
        total.set_message(format!("{} of {} files", self.verified, self.planned));
    }

    fn row(&self, [wide, narrow]: [&str; 2], bytes: u64) -> ProgressBar {
        let template = if Term::stderr().size().1 < WIDE_COLUMNS { narrow } else { wide };
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        self.region
            .add(ProgressBar::new(bytes).with_style(style).with_finish(ProgressFinish::AndClear))
    }
}
