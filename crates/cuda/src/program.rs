//! Queues steps on the card and collects their results.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::sync::Arc;

use emelex_plan::{
    Entry, Error, Features, Feed, Limits, Output, Plan, Program, Result, Sequences, StateId, Want,
};

use crate::abi::Ptr;
use crate::batch::{Part, Shape, describe};
use crate::driver::{Allocation, Device, Event, Graph, Pinned, Stream};
use crate::model::{Arena, Model, usual_kernels};
use crate::state::{Keeper, State};

/// Steps of more tokens than this keep the card busy without a graph.
const GRAPH_TOKENS: usize = 64;

/// The shapes that are remembered, the most recently used first.
const KNOWN_SHAPES: usize = 128;

pub struct CudaProgram {
    model: Model,
    memory: Allocation,
    keeper: Keeper,
    sequences: Sequences<State>,
    layout: u64,
    description: Allocation,
    /// A shape gets its graph when it comes a second time.
    shapes: VecDeque<(Shape, Option<Graph>)>,
    idle: Vec<Flight>,
    queued: VecDeque<Flight>,
    /// Set by a paranoid step.
    overrun: Pinned,
}

/// The host's side of one step.
struct Flight {
    description: Pinned,
    tokens: Pinned,
    logits: Pinned,
    features: Pinned,
    done: Event,
    wants: Vec<Want>,
}

impl CudaProgram {
    pub fn new(device: &Arc<Device>, plan: &Plan, limits: &Limits, bytes: usize) -> Result<Self> {
        let stream = Stream::new(device)?;
        let memory = Allocation::filled(&stream, bytes, 0)?;
        let mut arena = Arena::new(memory.pointer());
        let model = Model::new(plan, limits, device.hardware, &mut arena)?;
        let kernels = usual_kernels(std::slice::from_ref(&model));
        std::thread::scope(|scope| {
            let loading = scope.spawn(|| device.load(&kernels));
            arena
                .upload(&memory)
                .and(loading.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        stream.synchronize()?;
        let flight = || {
            let (description, logits) = (Pinned::new(&stream, 0)?, Pinned::new(&stream, 0)?);
            let tokens = Pinned::new(&stream, limits.step_outputs * size_of::<u32>())?;
            Ok::<_, Error>(Flight {
                description,
                tokens,
                logits,
                features: Pinned::new(&stream, 0)?,
                done: Event::new(&stream)?,
                wants: Vec::new(),
            })
        };
        Ok(Self {
            keeper: Keeper {
                stream: Arc::clone(&stream),
                layout: model.state.clone(),
                paranoid: limits.paranoid,
            },
            model,
            memory,
            sequences: Sequences::new(plan, limits),
            layout: plan.state_layout("cuda 1"),
            description: Allocation::new(&stream, 1 << 20)?,
            shapes: VecDeque::new(),
            idle: vec![flight()?, flight()?],
            queued: VecDeque::new(),
            overrun: Pinned::new(&stream, size_of::<u32>())?,
        })
    }

    /// Queues the work of `parts`. Only a failure of the device leaves some of it queued.
    fn launch(&mut self, parts: &[Part<'_>], flight: &mut Flight) -> Result<()> {
        let (bytes, shape) = describe(parts, self.description.pointer(), flight.tokens.pointer());
        if bytes.len() > self.description.bytes() {
            self.description = Allocation::new(&self.keeper.stream, 2 * bytes.len())?;
            return self.launch(parts, flight);
        }
        let wants_logits = parts.iter().any(|part| matches!(part.want, Want::Logits { .. }));
        let logit_bytes =
            if wants_logits { shape.tail.rows.len * self.model.logits.row_bytes() } else { 0 };
        flight.logits.reserve(logit_bytes)?;
        let features = self.model.features.map(|(tensor, rows)| {
            let batch = if rows == Features::EveryToken { shape.body } else { shape.tail };
            (tensor.data, batch.rows.len * tensor.row_bytes())
        });
        flight.features.reserve(features.map_or(0, |(_, bytes)| bytes))?;
        flight.description.reserve(bytes.len())?;
        flight.description.get_mut()[..bytes.len()].copy_from_slice(&bytes);
        self.description
            .write(self.description.pointer(), &flight.description.get()[..bytes.len()])?;
        self.run(shape)?;
        if logit_bytes > 0 {
            self.memory.read_later(self.model.logits.data, logit_bytes, &mut flight.logits)?;
        }
        if let Some((data, bytes @ 1..)) = features {
            self.memory.read_later(data, bytes, &mut flight.features)?;
        }
        flight.wants = parts.iter().map(|part| part.want).collect();
        flight.done.mark()
    }

    /// Queues a copy of the rows that a step is fed, if any.
    fn upload_rows(&self, step: &[Entry<'_>]) -> Result<()> {
        let (input, mut padded) = (self.model.input, Vec::new());
        for entry in step {
            let Feed::Rows { values, .. } = entry.feed else { return Ok(()) };
            for row in values.chunks(input.width as usize) {
                padded.extend_from_slice(row);
                padded.resize(padded.len().next_multiple_of(input.stride as usize), 0.0_f32);
            }
        }
        self.memory.write(input.data, bytemuck::cast_slice(&padded))
    }

    fn run(&mut self, shape: Shape) -> Result<()> {
        let (stream, overrun): (_, Ptr<u32>) = (&self.keeper.stream, self.overrun.pointer());
        let commands = || self.model.commands(&shape, overrun);
        if shape.body.rows.len > GRAPH_TOKENS {
            return stream.run(&commands());
        }
        let known = self
            .shapes
            .iter()
            .position(|(known, _)| *known == shape)
            .and_then(|index| self.shapes.remove(index));
        let graph = known
            .map(|(_, graph)| graph.map_or_else(|| Graph::record(stream, &commands()), Ok))
            .transpose()?;
        graph.as_ref().map_or_else(|| stream.run(&commands()), Graph::run)?;
        self.shapes.push_front((shape, graph));
        self.shapes.truncate(KNOWN_SHAPES);
        Ok(())
    }

    fn outputs(&self, flight: &Flight) -> Result<Vec<Output>> {
        flight.done.wait()?;
        if self.overrun.get::<u32>()[0] != 0 {
            return Err(Error::Device("a CUDA kernel wrote past its output".into()));
        }
        let (width, stride, mut end) =
            (self.model.logits.width as usize, self.model.logits.stride as usize, 0);
        let output = |want: &Want| {
            let rows = end..end + want.rows();
            end = rows.end;
            match want {
                Want::Nothing => Output::Nothing,
                Want::Tokens { .. } => Output::Tokens(flight.tokens.get()[rows].to_vec()),
                Want::Logits { .. } => Output::Logits(
                    rows.map(|row| &flight.logits.get()[row * stride..][..width])
                        .collect::<Vec<_>>()
                        .concat(),
                ),
            }
        };
        Ok(flight.wants.iter().map(output).collect())
    }
}

impl Program for CudaProgram {
    fn create(&mut self) -> Result<StateId> {
        Ok(self.sequences.insert(State::default(), 0))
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
        let from = self.length(state)?;
        self.sequences.truncate(state, length, |state| {
            state.truncate(from, length);
            Ok(())
        })
    }

    fn export(&mut self, state: StateId, sink: &mut dyn Write) -> Result<()> {
        self.sequences.write_header(state, self.layout, sink)?;
        self.keeper.export(self.sequences.get(state)?, sink)
    }

    fn import(&mut self, source: &mut dyn Read) -> Result<StateId> {
        let length = self.sequences.read_header(self.layout, source)?;
        Ok(self.sequences.insert(self.keeper.import(length, source)?, length))
    }

    fn submit(&mut self, step: &[Entry<'_>]) -> Result<()> {
        self.sequences.check_step(step, self.queued.len())?;
        self.upload_rows(step)?;
        let zeros = vec![0; step.iter().map(Entry::token_count).max().unwrap_or(0)];
        let reserved = step
            .iter()
            .map(|entry| self.keeper.reserve(self.sequences.get_mut(entry.state)?, entry, &zeros));
        let (parts, kept): (Vec<_>, Vec<_>) = reserved.collect::<Result<_>>()?;
        let Some(mut flight) = self.idle.pop() else { unreachable!("at most one step is queued") };
        if let Err(error) = self.launch(&parts, &mut flight) {
            self.idle.push(flight);
            return Err(error);
        }
        self.queued.push_back(flight);
        for ((entry, part), kept) in step.iter().zip(&parts).zip(kept) {
            let state = &mut self.sequences.get_mut(entry.state)?.state;
            self.keeper.advance(
                state,
                part.start..part.start + part.tokens.len(),
                entry.tentative,
                kept,
            );
        }
        self.sequences.advance(step);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Output>> {
        let flight = self
            .queued
            .pop_front()
            .ok_or_else(|| Error::InvalidStep("there is no step to collect".into()))?;
        let outputs = self.outputs(&flight);
        self.idle.push(flight);
        outputs
    }

    fn features(&self, row: usize) -> &[f32] {
        let Some(((tensor, _), flight)) = self.model.features.zip(self.idle.last()) else {
            return &[];
        };
        &flight.features.get()[row * tensor.stride as usize..][..tensor.width as usize]
    }

    fn runs_ahead(&self) -> bool {
        true
    }
}
