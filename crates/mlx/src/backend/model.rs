//! Turns a plan into closures that build one step's graph.

use std::collections::HashMap;
use std::ops::Range;

use emelex_plan::lowering::{Finish, Projection, Stage, Stages, Work};
use emelex_plan::{Linear, Matrix, Op, Plan, Rope, Value, position_scale};
use mlx_rs::error::Result;
use mlx_rs::{Array, fast};

use super::arrays::{indices, join, len, scalar, shaped, vector, wide};
use super::raw::slice;
use super::state::State;
use super::weights::{Product, Weights};
use super::{attention, experts, failed, functions, recurrent};

/// Gives a stage's outputs from its inputs. All have one row for each token.
pub type Step = Box<dyn Fn(&[Array], &mut Batch<'_>) -> Result<Vec<Array>> + Send>;

/// One sequence's share of a step.
pub struct Part {
    pub state: State,
    /// The positions of the rows that are being computed.
    pub positions: Range<usize>,
    /// How many of the last need logits.
    pub wanted: usize,
    pub tentative: bool,
}

/// The rows that a run of stages works on.
pub struct Batch<'a> {
    parts: &'a mut [Part],
    /// Token ids, or the rows that stand in for them.
    fed: Array,
    positions: Array,
}

impl<'a> Batch<'a> {
    fn new(parts: &'a mut [Part], fed: Array) -> Self {
        let positions = indices(parts.iter().flat_map(|part| part.positions.clone()));
        Self { parts, fed, positions }
    }

    /// Calls `work` with each part's rows of `inputs`, and joins the results.
    pub fn each_part(
        &mut self,
        inputs: &[Array],
        mut work: impl FnMut(&mut Part, &[Array]) -> Result<Array>,
    ) -> Result<Array> {
        let mut end = 0;
        let parts = self.parts.iter_mut().filter(|part| !part.positions.is_empty());
        let results = parts.map(|part| {
            let rows = end..end + part.positions.len();
            end = rows.end;
            let own = inputs.iter().map(|input| slice(input, 0, rows.clone()));
            work(part, &own.collect::<Result<Vec<_>>>()?)
        });
        join(&results.collect::<Result<Vec<_>>>()?, 0)
    }
}

struct Compiled {
    inputs: Vec<Value>,
    outputs: Vec<Value>,
    step: Step,
}

pub struct Model {
    stages: Vec<Compiled>,
    tail_start: usize,
    output: Value,
    features: Option<Value>,
    /// The shape of what each recurrent operation carries.
    pub carried: Vec<Vec<i32>>,
}

/// What the steps are built from.
pub struct Builder<'a> {
    pub plan: &'a Plan,
    pub carried: Vec<Vec<i32>>,
    /// Embedding tables, which a tied head shares.
    tables: Vec<(&'a Matrix, Weights)>,
}

impl Model {
    pub fn new(plan: &Plan) -> emelex_plan::Result<Self> {
        let Stages { list, tail_start, .. } = Stages::new(plan);
        let mut builder = Builder { plan, carried: Vec::new(), tables: Vec::new() };
        let stages = list.into_iter().map(|stage| {
            let step = builder.step(&stage)?;
            Ok(Compiled { inputs: stage.inputs, outputs: stage.outputs, step })
        });
        let stages = stages.collect::<emelex_plan::Result<_>>()?;
        Ok(Self {
            stages,
            tail_start,
            output: plan.output(),
            features: plan.features().map(|(value, _)| value),
            carried: builder.carried,
        })
    }

    /// Appends what is fed to the parts' states. It gives the wanted rows of logits and the features,
    /// where there are any.
    pub fn run(&self, parts: &mut [Part], fed: Array) -> Result<[Option<Array>; 2]> {
        let (body, tail) = self.stages.split_at(self.tail_start);
        let mut values = HashMap::new();
        run_stages(body, &mut values, &mut Batch::new(parts, fed.clone()))?;
        let features = |values: &HashMap<Value, Array>| values.get(&self.features?).cloned();
        let every_tokens_features = features(&values);

        let (mut kept, mut end) = (Vec::new(), 0);
        for part in parts.iter_mut() {
            end += part.positions.len();
            kept.extend(end - part.wanted..end);
            part.positions.start = part.positions.end - part.wanted;
        }
        if kept.is_empty() {
            return Ok([None, every_tokens_features]);
        }
        let kept = (kept.len() < end).then(|| indices(kept));
        let keep =
            |all: &Array| kept.as_ref().map_or(Ok(all.clone()), |kept| all.take_axis(kept, 0));
        let read = tail.iter().flat_map(|stage| &stage.inputs).chain([&self.output]);
        let carried = read.filter_map(|value| Some((*value, values.get(value)?)));
        let mut values =
            carried.map(|(value, all)| Ok((value, keep(all)?))).collect::<Result<_>>()?;
        run_stages(tail, &mut values, &mut Batch::new(parts, keep(&fed)?))?;
        Ok([
            Some(wide(&values[&self.output])?),
            every_tokens_features.or_else(|| features(&values)),
        ])
    }
}

fn run_stages(
    stages: &[Compiled],
    values: &mut HashMap<Value, Array>,
    batch: &mut Batch<'_>,
) -> Result<()> {
    for stage in stages {
        let inputs: Vec<_> = stage.inputs.iter().map(|input| values[input].clone()).collect();
        values.extend(stage.outputs.iter().copied().zip((stage.step)(&inputs, batch)?));
    }
    Ok(())
}

/// A step with one output.
pub fn single(work: impl Fn(&[Array], &mut Batch<'_>) -> Result<Array> + Send + 'static) -> Step {
    Box::new(move |inputs, batch| Ok(vec![work(inputs, batch)?]))
}

impl<'a> Builder<'a> {
    /// One product of `linears`, which have one format.
    pub fn product(
        &self,
        linears: &[&Linear],
        stack: Option<usize>,
    ) -> emelex_plan::Result<Product> {
        let matrices: Vec<_> = linears.iter().map(|linear| &linear.weight).collect();
        let is_tied = |table: &Matrix| {
            stack.is_none() && matches!(matrices[..], [only] if only.identity() == table.identity())
        };
        let weights = match self.tables.iter().find(|(table, _)| is_tied(table)) {
            Some((_, weights)) => weights.clone(),
            None => Weights::load(&matrices, stack)?,
        };
        Product::new(weights, linears, stack).map_err(failed)
    }

    fn step(&mut self, stage: &Stage<'a>) -> emelex_plan::Result<Step> {
        let op = match stage.work {
            Work::Project(ref projections) => return self.project(projections),
            Work::Single(op) => op,
        };
        let width = self.plan.width(stage.outputs[0]);
        Ok(match *op {
            Op::Embed { ref table } => {
                let weights = Weights::load(&[table], None)?;
                self.tables.push((table, weights.clone()));
                single(move |_, batch| weights.look_up(&batch.fed))
            }
            Op::Input { .. } => single(|_, batch| Ok(batch.fed.clone())),
            Op::Norm { group, ref weight, eps, .. } => norm(width, group, weight.as_deref(), eps),
            Op::Rope { ref rope, .. } => rotate(width, rope),
            Op::PositionScale { beta, period, .. } => single(move |x, batch| {
                let positions = batch.parts.iter().flat_map(|part| part.positions.clone());
                let factors = positions.map(|position| position_scale(beta, period, position));
                x[0].multiply(vector(&factors.collect::<Vec<_>>()).expand_dims(1)?)
            }),
            Op::Add { .. } => single(|x, _| x[0].add(&x[1])),
            Op::Multiply { .. } => single(move |x, _| {
                let (rows, runs) = (len(&x[1], 0), len(&x[1], 1));
                let left = shaped(&x[0], [rows, runs, width / runs])?;
                shaped(&left.multiply(x[1].expand_dims(2)?)?, [rows, width])
            }),
            Op::Scale { factor, .. } => single(move |x, _| x[0].multiply(scalar(factor))),
            Op::Activate { function, .. } => {
                single(move |x, _| functions::activate(function, &x[0]))
            }
            Op::Gated { function, .. } => {
                single(move |x, _| functions::gate(function, &x[0], &x[1]))
            }
            Op::Slice { start, .. } => single(move |x, _| slice(&x[0], 1, start..start + width)),
            Op::Attention(ref op) => attention::attend(self.plan, op),
            Op::Convolution(ref op) => recurrent::convolve(self, op),
            Op::GatedDelta(ref op) => recurrent::gated_delta(self, op),
            Op::Scan(ref op) => recurrent::scan(self, op),
            Op::Experts(ref op) => experts::mix(self, op)?,
            Op::Linear { .. } => unreachable!("projections have stages of their own"),
        })
    }

    /// Neighbouring matrices of one format are multiplied as one, which saves launches.
    fn project(&self, projections: &[Projection<'_>]) -> emelex_plan::Result<Step> {
        let linears = projections.iter().flat_map(|projection| match projection.finish {
            Finish::Gate(_, up) => vec![projection.linear, up],
            _ => vec![projection.linear],
        });
        let linears: Vec<_> = linears.collect();
        let runs = linears.chunk_by(|a, b| a.weight.format() == b.weight.format()).map(|run| {
            let widths: Vec<_> = run.iter().map(|linear| linear.weight.rows()).collect();
            Ok((self.product(run, None)?, widths))
        });
        let runs = runs.collect::<emelex_plan::Result<Vec<_>>>()?;
        let finishes: Vec<_> =
            projections.iter().map(|projection| projection.finish.map(|_| (), |_| ())).collect();
        Ok(Box::new(move |inputs, _| {
            let mut products = Vec::new();
            for (product, widths) in &runs {
                let (all, mut end) = (product.apply(&inputs[0])?, 0);
                for width in widths {
                    products.push(slice(&all, 1, end..end + width)?);
                    end += width;
                }
            }
            let mut used = 0;
            let outputs = finishes.iter().map(|finish| {
                let own = &products[used..];
                used += 1 + usize::from(matches!(finish, Finish::Gate(..)));
                match *finish {
                    Finish::Store => Ok(own[0].clone()),
                    Finish::Add(()) => own[0].add(&inputs[1]),
                    Finish::Gate(function, ()) => functions::gate(function, &own[0], &own[1]),
                }
            });
            outputs.collect()
        }))
    }
}

fn norm(width: usize, group: usize, weight: Option<&[f32]>, eps: f32) -> Step {
    let weight = weight.map(vector);
    single(move |x, _| {
        let rows = len(&x[0], 0);
        let own = weight.as_ref().filter(|weight| weight.size() == group);
        let normed = fast::rms_norm(shaped(&x[0], [rows, width / group, group])?, own, eps)?;
        match weight.as_ref().filter(|_| own.is_none()) {
            Some(wider) => {
                let runs = shaped(&normed, [rows, width / wider.size(), wider.size()])?;
                shaped(&runs.multiply(wider)?, [rows, width])
            }
            None => shaped(&normed, [rows, width]),
        }
    })
}

/// Each token is a batch of its own, so that one call serves any positions.
fn rotate(width: usize, rope: &Rope) -> Step {
    let (head_dim, turned) = (rope.head_dim, 2 * rope.frequencies.len());
    let periods = vector(&rope.frequencies.iter().map(|x| x.recip()).collect::<Vec<_>>());
    let magnitudes = (rope.magnitude != 1.0)
        .then(|| vector(&[vec![rope.magnitude; turned], vec![1.0; head_dim - turned]].concat()));
    single(move |x, batch| {
        let rows = len(&x[0], 0);
        let mut heads = shaped(&x[0], [rows, width / head_dim, 1, head_dim])?;
        if let Some(magnitudes) = &magnitudes {
            heads = heads.multiply(magnitudes)?;
        }
        let rotated =
            fast::rope_dynamic(heads, turned as i32, false, None, 1.0, &batch.positions, &periods)?;
        shaped(&rotated, [rows, width])
    })
}
