//! Turns a plan's nodes into fused steps, and gives their values places in memory.

use std::sync::Arc;

use emelex_plan::{Attention, Gating, Matrix, Op, Plan, Rope, Value};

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
    /// Projections of the first input, one for each output.
    Project(Vec<(Packed, Fused)>),
    /// A row operation, and for a rotation the number of its rope.
    Row(Op, Option<usize>),
    Attend(Attention),
    /// The recurrence of this number.
    Recur(usize),
    Mix(Mixture),
}

/// The operation that a projection absorbed.
pub enum Fused {
    Nothing,
    Add(Value),
    Gate(Gating, Packed),
}

/// A plan as the CPU runs it. No weight has been read yet.
#[derive(Default)]
pub struct Schedule {
    pub steps: Vec<Step>,
    /// The first step that only the wanted rows need.
    pub tail_start: usize,
    /// The values that are made before the tail and read in it or returned.
    pub carried: Vec<Value>,
    pub tables: Vec<Matrix>,
    pub ropes: Vec<Arc<Rope>>,
    /// Each recurrence and the width of its output.
    pub recurrences: Vec<(Recurrence, usize)>,
    /// The slot of each value. Values of one width share a slot when their lives do not overlap.
    pub slot_of: Vec<usize>,
    pub slots: Vec<Slot>,
}

#[derive(Clone, Copy)]
pub struct Slot {
    pub width: usize,
    /// Whether it only ever holds wanted rows.
    pub tail_only: bool,
}

impl Schedule {
    pub fn new(plan: &Plan, placement: &mut Placement) -> Self {
        let mut readers = vec![0; plan.nodes().len()];
        plan.nodes()
            .iter()
            .flat_map(|node| node.op.inputs())
            .for_each(|input| readers[input.0] += 1);
        let mut schedule = Self::default();
        let (mut index, tail_start) = (0, plan.tail_start());
        while index < plan.nodes().len() {
            index += match &plan.nodes()[index].op {
                Op::Linear { .. } => schedule.push_projection(plan, index, &readers, placement),
                _ => schedule.push_single(plan, index, placement),
            };
            if index == tail_start {
                schedule.tail_start = schedule.steps.len();
            }
        }
        schedule.assign_slots(plan);
        schedule
    }

    /// Adds the projection at `index` with what it can absorb, and returns the nodes used up.
    fn push_projection(
        &mut self,
        plan: &Plan,
        index: usize,
        readers: &[usize],
        placement: &mut Placement,
    ) -> usize {
        let op = |offset: usize| plan.nodes().get(index + offset).map(|node| &node.op);
        let Some(Op::Linear { input, linear }) = op(0) else {
            unreachable!("the caller matched a projection")
        };
        let (own, next) = (Value(index), Value(index + 1));
        let weights = placement.place(linear);
        let (fused, nodes) = match (op(1), op(2)) {
            (
                Some(Op::Linear { input: second_input, linear: second }),
                Some(&Op::Gated { gate, up, function }),
            ) if (gate, up, second_input) == (own, next, input)
                && readers[index..=index + 1] == [1, 1]
                && second.weight.format() == linear.weight.format() =>
            {
                (Fused::Gate(function, placement.place(second)), 3)
            }
            (Some(&Op::Add { left, right }), _)
                if readers[index] == 1 && (left == own || right == own) =>
            {
                (Fused::Add(left.min(right)), 2)
            }
            _ => (Fused::Nothing, 1),
        };
        let output = Value(index + nodes - 1);
        match (self.steps.last_mut(), fused) {
            (
                Some(Step { action: Action::Project(siblings), inputs, outputs }),
                fused @ (Fused::Nothing | Fused::Gate(..)),
            ) if inputs[0] == *input => {
                siblings.push((weights, fused));
                outputs.push(output);
            }
            (_, fused) => {
                let inputs = if let Fused::Add(addend) = fused {
                    vec![*input, addend]
                } else {
                    vec![*input]
                };
                self.steps.push(Step {
                    action: Action::Project(vec![(weights, fused)]),
                    inputs,
                    outputs: vec![output],
                });
            }
        }
        nodes
    }

    fn push_single(&mut self, plan: &Plan, index: usize, placement: &mut Placement) -> usize {
        let node = &plan.nodes()[index];
        let action = match (&node.op, Recurrence::of(&node.op)) {
            (_, Some(recurrence)) => {
                self.recurrences.push((recurrence, node.width));
                Action::Recur(self.recurrences.len() - 1)
            }
            (Op::Embed { table }, _) => {
                self.tables.push(table.clone());
                Action::Embed(self.tables.len() - 1)
            }
            (Op::Attention(op), _) => Action::Attend(op.clone()),
            (Op::Experts(op), _) => Action::Mix(Mixture::new(op, placement)),
            (Op::Rope { rope, .. }, _) => {
                if !self.ropes.contains(rope) {
                    self.ropes.push(Arc::clone(rope));
                }
                Action::Row(node.op.clone(), self.ropes.iter().position(|known| known == rope))
            }
            (op, _) => Action::Row(op.clone(), None),
        };
        self.steps.push(Step { action, inputs: node.op.inputs(), outputs: vec![Value(index)] });
        1
    }

    fn assign_slots(&mut self, plan: &Plan) {
        let mut last_use = vec![0; plan.nodes().len()];
        for (index, step) in self.steps.iter().enumerate() {
            step.inputs.iter().chain(&step.outputs).for_each(|value| last_use[value.0] = index);
        }
        last_use[plan.output().0] = usize::MAX;
        self.slot_of = vec![usize::MAX; plan.nodes().len()];
        let mut busy_until: Vec<usize> = Vec::new();
        for (index, step) in self.steps.iter().enumerate() {
            for &value in &step.outputs {
                let width = plan.width(value);
                let free = (0..self.slots.len())
                    .find(|&slot| self.slots[slot].width == width && busy_until[slot] < index);
                let slot = free.unwrap_or_else(|| {
                    self.slots.push(Slot { width, tail_only: index >= self.tail_start });
                    busy_until.push(0);
                    self.slots.len() - 1
                });
                (self.slot_of[value.0], busy_until[slot]) = (slot, last_use[value.0]);
                if index < self.tail_start && last_use[value.0] >= self.tail_start {
                    self.carried.push(value);
                }
            }
        }
    }
}
