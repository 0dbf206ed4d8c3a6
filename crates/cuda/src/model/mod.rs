//! Turns a plan into commands for the device. Nothing here needs a card.

mod arena;
mod attention;
mod experts;
mod fusion;
mod group;
mod product;
mod recurrent;
mod rows;

use std::collections::HashSet;

pub use arena::Arena;
use emelex_plan::lowering::{PAGE, Slots, Stage, Work};
use emelex_plan::{Features, Limits, Op, Plan, Result, Sampling, Value, Want};
use fusion::Fusion;

use crate::abi::{Guard, KeepRows, Ptr, SAMPLE_RUN, Sample, Tensor};
use crate::batch::{Batch, Part, Shape, describe};
use crate::kernel::{self, Command, Hardware, Kernel, Launch};

/// Appends the commands of one stage for a batch.
type Step = Box<dyn Fn(&Batch, &mut Vec<Command>) + Send>;

/// What a sequence's state is made of.
#[derive(Clone, Default)]
pub struct StateLayout {
    /// Caches of one window share a table, whose pages hold them all: its window and its page's bytes.
    pub tables: Vec<(Option<usize>, usize)>,
    pub recurrent_floats: usize,
}

pub struct Model {
    body: Vec<Step>,
    tail: Vec<Step>,
    carried: Vec<Tensor>,
    /// Every slot and its rows.
    slots: Vec<(Tensor, usize)>,
    sample: Sample,
    pub logits: Tensor,
    /// Where the host puts the rows that a step is fed.
    pub input: Tensor,
    pub features: Option<(Tensor, Features)>,
    pub state: StateLayout,
    limits: Limits,
}

/// What the steps are built from.
struct Builder<'a> {
    plan: &'a Plan,
    limits: &'a Limits,
    hardware: Hardware,
    fusion: &'a Fusion<'a>,
    arena: &'a mut Arena,
    slots: Slots<bool>,
    tensors: Vec<Tensor>,
    input: Tensor,
    state: StateLayout,
    /// Each cache's table, and its offset in that table's pages.
    cache_places: Vec<(usize, usize)>,
    /// The most rows of the stage being built.
    max_rows: usize,
}

impl Builder<'_> {
    fn tensor(&self, value: Value) -> Tensor {
        self.tensors[self.slots.of(value)]
    }

    fn step(&mut self, index: usize) -> Result<Step> {
        let (earlier, [stage, later @ ..]) = self.fusion.stages.list.split_at(index) else {
            unreachable!("the index is a stage's")
        };
        match &stage.work {
            Work::Project(projections) => {
                let follows_attention =
                    matches!(earlier, [.., Stage { work: Work::Single(Op::Attention(_)), .. }]);
                let next = later.iter().find_map(|stage| match &stage.work {
                    Work::Project(projections) => projections.first(),
                    Work::Single(_) => None,
                });
                product::project(self, stage, projections, next.filter(|_| follows_attention))
            }
            Work::Single(Op::Attention(op)) => attention::attend(self, stage, op),
            Work::Single(Op::Experts(op)) => experts::mix(self, stage, op),
            Work::Single(op) if op.recurrent_len() > 0 => recurrent::recur(self, stage, op),
            Work::Single(op) => Ok(rows::transform(self, stage, op)),
        }
    }
}

impl Model {
    pub fn new(
        plan: &Plan,
        limits: &Limits,
        hardware: Hardware,
        arena: &mut Arena,
    ) -> Result<Self> {
        let fusion = Fusion::new(plan);
        let slots = Slots::new(plan, &fusion.stages, limits, |value| fusion.is_bf16[value.0]);
        let tensors =
            slots.list.iter().map(|slot| arena.tensor(slot.rows, slot.width, slot.kind)).collect();
        let input = arena.tensor(limits.step_tokens, plan.input_width().unwrap_or(0), false);
        let mut state = StateLayout::default();
        let cache_places = plan.caches().iter().map(|cache| {
            let table =
                state.tables.iter().position(|(window, _)| *window == cache.window).unwrap_or_else(
                    || {
                        state.tables.push((cache.window, 0));
                        state.tables.len() - 1
                    },
                );
            let offset = state.tables[table].1;
            state.tables[table].1 +=
                cache.heads * 2 * PAGE * attention::padded(cache.head_dim) * size_of::<u16>();
            (table, offset)
        });
        let cache_places = cache_places.collect();
        let mut builder = Builder {
            plan,
            limits,
            hardware,
            fusion: &fusion,
            arena,
            slots,
            tensors,
            input,
            state,
            cache_places,
            max_rows: limits.step_tokens,
        };

        let (tail_start, end) = (fusion.stages.tail_start, fusion.stages.list.len());
        let body = (0..tail_start).map(|index| builder.step(index)).collect::<Result<_>>()?;
        builder.max_rows = limits.step_outputs.min(limits.step_tokens);
        let tail = (tail_start..end).map(|index| builder.step(index)).collect::<Result<_>>()?;

        let logits = builder.tensor(plan.output());
        let runs = (logits.width as usize).div_ceil(SAMPLE_RUN as usize);
        let summaries = builder.arena.scratch("summaries", runs * builder.max_rows);
        Ok(Self {
            body,
            tail,
            carried: builder.slots.carried.iter().map(|&value| builder.tensor(value)).collect(),
            slots: builder
                .tensors
                .iter()
                .zip(&builder.slots.list)
                .map(|(tensor, slot)| (*tensor, slot.rows))
                .collect(),
            sample: Sample { logits, draws: Ptr::NULL, summaries, runs: runs as i32 },
            logits,
            input,
            features: plan.features().map(|(value, rows)| (builder.tensor(value), rows)),
            state: builder.state,
            limits: *limits,
        })
    }

    /// The commands of a step. A paranoid one sets `overrun` if a kernel writes where it should not.
    pub fn commands(&self, shape: &Shape, overrun: Ptr<u32>) -> Vec<Command> {
        let (mut commands, rows, wanted) = (Vec::new(), shape.body.rows.len, shape.tail.rows.len);
        let guards = |overrun| {
            let slots = self.slots.iter().filter(|_| self.limits.paranoid);
            slots.map(move |&(tensor, all)| {
                kernel::GUARD
                    .plain()
                    .over(tensor, all, 256, 1, Guard { tensor, overrun, used: rows as i32 })
                    .into()
            })
        };
        commands.extend(guards(Ptr::NULL));
        self.body.iter().for_each(|step| step(&shape.body, &mut commands));
        if (1..rows).contains(&wanted) {
            let keep = |&tensor| {
                kernel::KEEP_ROWS
                    .plain()
                    .over(
                        tensor,
                        1,
                        256,
                        4,
                        KeepRows { tensor, kept: shape.kept.start, count: wanted as i32 },
                    )
                    .into()
            };
            commands.extend(self.carried.iter().map(keep));
        }
        if wanted > 0 {
            self.tail.iter().for_each(|step| step(&shape.tail, &mut commands));
        }
        if shape.draws.len > 0 {
            let (args, draws) =
                (Sample { draws: shape.draws.start, ..self.sample }, shape.draws.len);
            commands.push(
                kernel::SAMPLE_RUNS
                    .plain()
                    .launch([(args.runs as usize).div_ceil(8), draws, 1], [256, 1, 1], args)
                    .into(),
            );
            commands.push(kernel::SAMPLE.plain().launch([draws, 1, 1], [1024, 1, 1], args).into());
        }
        commands.extend(guards(overrun));
        commands
    }

    /// The launches of steps of the usual sizes, with no memory behind them.
    pub fn usual_launches(&self) -> impl Iterator<Item = Launch> {
        let most = self.limits.step_tokens;
        // Every count of tiles that is not left to cuBLASLt has a tiling of its own.
        let sizes = [1, 2, 4, 8, 16, 32].into_iter().chain((64..=1280).step_by(64));
        let sizes = sizes.take_while(move |&size| size < most).chain([most]);
        let steps = sizes.flat_map(|size| {
            let deepest = self.limits.context.saturating_sub(size);
            [(size, 1, 0), (size, size.min(self.limits.step_outputs), deepest)]
        });
        let commands = steps.flat_map(|(size, rows, start)| {
            let (want, tokens) =
                (Want::Tokens { rows, sampling: Sampling::GREEDY }, &vec![0; size]);
            let part = Part {
                start,
                tokens,
                fed_from: Ptr::NULL,
                want,
                next: Ptr::NULL,
                tables: Vec::new(),
                state: Ptr::NULL,
                kept_states: Vec::new(),
            };
            self.commands(&describe(&[part], Ptr::NULL, Ptr::NULL).1, Ptr::NULL)
        });
        commands.filter_map(|command| match command {
            Command::Launch(launch) => Some(launch),
            Command::Gemm(_) => None,
        })
    }
}

/// The distinct kernels that the models usually launch.
pub fn usual_kernels(models: &[Model]) -> Vec<Kernel> {
    let mut known = HashSet::new();
    let kernels = models.iter().flat_map(Model::usual_launches).map(|launch| launch.kernel);
    kernels.filter(|kernel| known.insert(kernel.key())).collect()
}
