//! The contract between the engine and a kind of hardware.

use std::io::{Read, Write};

use crate::{Plan, Result, Sampling};

/// One kind of hardware.
pub trait Backend: Send + Sync {
    /// The device and code path in a few words, such as `cpu (avx2, 8 threads)`.
    fn describe(&self) -> String;

    /// The bytes that are free for weights and state right now.
    fn available_memory(&self) -> Result<u64>;

    /// The bytes that a program for `plan` would hold before it has any state.
    fn resident_bytes(&self, plan: &Plan, limits: &Limits) -> u64;

    /// Reads the weights and prepares the plan to run.
    fn compile(&self, plan: &Plan, limits: &Limits) -> Result<Box<dyn Program>>;
}

/// The largest work that a program must be ready for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Tokens in one step, over all its entries.
    pub step_tokens: usize,
    /// Rows of logits in one step, sampled or returned.
    pub step_outputs: usize,
    /// Tokens in one sequence.
    pub context: usize,
    /// Fills working memory with NaN before each step and checks its guards after. Slow.
    pub paranoid: bool,
}

/// A handle to the state of one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StateId(pub u64);

/// One sequence's share of a step.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    /// The sequence. It appears once in a step.
    pub state: StateId,
    /// What to append to it.
    pub feed: Feed<'a>,
    /// What to give back.
    pub want: Want,
    /// Keeps what [`Program::truncate`] needs to undo any part of this entry, as drafts require.
    pub tentative: bool,
}

/// The tokens that an entry appends.
#[derive(Clone, Copy, Debug)]
pub enum Feed<'a> {
    /// One or more known tokens.
    Tokens(&'a [u32]),
    /// The last token sampled for this state, whose step need not have been collected yet.
    Sampled,
    /// The input of `count` tokens, one row after the other, for a plan with an [`Op::Input`](crate::Op::Input).
    #[expect(missing_docs, reason = "the variant's comment explains the fields")]
    Rows { count: usize, values: &'a [f32] },
}

/// What an entry gives back, for its last `rows` tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "the enum's comment explains the fields")]
pub enum Want {
    /// Nothing: the entry is a piece of a prompt.
    Nothing,
    /// The logits.
    Logits { rows: usize },
    /// A token drawn from each row, at the position that the drawn token would take.
    Tokens { rows: usize, sampling: Sampling },
}

impl Want {
    /// How many of the entry's last tokens need logits.
    pub fn rows(&self) -> usize {
        match self {
            Self::Nothing => 0,
            Self::Logits { rows } | Self::Tokens { rows, .. } => *rows,
        }
    }
}

/// The answer to an entry's [`Want`].
#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    /// Nothing was wanted.
    Nothing,
    /// The rows of logits, one after the other.
    Logits(Vec<f32>),
    /// One token for each row.
    Tokens(Vec<u32>),
}

/// A compiled plan, and the states of the sequences that run on it.
///
/// Calls take effect in the order in which they are made, whether or not earlier steps have been
/// collected. A call that fails with anything but [`Error::Device`](crate::Error::Device) changes
/// no state.
pub trait Program: Send {
    /// Starts an empty sequence.
    fn create(&mut self) -> Result<StateId>;

    /// Copies a sequence, sharing what it can. A snapshot is a fork that is never stepped.
    fn fork(&mut self, state: StateId) -> Result<StateId>;

    /// Frees a sequence.
    fn release(&mut self, state: StateId);

    /// The tokens that a sequence holds.
    fn length(&self, state: StateId) -> Result<usize>;

    /// Forgets the tokens from `length` on.
    ///
    /// This works for every length if the plan [rewinds freely](Plan::rewinds_freely), and once for
    /// every length within the state's last entry if that was tentative. Otherwise it may fail with
    /// [`Error::CannotRewind`](crate::Error::CannotRewind).
    fn truncate(&mut self, state: StateId, length: usize) -> Result<()>;

    /// Writes a sequence in a form that the same backend can import for the same plan.
    fn export(&mut self, state: StateId, sink: &mut dyn Write) -> Result<()>;

    /// Reads a sequence that [`Program::export`] wrote.
    fn import(&mut self, source: &mut dyn Read) -> Result<StateId>;

    /// Queues a step within the program's [`Limits`]. At most two may be uncollected.
    fn submit(&mut self, step: &[Entry<'_>]) -> Result<()>;

    /// Waits for the oldest uncollected step, and returns one output for each of its entries.
    fn collect(&mut self) -> Result<Vec<Output>>;

    /// One row of the [features](Plan::features) of the step that was collected last, counted
    /// through its entries. It can be read until the next step is submitted.
    fn features(&self, row: usize) -> &[f32];

    /// Whether [`Program::submit`] returns before the work is done, so that queueing ahead pays.
    fn runs_ahead(&self) -> bool;
}
