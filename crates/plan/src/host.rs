//! A [`Program`] for backends that compute on the calling thread and keep logits in host memory.

use std::collections::VecDeque;
use std::io::{Read, Write};

pub use crate::memory::available_memory;
use crate::{Entry, Error, Feed, Limits, Output, Plan, Program, Result, Sequences, StateId, Want};

/// The arithmetic and the state layout of a host backend. All its input has been checked.
pub trait Machine: Send {
    /// One sequence. The default is an empty one, and a clone is a fork.
    type State: Clone + Default + Send;

    /// Names the way in which states are exported.
    const STATE_TAG: &'static str;

    /// Appends the chunks to their sequences, and returns the wanted rows of logits in order.
    fn run(&mut self, chunks: &mut [Chunk<'_, Self::State>]) -> Result<&[f32]>;

    /// The [features](Plan::features) of the last run, one row after the other.
    fn features(&self) -> &[f32] {
        &[]
    }

    /// Shortens a state to `length` tokens, which is more than none.
    fn truncate(&mut self, state: &mut Self::State, length: usize) -> Result<()>;

    /// Writes a state of `length` tokens.
    fn export(&self, state: &Self::State, length: usize, sink: &mut dyn Write) -> Result<()>;

    /// Reads a state of `length` tokens.
    fn import(&mut self, length: usize, source: &mut dyn Read) -> Result<Self::State>;
}

/// One sequence's share of a step.
#[derive(Debug)]
pub struct Chunk<'a, S> {
    /// The sequence.
    pub state: S,
    /// The position of the first token.
    pub start: usize,
    /// The tokens to append. They are zeros if the plan is fed rows.
    pub tokens: &'a [u32],
    /// The rows that it is fed.
    pub rows: &'a [f32],
    /// How many of the last tokens need logits.
    pub outputs: usize,
    /// See [`Entry::tentative`].
    pub tentative: bool,
}

/// Gives a [`Machine`] its handles, checks and sampling.
pub struct HostProgram<M: Machine> {
    machine: M,
    sequences: Sequences<Held<M::State>>,
    /// The outputs and the features of each uncollected step.
    finished: VecDeque<(Vec<Output>, Vec<f32>)>,
    features: Vec<f32>,
    feature_width: usize,
    logit_width: usize,
    vocabulary: usize,
    layout: u64,
}

#[derive(Default)]
struct Held<S> {
    state: S,
    last_sample: u32,
}

impl<M: Machine> HostProgram<M> {
    /// Wraps a machine that was compiled from `plan`.
    pub fn new(machine: M, plan: &Plan, limits: &Limits) -> Self {
        Self {
            machine,
            sequences: Sequences::new(plan, limits),
            finished: VecDeque::new(),
            features: Vec::new(),
            feature_width: plan.features().map_or(0, |(value, _)| plan.width(value)),
            logit_width: plan.width(plan.output()),
            vocabulary: plan.vocabulary(),
            layout: plan.state_layout(M::STATE_TAG),
        }
    }
}

impl<M: Machine> Program for HostProgram<M> {
    fn create(&mut self) -> Result<StateId> {
        Ok(self.sequences.insert(Held::default(), 0))
    }

    fn fork(&mut self, state: StateId) -> Result<StateId> {
        let original = self.sequences.get(state)?;
        let copy = Held { state: original.state.state.clone(), last_sample: 0 };
        Ok(self.sequences.insert(copy, original.length))
    }

    fn release(&mut self, state: StateId) {
        self.sequences.remove(state);
    }

    fn length(&self, state: StateId) -> Result<usize> {
        Ok(self.sequences.get(state)?.length)
    }

    fn truncate(&mut self, state: StateId, length: usize) -> Result<()> {
        self.sequences.truncate(state, length, |held| {
            if length == 0 {
                *held = Held::default();
                return Ok(());
            }
            self.machine.truncate(&mut held.state, length)
        })
    }

    fn export(&mut self, state: StateId, sink: &mut dyn Write) -> Result<()> {
        self.sequences.write_header(state, self.layout, sink)?;
        let sequence = self.sequences.get(state)?;
        self.machine.export(&sequence.state.state, sequence.length, sink)
    }

    fn import(&mut self, source: &mut dyn Read) -> Result<StateId> {
        let length = self.sequences.read_header(self.layout, source)?;
        let state = self.machine.import(length, source)?;
        Ok(self.sequences.insert(Held { state, last_sample: 0 }, length))
    }

    fn submit(&mut self, step: &[Entry<'_>]) -> Result<()> {
        self.sequences.check_step(step, self.finished.len())?;
        let tokens = step.iter().map(|entry| {
            Ok(match entry.feed {
                Feed::Tokens(tokens) => tokens.to_vec(),
                Feed::Sampled => vec![self.sequences.get(entry.state)?.state.last_sample],
                Feed::Rows { count, .. } => vec![0; count],
            })
        });
        let tokens = tokens.collect::<Result<Vec<_>>>()?;
        let mut chunks = Vec::with_capacity(step.len());
        for (entry, tokens) in step.iter().zip(&tokens) {
            let sequence = self.sequences.get_mut(entry.state)?;
            chunks.push(Chunk {
                state: std::mem::take(&mut sequence.state.state),
                start: sequence.length,
                tokens,
                rows: if let Feed::Rows { values, .. } = entry.feed { values } else { &[] },
                outputs: entry.want.rows(),
                tentative: entry.tentative,
            });
        }
        let logits = self.machine.run(&mut chunks);
        for (entry, chunk) in step.iter().zip(chunks) {
            self.sequences.get_mut(entry.state)?.state.state = chunk.state;
        }
        let mut rows = logits?.chunks_exact(self.logit_width);
        self.sequences.advance(step);

        let mut outputs = Vec::with_capacity(step.len());
        for entry in step {
            let sequence = self.sequences.get_mut(entry.state)?;
            let wanted = rows.by_ref().take(entry.want.rows());
            outputs.push(match entry.want {
                Want::Nothing => Output::Nothing,
                Want::Logits { .. } => Output::Logits(wanted.collect::<Vec<_>>().concat()),
                Want::Tokens { rows, sampling } => {
                    let positions = sequence.length + 1 - rows..;
                    let tokens: Vec<u32> = wanted
                        .zip(positions)
                        .map(|(row, position)| sampling.sample(row, position))
                        .collect();
                    // A failed draw is reported through the output; feeding it must still be safe.
                    let feedable =
                        tokens.last().filter(|&&token| (token as usize) < self.vocabulary);
                    sequence.state.last_sample = feedable.copied().unwrap_or_default();
                    Output::Tokens(tokens)
                }
            });
        }
        self.finished.push_back((outputs, self.machine.features().into()));
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Output>> {
        let finished = self.finished.pop_front();
        let outputs;
        (outputs, self.features) =
            finished.ok_or_else(|| Error::InvalidStep("there is no step to collect".into()))?;
        Ok(outputs)
    }

    fn features(&self, row: usize) -> &[f32] {
        &self.features[row * self.feature_width..][..self.feature_width]
    }

    fn runs_ahead(&self) -> bool {
        false
    }
}
