//! Paging through a Hub search, and installing what is picked.

use anyhow::{Context, Result};
use console::{Key, Term};
use emelex::hub::{HubSearch, Presence, Progress, Requirement, SearchPage};
use emelex::model::{Candidate, Capability, DownloadOptions, Models, Snapshot};

use crate::interrupt::{self, Interrupted};
use crate::select;
use crate::terminal::viewport::{Frame, Viewport};
use crate::terminal::{Terminal, cards};

/// The model that the user opened.
pub enum Pick {
    Installed(Snapshot),
    Downloaded(Snapshot),
}

pub struct Browser<'a> {
    models: &'a Models,
    terminal: Terminal,
    /// The search for the next page that has not been fetched.
    search: HubSearch,
    is_verbose: bool,
    pages: Vec<SearchPage<Candidate>>,
    page: usize,
    selected: usize,
}

/// A search with what the command line always asks for.
pub fn search(query: String, mut require: Vec<Requirement>) -> HubSearch {
    // Models that translate have no tools, by design.
    if !require.contains(&Requirement::Translation) {
        require.push(Requirement::Capability(Capability::Tools));
    }
    if cfg!(all(target_os = "macos", target_arch = "aarch64")) {
        require.push(Requirement::Mlx);
    }
    HubSearch { query, require, ..HubSearch::default() }
}

pub fn fetch(
    models: &Models,
    terminal: Terminal,
    search: &HubSearch,
    is_verbose: bool,
) -> Result<SearchPage<Candidate>> {
    let spinner = terminal.spinner("Searching the Hub");
    let report = |progress| {
        if let Progress::Retrying { cause, wait_ms } = progress {
            spinner.say(&format!("Trying again in {} s: {cause}", wait_ms / 1000));
        }
    };
    let page = interrupt::block_on(async { Ok(models.search(search, report).await?) })
        .context("cannot search the Hub")?;
    drop(spinner);
    for skipped in page.skipped.iter().filter(|_| is_verbose) {
        terminal.note(format!("Skipped {}: {}", skipped.repo, skipped.reason));
    }
    Ok(page)
}

impl<'a> Browser<'a> {
    pub fn new(
        models: &'a Models,
        terminal: Terminal,
        search: HubSearch,
        is_verbose: bool,
    ) -> Self {
        Self { models, terminal, search, is_verbose, pages: Vec::new(), page: 0, selected: 0 }
    }

    /// Runs until a model is opened or the user leaves. Past the first page, a failure only warns.
    pub fn run(mut self, screen: Term) -> Result<Option<Pick>> {
        self.fetch_next()?;
        if self.pages[0].results.is_empty() && self.pages[0].next_cursor.is_none() {
            let summary = cards::summary(&self.pages[0], self.is_verbose);
            summary.into_iter().for_each(|line| self.terminal.note(line));
            return Ok(None);
        }
        let mut viewport = Viewport::new(screen);
        loop {
            viewport.draw(&self.frame(viewport.width()))?;
            let page = &self.pages[self.page];
            let last = page.results.len().saturating_sub(1);
            match viewport.read_key()? {
                Key::ArrowUp | Key::Char('k') => self.selected = self.selected.saturating_sub(1),
                Key::ArrowDown | Key::Char('j') => self.selected = last.min(self.selected + 1),
                Key::ArrowLeft | Key::Char('h') if self.page > 0 => self.turn_to(self.page - 1),
                Key::ArrowRight | Key::Char('l') if page.next_cursor.is_some() => {
                    if self.page + 1 == self.pages.len() {
                        viewport.erase();
                        self.terminal.unless_failed(self.fetch_next())?;
                    }
                    self.turn_to((self.page + 1).min(self.pages.len() - 1));
                }
                Key::Enter if !page.results.is_empty() => {
                    viewport.erase();
                    let opened = self.open(&page.results[self.selected]);
                    if let Some(pick) = self.terminal.unless_failed(opened)? {
                        return Ok(Some(pick));
                    }
                }
                Key::Escape | Key::Char('q') => return Ok(None),
                Key::CtrlC => return Err(Interrupted.into()),
                _ => {}
            }
        }
    }

    fn turn_to(&mut self, page: usize) {
        (self.page, self.selected) = (page, 0);
    }

    fn fetch_next(&mut self) -> Result<()> {
        let page = fetch(self.models, self.terminal, &self.search, self.is_verbose)?;
        self.search.cursor.clone_from(&page.next_cursor);
        self.pages.push(page);
        Ok(())
    }

    fn open(&self, found: &Candidate) -> Result<Pick> {
        let (id, options) = (&found.model.id, DownloadOptions::default());
        if self.models.presence(id) == Presence::Installed {
            return Ok(Pick::Installed(self.models.resolve(id)?));
        }
        select::download(self.models, self.terminal, &id.into(), &options, Terminal::side_record)
            .map(Pick::Downloaded)
    }

    fn frame(&self, width: usize) -> Frame {
        let page = &self.pages[self.page];
        Frame {
            cards: page.results.iter().map(|one| cards::lines(self.models, one, width)).collect(),
            selected: self.selected,
            summary: cards::summary(page, self.is_verbose),
            page: self.page + 1,
            has_next: page.next_cursor.is_some(),
        }
    }
}
