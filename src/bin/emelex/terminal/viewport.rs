//! A window on a page of cards, drawn in place among the terminal's other lines.
//!
//! The cursor rests at its start, so it is erased correctly however a resize has reflowed it.

use std::io::{self, Write};

use console::{Key, Style, Term, TermTarget, truncate_str};

const ERASE: &str = "\r\x1b[J";
const RAIL: &str = "▌ ";
const NO_RAIL: &str = "  ";
const KEYS: &str = "↑↓ move  ←→ page  Enter open  q quit";
const MAX_ROWS: usize = 28;

pub struct Frame {
    pub cards: Vec<Vec<String>>,
    pub selected: usize,
    pub summary: Option<String>,
    pub page: usize,
    pub has_next: bool,
}

pub struct Viewport {
    screen: Term,
    /// The first card in view.
    top: usize,
}

impl Viewport {
    pub fn new(screen: Term) -> Self {
        Self { screen, top: 0 }
    }

    /// The columns that a card may fill.
    pub fn width(&self) -> usize {
        self.columns().saturating_sub(NO_RAIL.len())
    }

    pub fn read_key(&self) -> io::Result<Key> {
        self.screen.read_key_raw()
    }

    pub fn draw(&mut self, frame: &Frame) -> io::Result<()> {
        let footer = self.footer(frame);
        // One row stays free, or the terminal would scroll the start out of reach.
        let height = usize::from(self.screen.size().0).saturating_sub(1).clamp(1, MAX_ROWS);
        let mut rows = self.cards(frame, height.saturating_sub(footer.len()).max(1));
        rows.extend(footer);
        rows.truncate(height);
        let columns = self.columns();
        let lines: String =
            rows.iter().map(|row| truncate_str(row, columns, "…") + "\r\n").collect();
        self.screen.write_all(format!("\x1b[?25l{ERASE}{lines}\x1b[{}A", rows.len()).as_bytes())
    }

    /// Gives the terminal back, until the next frame.
    pub fn erase(&mut self) {
        let _ = self.screen.write_all(format!("{ERASE}\x1b[?25h").as_bytes());
    }

    /// The whole cards that fit in `room` rows, scrolled no further than the selection needs.
    fn cards(&mut self, frame: &Frame, room: usize) -> Vec<String> {
        let height = |cards: &[Vec<String>]| cards.iter().map(|card| card.len() + 1).sum::<usize>();
        self.top = self.top.min(frame.selected);
        while self.top < frame.selected && height(&frame.cards[self.top..=frame.selected]) > room {
            self.top += 1;
        }
        let mut rows = Vec::new();
        for (index, card) in frame.cards.iter().enumerate().skip(self.top) {
            if index > frame.selected && rows.len() + card.len() >= room {
                break;
            }
            let rail = if index == frame.selected { RAIL } else { NO_RAIL };
            rows.extend(card.iter().map(|line| {
                let style = if line.starts_with(' ') { self.style() } else { self.style().bold() };
                format!("{}{}", self.style().cyan().apply_to(rail), style.apply_to(line))
            }));
            rows.push(String::new());
        }
        rows.truncate(room);
        rows
    }

    fn footer(&self, frame: &Frame) -> Vec<String> {
        let shown = |text: &str, is_live: bool| {
            if is_live { text.into() } else { self.style().dim().apply_to(text).to_string() }
        };
        let (previous, next) = (shown("< Prev", frame.page > 1), shown("Next>", frame.has_next));
        let summary = frame.summary.iter().map(|summary| shown(summary, false));
        let pager = format!("{previous} | Page {} | {next}", frame.page);
        summary.chain([pager, shown(KEYS, false)]).collect()
    }

    fn columns(&self) -> usize {
        usize::from(self.screen.size().1).saturating_sub(1).max(2)
    }

    fn style(&self) -> Style {
        match self.screen.target() {
            TermTarget::Stderr => Style::new().for_stderr(),
            _ => Style::new(),
        }
    }
}

impl Drop for Viewport {
    fn drop(&mut self) {
        self.erase();
    }
}
