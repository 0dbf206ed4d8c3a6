//! Mixtures of experts: tokens are sorted by expert, so that each expert is one product.

use emelex_plan::{Experts, Gating, Op, Router, Value};

use crate::memory::{Buffer, LINE};
use crate::product::{Cores, Finish, Input, Packed, Placement, Product};
use crate::rows::{self, Tokens};
use crate::simd::Simd;

pub struct Mixture {
    router: Router,
    function: Gating,
    experts: Vec<Expert>,
}

struct Expert {
    gate: Option<Packed>,
    up: Packed,
    down: Packed,
}

/// Which tokens go to which experts. A *pick* is one token's use of one expert.
struct Routes {
    /// The token of each pick, sorted by expert.
    tokens: Vec<usize>,
    /// Each used expert and its number of picks.
    used: Vec<(usize, usize)>,
    /// Each token's picks: their places in `tokens`, and their weights.
    picks: Vec<(usize, f32)>,
}

impl Mixture {
    pub fn new(op: &Experts, placement: &mut Placement) -> Self {
        let place = |expert: &emelex_plan::Expert| Expert {
            gate: expert.gate.as_ref().map(|gate| placement.place(gate)),
            up: placement.place(&expert.up),
            down: placement.place(&expert.down),
        };
        Self {
            router: op.router.clone(),
            function: op.function,
            experts: op.experts.iter().map(place).collect(),
        }
    }

    /// The working memory for a step of `tokens` tokens.
    pub fn scratch_bytes(&self, tokens: usize) -> usize {
        let Expert { up, down, .. } = &self.experts[0];
        4 * tokens * self.router.top_k * (3 * up.layout.rows + down.layout.rows) + 4 * LINE
    }

    pub fn run<S: Simd>(
        &self,
        cores: &mut Cores<S>,
        scratch: &mut Buffer,
        input: &[f32],
        logits: &[f32],
        output: &mut [f32],
    ) {
        let routes = self.route(cores, logits);
        let first = &self.experts[0];
        let (picks, inner, width) =
            (routes.tokens.len(), first.up.layout.rows, first.down.layout.rows);
        let mut memory = scratch.carve(self.scratch_bytes(picks / self.router.top_k));
        let (hidden, results) =
            (memory.take::<f32>(picks * inner), memory.take::<f32>(picks * width));

        let from_input = |picks: std::ops::Range<usize>| Input {
            values: input,
            picked: Some(&routes.tokens[picks]),
        };
        if first.gate.as_ref().is_some_and(|gate| gate.layout == first.up.layout) {
            self.project(cores, &routes, from_input, hidden, |expert| {
                (expert.gate(), Finish::Gate(self.function, &expert.up))
            });
        } else {
            let (gates, ups) =
                (memory.take::<f32>(picks * inner), memory.take::<f32>(picks * inner));
            self.project(cores, &routes, from_input, gates, |expert| {
                (expert.gate(), Finish::Store)
            });
            let op = match (self.function, &first.gate) {
                (Gating::Plain(function), None) => Op::Activate { input: Value(0), function },
                (function, _) => {
                    self.project(cores, &routes, from_input, ups, |expert| {
                        (&expert.up, Finish::Store)
                    });
                    Op::Gated { gate: Value(0), up: Value(1), function }
                }
            };
            let (s, operands, tokens) =
                (cores.simd, [&*gates, &*ups], Tokens { positions: &[], turns: &[] });
            cores.pool.for_rows(hidden, inner, |row, output| {
                rows::evaluate(
                    s,
                    &op,
                    &tokens,
                    row,
                    &|value| &operands[value.0][row * inner..][..inner],
                    output,
                );
            });
        }
        let from_hidden = |picks: std::ops::Range<usize>| {
            Input::all(&hidden[picks.start * inner..picks.end * inner])
        };
        self.project(cores, &routes, from_hidden, results, |expert| (&expert.down, Finish::Store));

        let s = cores.simd;
        cores.pool.for_rows(output, width, |token, output| {
            s.run(
                #[inline(always)]
                || {
                    output.fill(0.0);
                    for &(place, weight) in
                        &routes.picks[token * self.router.top_k..][..self.router.top_k]
                    {
                        for (sum, result) in output.iter_mut().zip(&results[place * width..]) {
                            *sum += weight * result;
                        }
                    }
                },
            );
        });
    }

    fn route<S: Simd>(&self, cores: &mut Cores<S>, logits: &[f32]) -> Routes {
        let (count, top_k) = (self.experts.len(), self.router.top_k);
        let mut picks = vec![(0, 0.0); logits.len() / count * top_k];
        let tokens = picks.chunks_mut(16 * top_k).zip(logits.chunks(16 * count));
        cores.pool.for_each(tokens, 16 * logits.len(), |(picks, logits), _| {
            for (picks, logits) in picks.chunks_mut(top_k).zip(logits.chunks(count)) {
                picks.copy_from_slice(&self.router.choose(logits));
            }
        });
        let mut order: Vec<usize> = (0..picks.len()).collect();
        order.sort_by_key(|&pick| picks[pick].0);
        let used = order
            .chunk_by(|&a, &b| picks[a].0 == picks[b].0)
            .map(|run| (picks[run[0]].0, run.len()))
            .collect();
        order.iter().enumerate().for_each(|(place, &pick)| picks[pick].0 = place);
        Routes { tokens: order.iter().map(|pick| pick / top_k).collect(), used, picks }
    }

    /// Runs one projection of every used expert, writing a row of `output` for each pick.
    fn project<'a, S: Simd>(
        &'a self,
        cores: &mut Cores<S>,
        routes: &Routes,
        input: impl Fn(std::ops::Range<usize>) -> Input<'a>,
        mut output: &'a mut [f32],
        projection: impl Fn(&'a Expert) -> (&'a Packed, Finish<'a>),
    ) {
        let mut products = Vec::with_capacity(routes.used.len());
        let mut first = 0;
        for &(expert, count) in &routes.used {
            let own;
            let (weights, finish) = projection(&self.experts[expert]);
            (own, output) = output.split_at_mut(count * weights.layout.rows);
            products.push(Product {
                weights,
                input: input(first..first + count),
                finish,
                output: own,
            });
            first += count;
        }
        cores.project(products);
    }
}

impl Expert {
    /// The projection that the activation is applied to.
    fn gate(&self) -> &Packed {
        self.gate.as_ref().unwrap_or(&self.up)
    }
}
