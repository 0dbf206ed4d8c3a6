//! Decides who runs and what goes into a step. It knows only counts.

use emelex_plan::Limits;

/// What one sequence could feed now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Demand {
    pub tokens: usize,
    /// The guessed tokens that may follow, each with a row of its own.
    pub draft: usize,
    pub outputs: Outputs,
    pub is_decoding: bool,
}

/// Which of a demand's tokens need a row of logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outputs {
    None,
    Last,
    Each,
}

/// One sequence's share of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    /// The index of its demand.
    pub index: usize,
    /// The draft included.
    pub tokens: usize,
    pub draft: usize,
    pub rows: usize,
}

/// Fills a step: decodes first, so that no prompt stalls a reply, then prompts, oldest first.
/// Drafts share what is left.
pub(crate) fn schedule(demands: &[Option<Demand>], limits: &Limits) -> Vec<Grant> {
    let mut queue: Vec<_> = demands
        .iter()
        .enumerate()
        .filter_map(|(index, demand)| Some((index, (*demand)?)))
        .collect();
    queue.sort_by_key(|(_, demand)| !demand.is_decoding);
    let (mut free_tokens, mut free_rows) = (limits.step_tokens, limits.step_outputs);
    let grants = queue.into_iter().filter_map(|(index, demand)| {
        let tokens = demand.tokens.min(free_tokens);
        let (tokens, rows) = match demand.outputs {
            Outputs::Each => (tokens.min(free_rows), tokens.min(free_rows)),
            Outputs::Last if tokens == demand.tokens && free_rows > 0 => (tokens, 1),
            Outputs::Last => (tokens.min(demand.tokens - 1), 0),
            Outputs::None => (tokens, 0),
        };
        free_tokens -= tokens;
        free_rows -= rows;
        (tokens > 0).then_some(Grant { index, tokens, draft: 0, rows })
    });
    let mut grants: Vec<Grant> = grants.collect();
    let wish = |grant: &Grant| demands[grant.index].map_or(0, |demand| demand.draft);
    let mut drafting: Vec<&mut Grant> = grants.iter_mut().filter(|grant| wish(grant) > 0).collect();
    drafting.sort_by_key(|grant| wish(grant));
    let mut free = free_tokens.min(free_rows);
    for (left, grant) in (1..=drafting.len()).rev().zip(drafting) {
        grant.draft = wish(grant).min(free.div_ceil(left));
        grant.tokens += grant.draft;
        grant.rows += grant.draft;
        free -= grant.draft;
    }
    grants
}

/// Whether one more sequence may run beside those that have reserved `running` bytes.
///
/// All that run fit in one step, so none ever waits for another.
pub(crate) fn admits(running: &[u64], bytes: u64, budget: u64, limits: &Limits) -> bool {
    running.len() < limits.step_outputs.min(limits.step_tokens)
        && running.iter().fold(bytes, |sum, &held| sum.saturating_add(held)) <= budget
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits(step_tokens: usize, step_outputs: usize) -> Limits {
        Limits { step_tokens, step_outputs, context: 1000, paranoid: false }
    }

    #[test]
    fn decodes_go_first_and_the_oldest_prompt_takes_the_rest() {
        let prompt =
            Some(Demand { tokens: 100, draft: 0, outputs: Outputs::Last, is_decoding: false });
        let decode =
            Some(Demand { tokens: 1, draft: 0, outputs: Outputs::Last, is_decoding: true });
        let grants = schedule(&[prompt, None, prompt, decode], &limits(16, 4));
        assert_eq!(
            grants,
            [
                Grant { index: 3, tokens: 1, draft: 0, rows: 1 },
                Grant { index: 0, tokens: 15, draft: 0, rows: 0 }
            ]
        );
    }

    #[test]
    fn drafts_share_the_rows_that_are_left() {
        let drafting =
            |draft| Some(Demand { tokens: 1, draft, outputs: Outputs::Last, is_decoding: true });
        let grants = schedule(&[30, 0, 2, 30].map(drafting), &limits(64, 16));
        let shares: Vec<_> =
            grants.iter().map(|grant| (grant.tokens, grant.draft, grant.rows)).collect();
        assert_eq!(shares, [(6, 5, 6), (1, 0, 1), (3, 2, 3), (6, 5, 6)]);
    }

    #[test]
    fn every_demand_is_met_within_the_limits() {
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..500 {
            let limits = limits(rng.usize(1..20), rng.usize(1..6));
            let kinds = [Outputs::None, Outputs::Last, Outputs::Each];
            let demand = |_| {
                Some(Demand {
                    tokens: rng.usize(1..40),
                    draft: 0,
                    outputs: kinds[rng.usize(..3)],
                    is_decoding: rng.bool(),
                })
            };
            let mut demands: Vec<_> = (0..6).map(demand).collect();
            while demands.iter().any(Option::is_some) {
                let grants = schedule(&demands, &limits);
                assert!(
                    (1..=limits.step_tokens)
                        .contains(&grants.iter().map(|grant| grant.tokens).sum())
                );
                assert!(
                    grants.iter().map(|grant| grant.rows).sum::<usize>() <= limits.step_outputs
                );
                for grant in grants {
                    let demand = demands[grant.index].unwrap();
                    let tokens = demand.tokens - grant.tokens;
                    let rows = match demand.outputs {
                        Outputs::None => 0,
                        Outputs::Last => usize::from(tokens == 0),
                        Outputs::Each => grant.tokens,
                    };
                    assert_eq!(grant.rows, rows);
                    demands[grant.index] = (tokens > 0).then_some(Demand { tokens, ..demand });
                }
            }
        }
    }

    #[test]
    fn admission_respects_the_budget_and_the_rows_of_a_step() {
        assert!(admits(&[40, 30], 30, 100, &limits(16, 3)));
        assert!(!admits(&[40, 30], 31, 100, &limits(16, 3)));
        assert!(!admits(&[1, 1], 1, 100, &limits(16, 2)));
    }
}
