//! What an engine knows about its program.

use std::io;
use std::path::{Path, PathBuf};

use emelex_plan::{Footprint, Limits, Op, Plan};

/// What one more token adds to a step that reads the weights anyway, as measured on processors.
const TOKEN_COST: f32 = 0.07;

/// The facts and budgets that an engine schedules by.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The limits that the program was compiled for.
    pub limits: Limits,
    /// The bytes that all sequences, running and cached, may hold.
    pub state_budget: u64,
    /// Whether finished sequences are kept, so that a prompt that extends one skips its tokens.
    pub prompt_cache: bool,
    /// The most sequences kept. Each turn of a chat may leave one, which would fill any budget.
    pub cache_entries: usize,
    /// Where kept sequences outlast the process.
    pub disk: Option<DiskCache>,
    /// Whether tokens are guessed from repeated text, and checked several in a step.
    pub speculation: bool,
    /// The most requests that may wait to start.
    pub queue: usize,
    /// What a drafted token costs, where a step of one token costs 1.
    pub(crate) draft_cost: f32,
    pub(crate) footprint: Footprint,
    pub(crate) vocabulary: usize,
    pub(crate) rewinds_freely: bool,
}

/// The part of the prompt cache that is on disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiskCache {
    /// It is created if need be. Models and processes may share it.
    pub folder: PathBuf,
    /// Names the weights and the arithmetic. A state is only used under the key that it was saved with.
    pub key: String,
    /// The most that the folder's states may take. By default, the lesser of 10 GB and a tenth of the
    /// free disk.
    pub bytes: Option<u64>,
}

impl DiskCache {
    /// Deletes from `folder` what the requests of a [`conversation`](crate::Options::conversation)
    /// have left, for every model, and keeps running engines from saving it again.
    pub fn forget(folder: &Path, conversation: &str) -> io::Result<()> {
        crate::cache::forget(folder, conversation)
    }
}

impl Settings {
    /// Settings for a program compiled from `plan`, with speculation and a prompt cache in memory.
    pub fn new(plan: &Plan, limits: Limits, state_budget: u64) -> Self {
        Self {
            limits,
            state_budget,
            prompt_cache: true,
            cache_entries: 32,
            disk: None,
            speculation: true,
            queue: 256,
            draft_cost: TOKEN_COST + (0.8 - TOKEN_COST) * routed_share(plan),
            footprint: plan.footprint(),
            vocabulary: plan.vocabulary(),
            rewinds_freely: plan.rewinds_freely(),
        }
    }

    /// The longest sequence that both the limits and the budget allow.
    pub fn context(&self) -> usize {
        let (mut fits, mut most) = (0, self.limits.context);
        while fits < most {
            let middle = fits + (most - fits).div_ceil(2);
            if self.footprint.state(middle) <= self.state_budget {
                fits = middle;
            } else {
                most = middle - 1;
            }
        }
        fits
    }
}

/// The share of a token's weights that lies in routed experts, which the next token mostly does not share.
fn routed_share(plan: &Plan) -> f32 {
    let routed = plan.nodes().iter().map(|node| match &node.op {
        Op::Experts(op) => {
            let all: u64 = node.op.matrices().iter().map(|matrix| matrix.bytes()).sum();
            all * op.router.top_k as u64 / op.experts.len() as u64
        }
        _ => 0,
    });
    routed.sum::<u64>() as f32 / plan.footprint().weights_per_token.max(1) as f32
}
