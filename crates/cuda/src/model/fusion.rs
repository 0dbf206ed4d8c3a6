//! What the device fuses beyond projections, and which values it keeps in `bf16`.

use std::collections::HashMap;

use emelex_plan::lowering::{Finish, Stage, Stages, Work};
use emelex_plan::{Op, Plan, Value};

pub struct Fusion<'a> {
    pub stages: Stages<'a>,
    /// Values that only products read. They are rounded once, by the kernel that writes them.
    pub is_bf16: Vec<bool>,
    /// Norms that a single token's products do themselves: the input, the weight and epsilon.
    pub foldable: HashMap<Value, (Value, &'a [f32], f32)>,
}

/// The norm and the rotation, if any, that attention does itself to get `value`, and their input.
pub fn head_chain<'a>(
    plan: &'a Plan,
    readers: &[usize],
    head_dim: usize,
    mut value: Value,
) -> (Value, Vec<(Value, &'a Op)>) {
    let mut absorbed = Vec::new();
    let only_use = |value: Value| Some(&plan.nodes()[value.0].op).filter(|_| readers[value.0] == 1);
    if let Some(op @ Op::Rope { input, rope }) = only_use(value)
        && rope.head_dim == head_dim
    {
        absorbed.push((std::mem::replace(&mut value, *input), op));
    }
    if let Some(op @ Op::Norm { input, group, .. }) = only_use(value)
        && *group == head_dim
    {
        absorbed.push((std::mem::replace(&mut value, *input), op));
    }
    (value, absorbed)
}

/// Whether a stage's first input is multiplied by matrices.
fn multiplies(stage: &Stage<'_>) -> bool {
    matches!(stage.work, Work::Project(_) | Work::Single(Op::Experts(_)))
}

impl<'a> Fusion<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        let mut stages = Stages::new(plan);
        absorb_neighbours(plan, &mut stages);

        let mut is_bf16 = vec![true; plan.nodes().len()];
        is_bf16[plan.output().0] = false;
        plan.features().iter().for_each(|(value, _)| is_bf16[value.0] = false);
        for stage in &stages.list {
            stage
                .inputs
                .iter()
                .skip(multiplies(stage).into())
                .for_each(|input| is_bf16[input.0] = false);
            if let Work::Project(projections) = &stage.work {
                for (projection, output) in projections.iter().zip(&stage.outputs) {
                    is_bf16[output.0] &= matches!(projection.finish, Finish::Gate(..));
                }
            }
        }

        let mut foldable = HashMap::new();
        for stage in stages.list.iter_mut().filter(|stage| multiplies(stage)) {
            let operand = stage.inputs[0];
            if let Op::Norm { input, group, weight: Some(weight), eps } =
                &plan.nodes()[operand.0].op
                && is_bf16[operand.0]
                && *group == plan.width(operand)
            {
                foldable.insert(operand, (*input, &weight[..], *eps));
                stage.inputs.push(*input);
            }
        }
        Self { stages, is_bf16, foldable }
    }
}

/// Attention takes over its heads' norms and rotations, and experts the addition after them.
fn absorb_neighbours(plan: &Plan, stages: &mut Stages<'_>) {
    for (index, node) in plan.nodes().iter().enumerate() {
        let (mut inputs, mut output) = (node.op.inputs(), Value(index));
        match (&node.op, stages.addend_of(plan, output)) {
            (Op::Attention(op), _) => {
                for input in &mut inputs {
                    let absorbed;
                    (*input, absorbed) = head_chain(
                        plan,
                        &stages.readers,
                        plan.caches()[op.cache.0].head_dim,
                        *input,
                    );
                    absorbed.into_iter().for_each(|(value, _)| stages.remove(value));
                }
            }
            (Op::Experts(_), Some(addend)) => {
                output = Value(index + 1);
                stages.remove(output);
                inputs.push(addend);
            }
            _ => continue,
        }
        if let Some(stage) = stages.list.iter_mut().find(|stage| stage.outputs == [Value(index)]) {
            (stage.inputs, stage.outputs) = (inputs, vec![output]);
        }
    }
}
