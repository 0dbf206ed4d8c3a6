//! The rules of a step and of a sequence's length, which every backend enforces alike.

use std::collections::HashMap;

use crate::{Entry, Error, Feed, Limits, Plan, Result, StateId};

/// The sequences of one program: their handles, their lengths and how far each can rewind.
///
/// `S` is what the backend keeps for a sequence.
#[derive(Debug)]
pub struct Sequences<S> {
    live: HashMap<StateId, Sequence<S>>,
    next_id: u64,
    limits: Limits,
    vocabulary: usize,
    input_width: Option<usize>,
    rewinds_freely: bool,
}

/// One of [`Sequences`].
#[derive(Clone, Debug)]
pub struct Sequence<S> {
    /// The backend's own data.
    pub state: S,
    /// The tokens that it holds.
    pub length: usize,
    /// The least length that it can be truncated to, zero aside.
    floor: usize,
    has_sample: bool,
}

impl Entry<'_> {
    /// The number of tokens that this entry appends.
    pub fn token_count(&self) -> usize {
        match self.feed {
            Feed::Tokens(tokens) => tokens.len(),
            Feed::Sampled => 1,
            Feed::Rows { count, .. } => count,
        }
    }
}

impl<S> Sequences<S> {
    /// Starts with no sequence.
    pub fn new(plan: &Plan, limits: &Limits) -> Self {
        Self {
            live: HashMap::new(),
            next_id: 0,
            limits: *limits,
            vocabulary: plan.vocabulary(),
            input_width: plan.input_width(),
            rewinds_freely: plan.rewinds_freely(),
        }
    }

    /// Adds a sequence that holds `length` tokens.
    pub fn insert(&mut self, state: S, length: usize) -> StateId {
        let id = StateId(self.next_id);
        self.next_id += 1;
        self.live.insert(id, Sequence { state, length, floor: length, has_sample: false });
        id
    }

    /// Ends a sequence.
    pub fn remove(&mut self, id: StateId) -> Option<S> {
        self.live.remove(&id).map(|sequence| sequence.state)
    }

    /// Looks a sequence up.
    pub fn get(&self, id: StateId) -> Result<&Sequence<S>> {
        self.live.get(&id).ok_or(Error::UnknownState(id))
    }

    /// Looks a sequence up to change it.
    pub fn get_mut(&mut self, id: StateId) -> Result<&mut Sequence<S>> {
        self.live.get_mut(&id).ok_or(Error::UnknownState(id))
    }

    /// Refuses a step that breaks the rules of [`Program::submit`](crate::Program::submit).
    pub fn check_step(&self, step: &[Entry<'_>], uncollected: usize) -> Result<()> {
        let refuse = |cause: String| Err(Error::InvalidStep(cause));
        let Limits { step_tokens, step_outputs, context, .. } = self.limits;
        let tokens: usize = step.iter().map(Entry::token_count).sum();
        let outputs: usize = step.iter().map(|entry| entry.want.rows()).sum();
        if uncollected >= 2 {
            return refuse("two steps are already uncollected".into());
        }
        if !(1..=step_tokens).contains(&tokens) || outputs > step_outputs {
            return refuse(format!(
                "it has {tokens} tokens and {outputs} outputs; the limits are {step_tokens} and {step_outputs}"
            ));
        }
        for (index, entry) in step.iter().enumerate() {
            let sequence = self.get(entry.state)?;
            let count = entry.token_count();
            if step[..index].iter().any(|earlier| earlier.state == entry.state) {
                return refuse("a sequence appears twice".into());
            }
            if count == 0 || entry.want.rows() > count {
                return refuse(format!(
                    "an entry of {count} tokens wants {} rows",
                    entry.want.rows()
                ));
            }
            if sequence.length + count > context {
                return refuse(format!(
                    "{} tokens pass the context of {context}",
                    sequence.length + count
                ));
            }
            match entry.feed {
                Feed::Rows { values, .. }
                    if self.input_width.map(|width| width * count) == Some(values.len()) => {}
                Feed::Rows { .. } => return refuse("the rows do not fit the plan".into()),
                _ if self.input_width.is_some() => {
                    return refuse("the plan takes no tokens".into());
                }
                Feed::Sampled if !sequence.has_sample => {
                    return refuse("no token has been sampled to feed".into());
                }
                Feed::Sampled => {}
                Feed::Tokens(tokens) => {
                    if let Some(token) =
                        tokens.iter().find(|&&token| token as usize >= self.vocabulary)
                    {
                        return refuse(format!(
                            "token {token} is outside the vocabulary of {}",
                            self.vocabulary
                        ));
                    }
                }
            }
        }
        Ok(())
    }

    /// Records that a checked step has been queued.
    pub fn advance(&mut self, step: &[Entry<'_>]) {
        for entry in step {
            if let Some(sequence) = self.live.get_mut(&entry.state) {
                let start = sequence.length;
                sequence.length += entry.token_count();
                sequence.floor = if entry.tentative { start } else { sequence.length };
                sequence.has_sample = matches!(entry.want, crate::Want::Tokens { rows: 1.., .. });
            }
        }
    }

    /// Truncates a sequence if [`Program::truncate`](crate::Program::truncate) promises to.
    ///
    /// `cut` does the backend's part, and is not called when the length stays the same.
    pub fn truncate(
        &mut self,
        id: StateId,
        length: usize,
        cut: impl FnOnce(&mut S) -> Result<()>,
    ) -> Result<()> {
        let rewinds_freely = self.rewinds_freely;
        let sequence = self.get_mut(id)?;
        if length == sequence.length {
            return Ok(());
        }
        if length > sequence.length || !(rewinds_freely || length == 0 || length >= sequence.floor)
        {
            return Err(Error::CannotRewind { from: sequence.length, to: length });
        }
        cut(&mut sequence.state)?;
        (sequence.length, sequence.floor, sequence.has_sample) = (length, length, false);
        Ok(())
    }

    /// Writes the start of an exported state: its [layout](Plan::state_layout), then its length.
    pub fn write_header(
        &self,
        id: StateId,
        layout: u64,
        sink: &mut dyn std::io::Write,
    ) -> Result<()> {
        let header = [layout, self.get(id)?.length as u64].map(u64::to_le_bytes);
        Ok(sink.write_all(header.as_flattened())?)
    }

    /// Reads what [`Self::write_header`] wrote, and returns the length.
    pub fn read_header(&self, layout: u64, source: &mut dyn std::io::Read) -> Result<usize> {
        let mut header = [[0; 8]; 2];
        source.read_exact(header.as_flattened_mut())?;
        match header.map(u64::from_le_bytes) {
            [found, length] if found == layout && length <= self.limits.context as u64 => {
                Ok(length as usize)
            }
            _ => Err(Error::ForeignState),
        }
    }
}

impl Plan {
    /// A hash of `tag`, which names a backend's way of saving states, and of this plan's state shapes.
    pub fn state_layout(&self, tag: &str) -> u64 {
        let caches = self
            .caches()
            .iter()
            .flat_map(|cache| [cache.heads, cache.head_dim, cache.window.unwrap_or(0)]);
        let recurrent =
            self.nodes().iter().map(|node| node.op.recurrent_len()).filter(|&len| len > 0);
        let words = tag.bytes().map(usize::from).chain(caches).chain(recurrent);
        // FNV-1a, since the standard library's hashers may change between releases.
        words.fold(0xcbf2_9ce4_8422_2325, |hash, word| {
            (hash ^ word as u64).wrapping_mul(0x100_0000_01b3)
        })
    }
}
