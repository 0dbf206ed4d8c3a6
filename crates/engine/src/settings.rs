//! What an engine knows about its program.

use emelex_plan::{Footprint, Limits, Plan};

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
    pub(crate) footprint: Footprint,
    pub(crate) vocabulary: usize,
    pub(crate) rewinds_freely: bool,
}

impl Settings {
    /// Settings for a program compiled from `plan`, with the prompt cache on.
    pub fn new(plan: &Plan, limits: Limits, state_budget: u64) -> Self {
        Self {
            limits,
            state_budget,
            prompt_cache: true,
            cache_entries: 16,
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
