//! The engine's thread: admits jobs, submits steps and hands out their outputs.

use std::collections::VecDeque;

use emelex_plan::{Program, StateId};

use crate::cache::Cache;
use crate::error::contain;
use crate::scheduler::{self, Grant};
use crate::sequence::{Job, Sequence, Ticket};
use crate::{Error, FinishReason, Result, Settings};

pub(crate) struct Worker {
    program: Box<dyn Program>,
    settings: Settings,
    cache: Cache,
    waiting: VecDeque<Job>,
    running: Vec<Sequence>,
    /// The uncollected steps, oldest first. A sequence that has ended leaves its tickets empty.
    steps: VecDeque<Vec<Option<Ticket>>>,
}

impl Worker {
    pub fn new(program: Box<dyn Program>, settings: Settings) -> Self {
        Self {
            program,
            cache: Cache::new(&settings),
            settings,
            waiting: VecDeque::new(),
            running: Vec::new(),
            steps: VecDeque::new(),
        }
    }

    /// Runs until the engine is dropped.
    pub fn run(mut self, jobs: &flume::Receiver<Job>) {
        while !jobs.is_disconnected() {
            if self.waiting.is_empty() && self.running.is_empty() && self.steps.is_empty() {
                self.waiting.extend(jobs.recv());
            }
            self.waiting.extend(jobs.try_iter());
            let Err(error) = contain(|| self.turn()) else { continue };
            if let Err(fatal) = self.recover(error) {
                drop(self.program);
                return self
                    .waiting
                    .into_iter()
                    .chain(jobs)
                    .for_each(|job| job.output.fail(fatal.clone()));
            }
        }
    }

    /// An error here leaves the running states in doubt. One that concerns a single request does
    /// not get this far.
    fn turn(&mut self) -> Result<()> {
        self.end_cancelled();
        self.admit()?;
        let submitted = self.submit()?;
        if submitted && self.steps.len() < 2 && self.program.runs_ahead() {
            Ok(())
        } else {
            self.collect()
        }
    }

    fn end_cancelled(&mut self) {
        while let Some(index) =
            self.running.iter().position(|sequence| sequence.job.output.is_cancelled())
        {
            self.end(index, Ok(FinishReason::Cancelled));
        }
        self.waiting.retain_mut(|job| {
            let is_cancelled = job.output.is_cancelled();
            if is_cancelled {
                job.output.complete(FinishReason::Cancelled, Vec::new(), Vec::new());
            }
            !is_cancelled
        });
    }

    /// Admits in order of arrival, so that small jobs cannot starve a large one.
    fn admit(&mut self) -> Result<()> {
        while let Some(next) = self.waiting.front() {
            let reserved = self.settings.footprint.state(next.capacity());
            let others: Vec<u64> = self.running.iter().map(|sequence| sequence.reserved).collect();
            if !scheduler::admits(
                &others,
                reserved,
                self.settings.state_budget,
                &self.settings.limits,
            ) {
                break;
            }
            let Some(job) = self.waiting.pop_front() else { break };
            match contain(|| self.open(&job)) {
                Ok((state, cached)) => {
                    let mut sequence =
                        Sequence::new(job, state, cached, reserved, self.cache.needs_snapshots());
                    let ended = sequence.steer();
                    self.running.push(sequence);
                    ended
                        .into_iter()
                        .for_each(|reason| self.end(self.running.len() - 1, Ok(reason)));
                }
                Err(error) => {
                    job.output.fail(error.clone());
                    if is_fatal(&error) {
                        return Err(error);
                    }
                }
            }
        }
        Ok(())
    }

    fn open(&mut self, job: &Job) -> Result<(StateId, usize)> {
        let room = self.room(&[]);
        if let Some(found) = self.cache.check_out(&mut *self.program, job.skippable(), room) {
            return Ok(found);
        }
        self.cache
            .shrink(&mut *self.program, room.saturating_sub(self.settings.footprint.state(0)));
        let state = match self.program.create() {
            Err(emelex_plan::Error::OutOfMemory { .. }) if self.cache.clear(&mut *self.program) => {
                self.program.create()
            }
            created => created,
        };
        Ok((state?, 0))
    }

    /// The bytes that the running states leave for the cache once they have taken `grants`.
    fn room(&self, grants: &[Grant]) -> u64 {
        let held = self.running.iter().enumerate().map(|(index, sequence)| {
            let granted =
                grants.iter().find(|grant| grant.index == index).map_or(0, |grant| grant.tokens);
            self.settings.footprint.state(sequence.length() + granted)
        });
        self.settings.state_budget.saturating_sub(held.sum())
    }

    fn submit(&mut self) -> Result<bool> {
        let demands: Vec<_> = self.running.iter().map(Sequence::demand).collect();
        let grants = scheduler::schedule(&demands, &self.settings.limits);
        let Some(newest) = grants.iter().map(|grant| grant.index).max() else { return Ok(false) };
        let room = self.room(&grants);
        self.cache.shrink(&mut *self.program, room);
        let step: Vec<_> = grants
            .iter()
            .map(|&grant| self.running[grant.index].entry(grant, self.settings.rewinds_freely))
            .collect();
        match self.program.submit(&step) {
            Ok(()) => {}
            // No state has changed, so the others go on with the memory that this frees.
            Err(error @ emelex_plan::Error::OutOfMemory { .. }) => {
                if !self.cache.clear(&mut *self.program) {
                    self.end(newest, Err(error.into()));
                }
                return Ok(false);
            }
            Err(error) => return Err(error.into()),
        }
        self.steps.push_back(
            grants.iter().map(|&grant| Some(self.running[grant.index].submitted(grant))).collect(),
        );
        for sequence in &mut self.running {
            if sequence.take_snapshot_point()
                && let Some(tokens) = sequence.held()
            {
                self.cache.snapshot(&mut *self.program, sequence.state, tokens, room);
            }
        }
        Ok(true)
    }

    fn collect(&mut self) -> Result<()> {
        let Some(tickets) = self.steps.pop_front() else { return Ok(()) };
        let outputs = self.program.collect()?;
        if outputs.len() != tickets.len() {
            return Err(Error::Internal(format!(
                "the backend gave {} outputs for {} entries",
                outputs.len(),
                tickets.len()
            )));
        }
        for (ticket, output) in tickets.into_iter().zip(outputs) {
            let Some(ticket) = ticket else { continue };
            let Some(index) =
                self.running.iter().position(|sequence| sequence.state == ticket.state)
            else {
                continue;
            };
            if let Some(ending) =
                contain(|| self.running[index].collected(ticket, output, &mut *self.program))
                    .transpose()
            {
                self.end(index, ending);
            }
        }
        Ok(())
    }

    fn end(&mut self, index: usize, ending: Result<FinishReason>) {
        let mut sequence = self.running.remove(index);
        for ticket in self.steps.iter_mut().flatten() {
            ticket.take_if(|ticket| ticket.state == sequence.state);
        }
        let completed = ending.and_then(|reason| {
            contain(|| {
                sequence.complete(reason);
                Ok(())
            })
        });
        match (completed.map_err(|error| sequence.job.output.fail(error)), sequence.held()) {
            (Ok(()), Some(tokens)) => self.cache.keep(&mut *self.program, sequence.state, tokens),
            _ => self.program.release(sequence.state),
        }
    }

    /// Fails the running requests and forgets every state, so that the waiting ones start clean.
    fn recover(&mut self, error: Error) -> Result<()> {
        let running = std::mem::take(&mut self.running);
        running.iter().for_each(|sequence| sequence.job.output.fail(error.clone()));
        if is_fatal(&error) {
            return Err(error);
        }
        self.drain();
        contain(|| {
            running.iter().for_each(|sequence| self.program.release(sequence.state));
            self.cache.clear(&mut *self.program);
            Ok(())
        })
    }

    /// Collects steps until the program has none, since after a panic only it knows how many it has.
    fn drain(&mut self) {
        self.steps.clear();
        for _ in 0..2 {
            contain(|| Ok(self.program.collect()?)).ok();
        }
    }
}

fn is_fatal(error: &Error) -> bool {
    matches!(error.program(), Some(emelex_plan::Error::Device(_)))
}
