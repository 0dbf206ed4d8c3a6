//! How long a context fits in a device's memory, worked out before any weight is read.

use emelex_plan::{Backend, Limits, Plan};
use serde::Serialize;

use crate::{Error, Result};

/// A model that cannot hold this many tokens is of no use.
const SHORTEST_CONTEXT: usize = 512;

/// A model's place in a device's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Fit {
    /// The tokens that one sequence may hold.
    pub context_tokens: usize,
    /// The weights as they are stored.
    pub weights_bytes: u64,
    /// The weights and working memory, before there is any state.
    pub residency_bytes: u64,
    /// The state of all sequences at the full context.
    pub state_bytes: u64,
    /// The device's free memory.
    pub available_bytes: u64,
}

impl Fit {
    /// Gives one sequence the longest context that fits, up to `limits.context`.
    pub fn longest(plan: &Plan, backend: &dyn Backend, limits: &Limits) -> Result<Self> {
        let available = backend.available_memory()?;
        let at =
            |context| Self::measure(plan, backend, &Limits { context, ..*limits }, 1, available);
        let whole = at(limits.context);
        if whole.fits() {
            return Ok(whole);
        }
        let mut longest = at(SHORTEST_CONTEXT.min(limits.context)).or_refuse(backend)?;
        let mut too_long = limits.context;
        while too_long - longest.context_tokens > 1 {
            match at(longest.context_tokens.midpoint(too_long)) {
                middle if middle.fits() => longest = middle,
                middle => too_long = middle.context_tokens,
            }
        }
        Ok(longest)
    }

    /// Gives each of `sequences` sequences the whole of `limits.context`, or refuses.
    pub fn exact(
        plan: &Plan,
        backend: &dyn Backend,
        limits: &Limits,
        sequences: usize,
    ) -> Result<Self> {
        Self::measure(plan, backend, limits, sequences, backend.available_memory()?)
            .or_refuse(backend)
    }

    /// The memory that is left for state.
    pub fn state_budget(&self) -> u64 {
        self.available_bytes.saturating_sub(self.residency_bytes)
    }

    pub(crate) fn needed_bytes(&self) -> u64 {
        self.residency_bytes.saturating_add(self.state_bytes)
    }

    fn measure(
        plan: &Plan,
        backend: &dyn Backend,
        limits: &Limits,
        sequences: usize,
        available_bytes: u64,
    ) -> Self {
        let footprint = plan.footprint();
        Self {
            context_tokens: limits.context,
            weights_bytes: footprint.weights,
            residency_bytes: backend.resident_bytes(plan, limits),
            state_bytes: footprint.state(limits.context).saturating_mul(sequences as u64),
            available_bytes,
        }
    }

    fn fits(&self) -> bool {
        self.needed_bytes() <= self.available_bytes
    }

    fn or_refuse(self, backend: &dyn Backend) -> Result<Self> {
        if self.fits() {
            Ok(self)
        } else {
            Err(Error::DoesNotFit { fit: self, device: backend.describe() })
        }
    }
}

#[cfg(test)]
mod tests {
    use emelex_architectures::Model;
    use emelex_plan::Program;

    use super::*;

    const RESIDENT: u64 = 1 << 30;
    /// 16-bit keys and values, for 28 layers of 8 heads of 128.
    const TOKEN: u64 = 2 * 2 * 28 * 8 * 128;
    const LIMITS: Limits =
        Limits { step_tokens: 512, step_outputs: 1, context: 40_960, paranoid: false };

    struct Memory(u64);

    impl Backend for Memory {
        fn describe(&self) -> String {
            "the card".into()
        }

        fn available_memory(&self) -> emelex_plan::Result<u64> {
            Ok(self.0)
        }

        fn resident_bytes(&self, _: &Plan, _: &Limits) -> u64 {
            RESIDENT
        }

        fn compile(&self, _: &Plan, _: &Limits) -> emelex_plan::Result<Box<dyn Program>> {
            unreachable!("fitting must not read a weight")
        }
    }

    #[test]
    fn the_context_is_the_longest_that_fits() {
        let plan = Model::shape("qwen3-0.6b", 4).unwrap().plan;
        for (room, context) in
            [(512, 512), (513, 513), (12_345, 12_345), (40_959, 40_959), (1 << 20, 40_960)]
        {
            let memory = Memory(RESIDENT + (room + 1) * TOKEN - 1);
            assert_eq!(Fit::longest(&plan, &memory, &LIMITS).unwrap().context_tokens, context);
        }
    }

    #[test]
    fn a_refusal_gives_the_sizes_and_the_way_out_that_would_help() {
        let plan = Model::shape("qwen3-0.6b", 4).unwrap().plan;
        let no_weights =
            Fit::longest(&plan, &Memory(RESIDENT / 2), &LIMITS).unwrap_err().to_string();
        assert!(
            no_weights.contains("1.1 GB for weights")
                && no_weights.contains("the card has 536.9 MB free"),
            "{no_weights}"
        );
        assert!(no_weights.contains("fewer bits"));

        let one_sequence = Memory(RESIDENT + 40_960 * TOKEN);
        assert!(Fit::exact(&plan, &one_sequence, &LIMITS, 1).is_ok());
        assert!(
            Fit::exact(&plan, &one_sequence, &LIMITS, 2)
                .unwrap_err()
                .to_string()
                .contains("shorter context")
        );
    }
}
