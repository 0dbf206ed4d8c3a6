//! The engine's thread: admits jobs, submits steps and hands out their outputs.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use emelex_plan::{Program, StateId};

use crate::cache::Cache;
use crate::error::contain;
use crate::job::Job;
use crate::scheduler::{self, Demand, Grant};
use crate::sequence::{Sequence, Ticket};
use crate::speculation::{Earlier, Head, Prices};
use crate::{Error, Event, FinishReason, Result, Settings};

/// An agent's next turn often follows at once, and would make a saved state obsolete.
const IDLE_BEFORE_SAVING: Duration = Duration::from_secs(2);
/// The growth that a running sequence has memory set aside for.
const HEADROOM_TOKENS: usize = 512;

pub(crate) struct Worker {
    program: Box<dyn Program>,
    head: Option<Head>,
    settings: Settings,
    cache: Cache,
    earlier: Earlier,
    headroom: usize,
    waiting: VecDeque<Job>,
    running: Vec<Sequence>,
    /// The uncollected steps, oldest first. A sequence that has ended leaves its tickets void.
    steps: VecDeque<Vec<Ticket>>,
}

impl Worker {
    pub fn new(program: Box<dyn Program>, head: Option<Head>, settings: Settings) -> Self {
        Self {
            program,
            head: head.filter(|_| settings.speculation),
            cache: Cache::new(&settings),
            earlier: Earlier::new(),
            headroom: HEADROOM_TOKENS.min(settings.context() / 8).max(settings.limits.step_outputs),
            settings,
            waiting: VecDeque::new(),
            running: Vec::new(),
            steps: VecDeque::new(),
        }
    }

    /// Runs until the engine is dropped.
    pub fn run(mut self, jobs: &flume::Receiver<Job>, has_failed: &AtomicBool) {
        while !jobs.is_disconnected() {
            if self.waiting.is_empty() && self.running.is_empty() && self.steps.is_empty() {
                self.rest(jobs);
            }
            self.waiting.extend(jobs.try_iter());
            let Err(error) = contain(|| self.turn()) else { continue };
            if let Err(fatal) = self.recover(error) {
                has_failed.store(true, Ordering::Relaxed);
                drop((self.program, self.head));
                return self
                    .waiting
                    .into_iter()
                    .chain(jobs)
                    .for_each(|job| job.output.fail(fatal.clone()));
            }
        }
        self.waiting.clear();
        contain(|| {
            while !self.running.is_empty() {
                self.retire(0);
            }
            self.drain();
            self.cache.save_at_exit(&mut *self.program);
            Ok(())
        })
        .ok();
    }

    /// Waits for a job, and uses a long wait to save the cache.
    fn rest(&mut self, jobs: &flume::Receiver<Job>) {
        match jobs.recv_timeout(IDLE_BEFORE_SAVING) {
            Err(flume::RecvTimeoutError::Timeout) => {
                contain(|| {
                    self.cache.save_while_idle(&mut *self.program, &|| !jobs.is_empty());
                    Ok(())
                })
                .ok();
                self.waiting.extend(jobs.recv());
            }
            received => self.waiting.extend(received),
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
                job.complete(FinishReason::Cancelled, Vec::new());
            }
            !is_cancelled
        });
    }

    /// Admits in order of arrival, so that small jobs cannot starve a large one.
    fn admit(&mut self) -> Result<()> {
        while let Some(next) = self.waiting.front() {
            // Few replies reach their limit, so only their next stretch is reserved.
            let reserve = |job: &Job| {
                self.settings.footprint.state(job.capacity().min(job.tokens.len() + self.headroom))
            };
            let others: Vec<u64> =
                self.running.iter().map(|sequence| reserve(&sequence.job)).collect();
            if !scheduler::admits(
                &others,
                reserve(next),
                self.settings.state_budget,
                &self.settings.limits,
            ) {
                break;
            }
            let Some(mut job) = self.waiting.pop_front() else { break };
            job.place = None;
            match contain(|| self.open(&job)) {
                Ok((state, cached, diverged)) => {
                    if let Some(fault) = self.cache.fault.take() {
                        job.output.send(Event::Warning(fault));
                    }
                    job.output.start(cached, diverged);
                    let points =
                        self.cache.needs_snapshots().then(|| job.branch_points(cached, diverged));
                    let mut sequence =
                        Sequence::new(job, state, cached, points.unwrap_or_default());
                    let ended = sequence.steer(&self.earlier);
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

    /// A state for the job, the tokens that it holds, and where the job leaves what was cached.
    fn open(&mut self, job: &Job) -> Result<(StateId, usize, Option<usize>)> {
        let room = self.room(&[]).unwrap_or(0);
        self.cache.restore(&mut *self.program, job.skippable(), room);
        let diverged = self.cache.divergence(&job.tokens);
        if let Some((state, cached)) =
            self.cache.check_out(&mut *self.program, job.skippable(), room)
        {
            return Ok((state, cached, diverged));
        }
        self.cache
            .shrink(&mut *self.program, room.saturating_sub(self.settings.footprint.state(0)));
        let state = match self.program.create() {
            Err(emelex_plan::Error::OutOfMemory { .. }) if self.cache.clear(&mut *self.program) => {
                self.program.create()
            }
            created => created,
        };
        Ok((state?, 0, diverged))
    }

    /// The bytes that the running states leave for the cache once they have taken `grants`, if they fit.
    fn room(&self, grants: &[Grant]) -> Option<u64> {
        let held = self.running.iter().enumerate().map(|(index, sequence)| {
            let granted =
                grants.iter().find(|grant| grant.index == index).map_or(0, |grant| grant.tokens);
            self.settings.footprint.state(sequence.length() + granted)
        });
        self.settings.state_budget.checked_sub(held.sum())
    }

    fn prices(&self) -> Prices {
        Prices {
            token: self.settings.draft_cost,
            streams: self.running.iter().filter(|sequence| sequence.is_decoding()).count(),
            runs_ahead: self.program.runs_ahead(),
        }
    }

    /// What each running sequence would feed now, with its best draft.
    fn demands(&mut self) -> Vec<Option<Demand>> {
        let (prices, limits) = (self.prices(), self.settings.limits);
        let longest = limits.step_outputs.min(limits.step_tokens) - self.running.len();
        let depth = self.head.as_ref().map_or(0, |head| head.depth(prices));
        let depth = depth.min(longest / prices.streams.max(1));
        let demand =
            |sequence: &mut Sequence| sequence.demand(&self.earlier, prices, longest, depth > 0);
        let mut demands: Vec<_> = self.running.iter_mut().map(demand).collect();
        let Some(head) = self.head.as_mut().filter(|_| depth > 0) else { return demands };

        let clients = self.running.iter_mut().zip(&demands).enumerate().filter_map(
            |(index, (sequence, demand))| Some((index, sequence.client(demand.as_ref()?, depth)?)),
        );
        let (indices, mut clients): (Vec<usize>, Vec<_>) = clients.unzip();
        if clients.is_empty() {
            return demands;
        }
        // Replies need no head, so one that fails is done without.
        let drafts = contain(|| head.draft(&mut clients, depth)).inspect_err(|_| self.head = None);
        for (index, draft) in indices.into_iter().zip(drafts.unwrap_or_default()) {
            demands[index].iter_mut().for_each(|demand| self.running[index].adopt(&draft, demand));
        }
        demands
    }

    fn submit(&mut self) -> Result<bool> {
        let demands = self.demands();
        let grants = scheduler::schedule(&demands, &self.settings.limits);
        let Some(newest) = grants.iter().map(|grant| grant.index).max() else { return Ok(false) };
        let Some(room) = self.room(&grants) else {
            // The newest goes on from its tokens once there is room. One alone always fits.
            let job = self.retire(self.running.len() - 1);
            self.waiting.push_front(job);
            return Ok(false);
        };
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
            grants.iter().map(|&grant| self.running[grant.index].submitted(grant)).collect(),
        );
        for sequence in &mut self.running {
            if sequence.take_snapshot_point() {
                self.cache.snapshot(&mut *self.program, sequence.state, sequence.contents(), room);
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
        let (prices, mut rows) = (self.prices(), 0);
        for (ticket, output) in tickets.into_iter().zip(outputs) {
            rows += ticket.tokens();
            let Some(index) =
                self.running.iter().position(|sequence| Some(sequence.state) == ticket.state)
            else {
                continue;
            };
            let sequence = &mut self.running[index];
            if let Some(head) = &mut self.head {
                head.tick();
                sequence.record_features(ticket, &*self.program, rows - ticket.tokens());
            }
            let ending =
                contain(|| sequence.collected(ticket, output, &mut *self.program, &self.earlier));
            if let Some((head, (proposed, accepted))) =
                self.head.as_mut().zip(sequence.verdict.take())
            {
                head.judge(proposed, accepted, prices);
            }
            if let Some(ending) = ending.transpose() {
                self.end(index, ending);
            }
        }
        Ok(())
    }

    fn end(&mut self, index: usize, ending: Result<FinishReason>) {
        let Sequence { job, scores, .. } = &mut self.running[index];
        let completed = ending.and_then(|reason| {
            contain(|| {
                job.complete(reason, std::mem::take(scores));
                Ok(())
            })
        });
        if let Err(error) = completed {
            let sequence = self.remove(index);
            sequence.job.output.fail(error);
            return self.program.release(sequence.state);
        }
        let job = self.retire(index);
        self.cache.seconds_per_token =
            job.output.seconds_per_token().or(self.cache.seconds_per_token);
        if self.settings.speculation {
            self.earlier.add(job.reply());
        }
    }

    /// Stops running a sequence, and gives what is sure of its state to the cache.
    fn retire(&mut self, index: usize) -> Job {
        let sequence = self.remove(index);
        match self.program.truncate(sequence.state, sequence.held().len()) {
            Ok(()) => self.cache.keep(&mut *self.program, sequence.state, sequence.contents()),
            Err(_) => self.program.release(sequence.state),
        }
        sequence.job
    }

    fn remove(&mut self, index: usize) -> Sequence {
        let mut sequence = self.running.remove(index);
        for ticket in self.steps.iter_mut().flatten() {
            ticket.state.take_if(|state| *state == sequence.state);
        }
        self.head.iter_mut().for_each(|head| head.release(&mut sequence.trail));
        sequence
    }

    /// Fails the running requests and forgets every state, so that the waiting ones start clean.
    fn recover(&mut self, error: Error) -> Result<()> {
        let mut running = std::mem::take(&mut self.running);
        running.iter().for_each(|sequence| sequence.job.output.fail(error.clone()));
        if is_fatal(&error) {
            return Err(error);
        }
        self.drain();
        contain(|| {
            running.iter().for_each(|sequence| self.program.release(sequence.state));
            if let Some(head) = &mut self.head {
                running.iter_mut().for_each(|sequence| head.release(&mut sequence.trail));
            }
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
