//! The animated lines at the bottom of a turn: the unfinished line of text, and the status.
//!
//! The cursor rests at their start, so they are erased correctly however a resize has reflowed them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use console::{Term, measure_text_width, style, truncate_str};

use super::{neutral, write_stderr};

const INTERVAL: Duration = Duration::from_millis(120);
const FRAMES: [char; 10] = ['⠋', '⠙', '⠹', '⠸', '⠼', '⠴', '⠦', '⠧', '⠇', '⠏'];
const PREVIEW_ROWS: usize = 8;
const ERASE: &str = "\r\x1b[J";

pub struct Live(Arc<Mutex<Region>>);

#[derive(Default)]
struct Region {
    /// Without one, nothing is drawn.
    status: Option<String>,
    preview: String,
    is_dim: bool,
    frame: usize,
    is_drawn: bool,
}

impl Live {
    pub fn start() -> Self {
        let live = Self(Arc::default());
        let region = Arc::downgrade(&live.0);
        thread::spawn(move || {
            while let Some(region) = region.upgrade() {
                let mut region = lock(&region);
                region.frame += 1;
                region.draw();
                drop(region);
                thread::sleep(INTERVAL);
            }
        });
        live
    }

    /// A change shows with the next frame, unless nothing was showing.
    pub fn status(&self, status: String) {
        let mut region = lock(&self.0);
        if region.status.replace(status).is_none() {
            region.draw();
        }
    }

    pub fn preview(&self, text: &str, is_dim: bool) {
        let mut region = lock(&self.0);
        text.clone_into(&mut region.preview);
        region.is_dim = is_dim;
    }

    /// Erases the lines until there is a new status.
    pub fn hide(&self) {
        let mut region = lock(&self.0);
        region.erase();
        region.status = None;
    }

    /// Lets whole lines be printed above.
    pub fn above<T>(&self, print: impl FnOnce() -> T) -> T {
        let mut region = lock(&self.0);
        region.erase();
        let outcome = print();
        region.draw();
        outcome
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        self.hide();
    }
}

impl Region {
    fn erase(&mut self) {
        if std::mem::take(&mut self.is_drawn) {
            write_stderr(ERASE);
        }
    }

    fn draw(&mut self) {
        let Some(status) = &self.status else { return };
        let (height, width) = Term::stderr().size();
        let width = usize::from(width).saturating_sub(1).max(2);
        let rows = wrap(&neutral::text(&self.preview).replace('\t', "    "), width);
        let most = PREVIEW_ROWS.min(usize::from(height).saturating_sub(2));
        let rows = &rows[rows.len().saturating_sub(most)..];
        let mut frame = String::from(ERASE);
        for row in rows {
            let row = if self.is_dim { style(row).dim() } else { style(row) };
            frame += &format!("{}\n", row.for_stderr());
        }
        let status = format!("{} {}", FRAMES[self.frame % FRAMES.len()], neutral::text(status));
        frame += &format!("{}\r", style(truncate_str(&status, width, "…")).dim().for_stderr());
        if !rows.is_empty() {
            frame += &format!("\x1b[{}A", rows.len());
        }
        write_stderr(frame);
        self.is_drawn = true;
    }
}

fn wrap(text: &str, width: usize) -> Vec<String> {
    let (mut rows, mut used) = (Vec::<String>::new(), 0);
    for char in text.chars() {
        let columns = measure_text_width(char.encode_utf8(&mut [0; 4]));
        used += columns;
        match rows.last_mut().filter(|_| used <= width) {
            Some(row) => row.push(char),
            None => {
                rows.push(char.into());
                used = columns;
            }
        }
    }
    rows
}

fn lock(region: &Mutex<Region>) -> MutexGuard<'_, Region> {
    region.lock().unwrap_or_else(PoisonError::into_inner)
}
