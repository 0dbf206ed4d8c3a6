//! Turns a plan's stages into steps, and gives their weights places in memory.

use std::sync::Arc;

use emelex_plan::lowering::{Finish, Projection, Slots, Stages, Work};
use emelex_plan::{Attention, Limits, Matrix, Op, Plan, Rope, Value};

use crate::experts::Mixture;
use crate::product::{Packed, Placement};
use crate::recurrent::Recurrence;

pub struct Step {
    pub action: Action,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
}

pub enum Action {
    /// Looks rows up in the table of this number.
    Embed(usize),
    /// Takes the rows that are fed.
    Input,
    /// Projections of the first input, one for each output.
    Project(Vec<(Packed, Finish<Packed, Value>)>),
    /// A row operation, and for a rotation the number of its rope.
    Row(Op, Option<usize>),
    Attend(Attention),
    /// The recurrence of this number.
    Recur(usize),
    Mix(Mixture),
}

/// A plan as the CPU runs it. No weight has been read yet.
pub struct Schedule {
    pub steps: Vec<Step>,
    /// The first step that only the wanted rows need.
    pub tail_start: usize,
    pub slots: Slots<()>,
    pub tables: Vec<Matrix>,
    pub ropes: Vec<Arc<Rope>>,
    /// Each recurrence and the width of its output.
    pub recurrences: Vec<(Recurrence, usize)>,
}

impl Schedule {
    pub fn new(plan: &Plan, limits: &Limits, placement: &mut Placement) -> Self {
        let stages = Stages::new(plan);
        let mut schedule = Self {
            steps: Vec::new(),
            tail_start: stages.tail_start,
            slots: Slots::new(plan, &stages, limits, |_| ()),
            tables: Vec::new(),
            ropes: Vec::new(),
            recurrences: Vec::new(),
        };
        for stage in stages.list {
            let action = match stage.work {
                Work::Single(op) => schedule.single(op, plan.width(stage.outputs[0]), placement),
                Work::Project(projections) => {
                    let place = |Projection { linear, finish }| {
                        (
                            placement.place(linear),
                            finish.map(|up| placement.place(up), |addend| *addend),
                        )
                    };
                    Action::Project(projections.into_iter().map(place).collect())
                }
            };
            schedule.steps.push(Step { action, inputs: stage.inputs, outputs: stage.outputs });
        }
        schedule
    }

    fn single(&mut self, op: &Op, width: usize, placement: &mut Placement) -> Action {
        if let Some(recurrence) = Recurrence::of(op) {
            self.recurrences.push((recurrence, width));
            return Action::Recur(self.recurrences.len() - 1);
        }
        match op {
            Op::Embed { table } => {
                self.tables.push(table.clone());
                Action::Embed(self.tables.len() - 1)
            }
            Op::Input { .. } => Action::Input,
            Op::Attention(op) => Action::Attend(op.clone()),
            Op::Experts(op) => Action::Mix(Mixture::new(op, placement)),
            Op::Rope { rope, .. } => {
                if !self.ropes.contains(rope) {
                    self.ropes.push(Arc::clone(rope));
                }
                Action::Row(op.clone(), self.ropes.iter().position(|known| known == rope))
            }
            _ => Action::Row(op.clone(), None),
        }
    }
}
