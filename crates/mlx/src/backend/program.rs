//! Queues steps in MLX and collects their results.

use std::collections::VecDeque;
use std::io::{Read, Write};

use emelex_plan::{
    Entry, Error, Feed, Limits, Output, Plan, Program, Result, Sequences, StateId, Want,
};
use mlx_rs::{Array, ops, transforms};

use super::arrays::{join, read, shaped, vector, wide};
use super::model::{Model, Part};
use super::raw::slice;
use super::state::{Layout, State};
use super::{failed, sampling};

pub struct MlxProgram {
    model: Model,
    layout: Layout,
    sequences: Sequences<State>,
    tag: u64,
    last_token: u32,
    queued: VecDeque<Flight>,
    /// Those of the step that was collected last, and their width.
    features: (Vec<f32>, usize),
}

struct Flight {
    outputs: Vec<Pending>,
    features: Option<Array>,
}

/// An [`Output`] that MLX may still be computing.
enum Pending {
    Nothing,
    Logits(Array),
    Tokens(Array),
}

impl MlxProgram {
    pub fn new(plan: &Plan, limits: &Limits) -> Result<Self> {
        let model = Model::new(plan)?;
        Ok(Self {
            layout: Layout { caches: plan.caches().to_vec(), carried: model.carried.clone() },
            model,
            sequences: Sequences::new(plan, limits),
            tag: plan.state_layout("mlx 1"),
            last_token: plan.vocabulary().saturating_sub(1) as u32,
            queued: VecDeque::new(),
            features: (Vec::new(), plan.features().map_or(0, |(value, _)| plan.width(value))),
        })
    }

    /// Builds the step's graph and starts it.
    fn start(&self, step: &[Entry<'_>], parts: &mut [Part]) -> mlx_rs::error::Result<Flight> {
        let tokens = step.iter().zip(&mut *parts).map(|(entry, part)| {
            match (entry.feed, part.state.sampled.take()) {
                (Feed::Tokens(tokens), _) => Ok(Array::from_slice(tokens, &[tokens.len() as i32])),
                (Feed::Rows { count, values }, _) => {
                    shaped(&vector(values), [count, values.len() / count])
                }
                // A failed draw leaves an id that is no token.
                (Feed::Sampled, Some(token)) => {
                    ops::minimum(token, Array::from_slice(&[self.last_token], &[]))
                }
                (Feed::Sampled, None) => unreachable!("the step has been checked"),
            }
        });
        let tokens = join(&tokens.collect::<mlx_rs::error::Result<Vec<_>>>()?, 0)?;
        let ([logits, features], mut end) = (self.model.run(parts, tokens)?, 0);
        let features = features.as_ref().map(wide).transpose()?;
        let pending = step.iter().zip(&mut *parts).map(|(entry, part)| {
            let Some(logits) = logits.as_ref().filter(|_| part.wanted > 0) else {
                return Ok(Pending::Nothing);
            };
            end += part.wanted;
            let own = slice(logits, 0, end - part.wanted..end)?;
            let Want::Tokens { rows, sampling } = entry.want else {
                return own.contiguous().map(Pending::Logits);
            };
            let positions = part.positions.start + 1..part.positions.end + 1;
            let tokens = sampling::draw(&own, sampling, positions)?;
            part.state.sampled = Some(slice(&tokens, 0, rows - 1..rows)?);
            Ok(Pending::Tokens(tokens))
        });
        let pending = pending.collect::<mlx_rs::error::Result<Vec<_>>>()?;
        let results = pending.iter().filter_map(|pending| match pending {
            Pending::Nothing => None,
            Pending::Logits(array) | Pending::Tokens(array) => Some(array),
        });
        let kept = parts.iter().flat_map(|part| part.state.arrays().chain(&part.state.sampled));
        transforms::async_eval(results.chain(&features).chain(kept))?;
        Ok(Flight { outputs: pending, features })
    }
}

impl Program for MlxProgram {
    fn create(&mut self) -> Result<StateId> {
        Ok(self.sequences.insert(State::new(&self.layout), 0))
    }

    fn fork(&mut self, state: StateId) -> Result<StateId> {
        let original = self.sequences.get(state)?;
        Ok(self.sequences.insert(original.state.fork(), original.length))
    }

    fn release(&mut self, state: StateId) {
        self.sequences.remove(state);
    }

    fn length(&self, state: StateId) -> Result<usize> {
        Ok(self.sequences.get(state)?.length)
    }

    fn truncate(&mut self, state: StateId, length: usize) -> Result<()> {
        let cut = |state: &mut State| state.truncate(&self.layout, length).map_err(failed);
        self.sequences.truncate(state, length, cut)
    }

    fn export(&mut self, state: StateId, sink: &mut dyn Write) -> Result<()> {
        self.sequences.write_header(state, self.tag, sink)?;
        let sequence = self.sequences.get(state)?;
        sequence.state.export(&self.layout, sequence.length, sink)
    }

    fn import(&mut self, source: &mut dyn Read) -> Result<StateId> {
        let length = self.sequences.read_header(self.tag, source)?;
        Ok(self.sequences.insert(State::import(&self.layout, length, source)?, length))
    }

    fn submit(&mut self, step: &[Entry<'_>]) -> Result<()> {
        self.sequences.check_step(step, self.queued.len())?;
        let parts = step.iter().map(|entry| {
            let sequence = self.sequences.get_mut(entry.state)?;
            let (start, state) = (sequence.length, std::mem::take(&mut sequence.state));
            Ok(Part {
                state: State { replays: Vec::new(), last_start: start, ..state },
                positions: start..start + entry.token_count(),
                wanted: entry.want.rows(),
                tentative: entry.tentative,
            })
        });
        let mut parts = parts.collect::<Result<Vec<_>>>()?;
        let pending = self.start(step, &mut parts);
        for (entry, part) in step.iter().zip(parts) {
            self.sequences.get_mut(entry.state)?.state = part.state;
        }
        self.queued.push_back(pending.map_err(failed)?);
        self.sequences.advance(step);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Output>> {
        let missing = || Error::InvalidStep("there is no step to collect".into());
        let Flight { outputs, features } = self.queued.pop_front().ok_or_else(missing)?;
        self.features.0 = features.as_ref().map_or(Ok(Vec::new()), read).map_err(failed)?;
        let outputs = outputs.into_iter().map(|pending| match pending {
            Pending::Nothing => Ok(Output::Nothing),
            Pending::Logits(logits) => read(&logits).map(Output::Logits),
            Pending::Tokens(tokens) => read(&tokens).map(Output::Tokens),
        });
        outputs.collect::<mlx_rs::error::Result<_>>().map_err(failed)
    }

    fn features(&self, row: usize) -> &[f32] {
        let (rows, width) = &self.features;
        &rows[row * width..][..*width]
    }

    fn runs_ahead(&self) -> bool {
        true
    }
}
