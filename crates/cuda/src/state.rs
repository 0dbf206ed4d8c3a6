//! What the device keeps for a sequence.

use std::io::{Read, Write};
use std::ops::Range;
use std::sync::Arc;

use emelex_plan::lowering::{PAGE, PageTable, first_seen};
use emelex_plan::{Entry, Feed, Result, Sequence};

use crate::abi::Ptr;
use crate::batch::Part;
use crate::driver::{Allocation, Pinned, Stream};
use crate::model::StateLayout;

/// Null before the first token, and in plans without recurrences.
type Recurrent = Option<Arc<Allocation>>;

#[derive(Default)]
pub struct State {
    tables: Vec<PageTable<Allocation>>,
    recurrent: Recurrent,
    /// After a tentative entry, the recurrent state before each of its tokens.
    earlier: Vec<Recurrent>,
    /// The last token drawn.
    drawn: Option<Allocation>,
}

/// The recurrent states that an entry's last tokens will write.
pub type Kept = Vec<Arc<Allocation>>;

/// Makes, shortens, saves and restores the states of one model.
pub struct Keeper {
    pub stream: Arc<Stream>,
    pub layout: StateLayout,
    pub paranoid: bool,
}

impl State {
    pub fn fork(&self) -> Self {
        Self { tables: self.tables.clone(), recurrent: self.recurrent.clone(), ..Self::default() }
    }

    /// Shortens a state of `from` tokens, which [`Sequences`](emelex_plan::Sequences) has allowed.
    pub fn truncate(&mut self, from: usize, to: usize) {
        if to == 0 {
            *self = Self::default();
        }
        self.tables.iter_mut().for_each(|table| table.truncate(to));
        if let Some(recurrent) =
            std::mem::take(&mut self.earlier).into_iter().nth_back(from - to - 1)
        {
            self.recurrent = recurrent;
        }
    }
}

impl Keeper {
    /// Cleared, so that an export never holds another conversation. All ones are NaN.
    fn fresh(&self, bytes: usize) -> Result<Allocation> {
        Allocation::filled(&self.stream, bytes, if self.paranoid { 0xff } else { 0 })
    }

    /// Does all that can fail for an entry, without changing what its state stands for.
    /// `zeros` stand in for the tokens that the host does not know.
    pub fn reserve<'a>(
        &self,
        sequence: &mut Sequence<State>,
        entry: &Entry<'a>,
        zeros: &'a [u32],
    ) -> Result<(Part<'a>, Kept)> {
        let (state, positions) =
            (&mut sequence.state, sequence.length..sequence.length + entry.token_count());
        state.tables.resize_with(self.layout.tables.len(), PageTable::default);
        let mut tables = Vec::with_capacity(state.tables.len());
        for (table, &(window, bytes)) in state.tables.iter_mut().zip(&self.layout.tables) {
            table.reserve(positions.clone(), |original| {
                original.map_or_else(|| self.fresh(bytes), Allocation::duplicate)
            })?;
            let numbers = first_seen(window, positions.start) / PAGE..positions.end.div_ceil(PAGE);
            tables.push((
                numbers.start,
                numbers.map(|number| table.page(number).pointer::<u8>().0).collect(),
            ));
        }
        let kept = match &state.recurrent {
            _ if self.layout.recurrent_floats == 0 => Vec::new(),
            Some(own) if Arc::strong_count(own) == 1 && !entry.tentative => vec![Arc::clone(own)],
            _ => {
                let count = if entry.tentative { positions.len() } else { 1 };
                (0..count)
                    .map(|_| self.fresh(4 * self.layout.recurrent_floats).map(Arc::new))
                    .collect::<Result<_>>()?
            }
        };
        let next = match &state.drawn {
            Some(drawn) => drawn.pointer(),
            None => state.drawn.insert(Allocation::new(&self.stream, size_of::<u32>())?).pointer(),
        };
        let (tokens, fed_from) = match entry.feed {
            Feed::Tokens(tokens) => (tokens, Ptr::NULL),
            Feed::Sampled => (&zeros[..1], next),
            Feed::Rows { count, .. } => (&zeros[..count], Ptr::NULL),
        };
        let (state, kept_states) = (
            state.recurrent.as_ref().map_or(Ptr::NULL, |state| state.pointer()),
            kept.iter().map(|state| state.pointer()).collect(),
        );
        Ok((
            Part {
                start: positions.start,
                tokens,
                fed_from,
                want: entry.want,
                next,
                tables,
                state,
                kept_states,
            },
            kept,
        ))
    }

    /// Moves a state past an entry whose kernels have been queued.
    pub fn advance(
        &self,
        state: &mut State,
        positions: Range<usize>,
        tentative: bool,
        mut kept: Kept,
    ) {
        for (table, (window, _)) in state.tables.iter_mut().zip(&self.layout.tables) {
            table.slide(*window, positions.clone(), tentative);
        }
        let before = std::mem::replace(&mut state.recurrent, kept.pop());
        state.earlier = if tentative {
            std::iter::once(before).chain(kept.into_iter().map(Some)).collect()
        } else {
            Vec::new()
        };
    }

    pub fn export(&self, sequence: &Sequence<State>, sink: &mut dyn Write) -> Result<()> {
        let tables = sequence.state.tables.iter().zip(&self.layout.tables);
        let pages = tables.flat_map(|(table, (window, _))| {
            PageTable::<Allocation>::needed(*window, sequence.length)
                .map(|number| table.page(number))
        });
        let mut host = Pinned::new(&self.stream, 0)?;
        for memory in pages.chain(sequence.state.recurrent.as_deref()) {
            host.reserve(memory.bytes())?;
            memory.read_later(memory.pointer(), memory.bytes(), &mut host)?;
            self.stream.synchronize()?;
            sink.write_all(&host.get()[..memory.bytes()])?;
        }
        Ok(())
    }

    pub fn import(&self, length: usize, source: &mut dyn Read) -> Result<State> {
        let mut host = Vec::new();
        let mut next = |bytes: usize| {
            host.resize(bytes, 0);
            source.read_exact(&mut host)?;
            let memory = Allocation::new(&self.stream, bytes)?;
            memory.write(memory.pointer(), &host).map(|()| memory)
        };
        let tables = self
            .layout
            .tables
            .iter()
            .map(|&(window, bytes)| PageTable::restore(window, length, || next(bytes)))
            .collect::<Result<_>>()?;
        let recurrent = (length > 0 && self.layout.recurrent_floats > 0)
            .then(|| next(4 * self.layout.recurrent_floats))
            .transpose()?;
        Ok(State { tables, recurrent: recurrent.map(Arc::new), ..State::default() })
    }
}
