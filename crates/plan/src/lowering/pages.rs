//! Pages of keys and values, which forks share until one of them writes.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use crate::Result;

/// The tokens of a page.
pub const PAGE: usize = 64;

/// The first position that the token at `position` sees.
pub fn first_seen(window: Option<usize>, position: usize) -> usize {
    (position + 1).saturating_sub(window.unwrap_or(usize::MAX))
}

/// One sequence's pages, of type `P`. Those that a window has left behind are gone.
#[derive(Debug)]
pub struct PageTable<P> {
    first: usize,
    pages: VecDeque<Arc<P>>,
}

impl<P> Default for PageTable<P> {
    fn default() -> Self {
        Self { first: 0, pages: VecDeque::new() }
    }
}

impl<P> Clone for PageTable<P> {
    fn clone(&self) -> Self {
        Self { first: self.first, pages: self.pages.clone() }
    }
}

impl<P> PageTable<P> {
    /// The numbers of the pages that a sequence of `length` tokens needs in order to go on.
    pub fn needed(window: Option<usize>, length: usize) -> Range<usize> {
        first_seen(window, length) / PAGE..length.div_ceil(PAGE)
    }

    /// Builds the table of a sequence of `length` tokens from its [needed](Self::needed) pages.
    pub fn restore(
        window: Option<usize>,
        length: usize,
        mut next_page: impl FnMut() -> Result<P>,
    ) -> Result<Self> {
        let numbers = Self::needed(window, length);
        Ok(Self {
            first: numbers.start,
            pages: numbers.map(|_| next_page().map(Arc::new)).collect::<Result<_>>()?,
        })
    }

    /// The page of this number.
    pub fn page(&self, number: usize) -> &P {
        &self.pages[number - self.first]
    }

    /// Makes the pages of `positions` exist and be this table's alone.
    ///
    /// `make` gives a new page, which is a copy if it is handed one.
    pub fn reserve(
        &mut self,
        positions: Range<usize>,
        make: impl Fn(Option<&P>) -> Result<P>,
    ) -> Result<()> {
        for number in positions.start / PAGE..positions.end.div_ceil(PAGE) {
            match self.pages.get_mut(number - self.first) {
                None => self.pages.push_back(Arc::new(make(None)?)),
                Some(page) if Arc::strong_count(page) > 1 => *page = Arc::new(make(Some(page))?),
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// The numbers and the pages of `positions`, which have been reserved.
    pub fn reserved(&mut self, positions: Range<usize>) -> impl Iterator<Item = (usize, &mut P)> {
        let numbers = positions.start / PAGE..positions.end.div_ceil(PAGE);
        let pages = self.pages.range_mut(numbers.start - self.first..numbers.end - self.first);
        numbers.zip(pages).map(|(number, page)| match Arc::get_mut(page) {
            Some(page) => (number, page),
            None => unreachable!("a reserved page is not shared"),
        })
    }

    /// Frees the pages that are out of the window once `positions` have been appended, or, if that
    /// was tentative, however many of them are kept.
    pub fn slide(&mut self, window: Option<usize>, positions: Range<usize>, tentative: bool) {
        let next = if tentative { positions.start } else { positions.end };
        let count = (first_seen(window, next) / PAGE).saturating_sub(self.first);
        self.pages.drain(..count);
        self.first += count;
    }

    /// Frees the pages that lie wholly after the first `length` tokens.
    pub fn truncate(&mut self, length: usize) {
        self.pages.truncate(length.div_ceil(PAGE) - self.first);
    }
}
