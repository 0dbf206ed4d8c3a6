//! Groups a plan's nodes into what one kernel can do.

use crate::{Gating, Linear, Op, Plan, Value};

/// A plan with its projections fused.
#[derive(Debug)]
pub struct Stages<'a> {
    /// The stages, in running order.
    pub list: Vec<Stage<'a>>,
    /// The first stage that only the wanted rows need. See [`Plan::tail_start`].
    pub tail_start: usize,
    /// How many times the plan reads each value.
    pub readers: Vec<usize>,
}

/// Work, and the values that it reads and writes.
#[derive(Debug)]
pub struct Stage<'a> {
    /// What to compute.
    pub work: Work<'a>,
    /// All that it reads.
    pub inputs: Vec<Value>,
    /// All that it writes.
    pub outputs: Vec<Value>,
}

/// What a [`Stage`] computes.
#[derive(Debug)]
pub enum Work<'a> {
    /// Projections of the first input, one for each output.
    Project(Vec<Projection<'a>>),
    /// Any other operation.
    Single(&'a Op),
}

/// A projection and what it absorbed.
#[derive(Clone, Copy, Debug)]
pub struct Projection<'a> {
    /// The weights.
    pub linear: &'a Linear,
    /// What happens to the product.
    pub finish: Finish<&'a Linear, Value>,
}

/// What becomes of a product before it is stored. `W` stands for weights and `V` for a value.
#[derive(Clone, Copy, Debug)]
pub enum Finish<W, V> {
    /// Nothing.
    Store,
    /// It is added to this value.
    Add(V),
    /// It gates a second product of the same input, whose matrix has the same shape and format.
    Gate(Gating, W),
}

impl<W, V> Finish<W, V> {
    /// The same finish in other terms.
    pub fn map<'a, X, Y>(
        &'a self,
        weights: impl FnOnce(&'a W) -> X,
        value: impl FnOnce(&'a V) -> Y,
    ) -> Finish<X, Y> {
        match self {
            Self::Store => Finish::Store,
            Self::Add(addend) => Finish::Add(value(addend)),
            Self::Gate(function, up) => Finish::Gate(*function, weights(up)),
        }
    }
}

impl<'a> Stages<'a> {
    /// Fuses `plan`.
    pub fn new(plan: &'a Plan) -> Self {
        let mut stages =
            Self { list: Vec::new(), tail_start: 0, readers: vec![0; plan.nodes().len()] };
        plan.nodes()
            .iter()
            .flat_map(|node| node.op.inputs())
            .for_each(|input| stages.readers[input.0] += 1);
        let (mut index, tail_start) = (0, plan.tail_start());
        while let Some(node) = plan.nodes().get(index) {
            index += match &node.op {
                Op::Linear { input, linear } => stages.push_projection(plan, index, *input, linear),
                op => {
                    stages.list.push(Stage {
                        work: Work::Single(op),
                        inputs: op.inputs(),
                        outputs: vec![Value(index)],
                    });
                    1
                }
            };
            if index == tail_start {
                stages.tail_start = stages.list.len();
            }
        }
        stages
    }

    /// What the node after `value` adds to it, if that is the only use of `value`.
    pub fn addend_of(&self, plan: &Plan, value: Value) -> Option<Value> {
        match plan.nodes().get(value.0 + 1)?.op {
            Op::Add { left, right } if self.readers[value.0] == 1 && left.max(right) == value => {
                Some(left.min(right))
            }
            _ => None,
        }
    }

    /// Takes out the stage that writes `value`, whose work another stage has absorbed.
    pub fn remove(&mut self, value: Value) {
        if let Some(index) = self.list.iter().position(|stage| stage.outputs == [value]) {
            self.list.remove(index);
            self.tail_start -= usize::from(index < self.tail_start);
        }
    }

    /// Adds the projection at `index` with what it can absorb, and returns the nodes used up.
    fn push_projection(
        &mut self,
        plan: &'a Plan,
        index: usize,
        input: Value,
        linear: &'a Linear,
    ) -> usize {
        let op = |offset: usize| plan.nodes().get(index + offset).map(|node| &node.op);
        let (own, next) = (Value(index), Value(index + 1));
        let (finish, nodes) = match (op(1), op(2), self.addend_of(plan, own)) {
            (
                Some(Op::Linear { input: second_input, linear: second }),
                Some(&Op::Gated { gate, up, function }),
                _,
            ) if (gate, up, *second_input) == (own, next, input)
                && self.readers[index..=index + 1] == [1, 1]
                && second.weight.format() == linear.weight.format() =>
            {
                (Finish::Gate(function, second), 3)
            }
            (_, _, Some(addend)) => (Finish::Add(addend), 2),
            _ => (Finish::Store, 1),
        };
        let (projection, output) = (Projection { linear, finish }, Value(index + nodes - 1));
        match (self.list.last_mut(), finish) {
            (
                Some(Stage { work: Work::Project(siblings), inputs, outputs }),
                Finish::Store | Finish::Gate(..),
            ) if inputs[0] == input => {
                siblings.push(projection);
                outputs.push(output);
            }
            _ => {
                let inputs = if let Finish::Add(addend) = finish {
                    vec![input, addend]
                } else {
                    vec![input]
                };
                self.list.push(Stage {
                    work: Work::Project(vec![projection]),
                    inputs,
                    outputs: vec![output],
                });
            }
        }
        nodes
    }
}
