//! A fork-join thread pool for regions that last microseconds.
//!
//! Each thread owns a contiguous share of a region's tasks, so that it streams through memory, and
//! steals from the others when that runs out. A region never waits for a thread that has not
//! started on it, so a busy machine slows the pool down but does not stall it.
#![expect(unsafe_code, reason = "workers borrow the leader's closure")]

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::memory::Buffer;

/// Long enough to span the sampling between two steps; after that a worker sleeps.
const SPIN: Duration = Duration::from_millis(2);

/// Work of fewer floats than this is done sooner than it is handed over.
const GRAIN: usize = 8192;

const IDLE: u8 = 0;
const OFFERED: u8 = 1;
const RUNNING: u8 = 2;
const CLOSED: u8 = 3;

pub struct Pool {
    seats: Arc<[Seat]>,
    workers: Vec<JoinHandle<()>>,
    scratch: Buffer,
}

/// One thread's mailbox, on lines of its own. The leader has the first.
#[derive(Default)]
#[repr(align(128))]
struct Seat {
    status: AtomicU8,
    region: AtomicPtr<Region<'static>>,
    next_task: AtomicUsize,
}

struct Region<'a> {
    work: &'a (dyn Fn(usize, &mut Buffer) + Sync),
    tasks: usize,
    threads: usize,
    panicked: AtomicBool,
}

impl Region<'_> {
    fn share_start(&self, seat: usize) -> usize {
        self.tasks * seat / self.threads
    }

    /// Runs tasks until none is left, starting with those of `own_seat`.
    fn drain(&self, seats: &[Seat], own_seat: usize, scratch: &mut Buffer) {
        let drained = catch_unwind(AssertUnwindSafe(|| {
            for seat in (own_seat..self.threads).chain(0..own_seat) {
                let (next, end) = (&seats[seat].next_task, self.share_start(seat + 1));
                while next.load(Relaxed) < end {
                    let task = next.fetch_add(1, Relaxed);
                    if task < end {
                        (self.work)(task, scratch);
                    }
                }
            }
        }));
        if drained.is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

impl Pool {
    /// The calling thread counts as one of `threads`.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let seats: Arc<[Seat]> = (0..threads).map(|_| Seat::default()).collect();
        let mut pool = Self { seats, workers: Vec::new(), scratch: Buffer::default() };
        for seat in 1..threads {
            let seats = Arc::clone(&pool.seats);
            pool.workers.push(
                std::thread::Builder::new()
                    .name("emelex-cpu".into())
                    .spawn(move || serve(&seats, seat))?,
            );
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.seats.len()
    }

    /// Calls `work` once for each task number, with the running thread's working memory.
    pub fn run(&mut self, tasks: usize, work: &(dyn Fn(usize, &mut Buffer) + Sync)) {
        self.run_sized(tasks, usize::MAX, work);
    }

    /// Like [`Pool::run`], but wakes only as many threads as `floats` of data are worth.
    pub fn run_sized(
        &mut self,
        tasks: usize,
        floats: usize,
        work: &(dyn Fn(usize, &mut Buffer) + Sync),
    ) {
        let threads = self.threads().min(tasks).min(floats / GRAIN);
        if threads <= 1 {
            return (0..tasks).for_each(|task| work(task, &mut self.scratch));
        }
        let region = Region { work, tasks, threads, panicked: AtomicBool::new(false) };
        let seats = &self.seats[..threads];
        for (index, seat) in seats.iter().enumerate() {
            seat.next_task.store(region.share_start(index), Relaxed);
        }
        for (seat, worker) in seats[1..].iter().zip(&self.workers) {
            seat.region.store((&raw const region).cast_mut().cast(), Relaxed);
            seat.status.store(OFFERED, Release);
            worker.thread().unpark();
        }
        region.drain(seats, 0, &mut self.scratch);
        for seat in &seats[1..] {
            if seat.status.load(Relaxed) == OFFERED {
                let _ = seat.status.compare_exchange(OFFERED, IDLE, Relaxed, Relaxed);
            }
            while !spin_until(|| seat.status.load(Acquire) == IDLE) {
                std::thread::yield_now();
            }
        }
        if region.panicked.load(Relaxed) {
            resume_unwind(Box::new("a CPU kernel panicked"));
        }
    }

    /// Hands each item to `work`. `floats` is the size of the whole job.
    pub fn for_each<T: Send>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        floats: usize,
        work: impl Fn(T, &mut Buffer) + Sync,
    ) {
        if floats < 2 * GRAIN {
            return items.into_iter().for_each(|item| work(item, &mut self.scratch));
        }
        let items: Vec<_> = items.into_iter().map(|item| Mutex::new(Some(item))).collect();
        self.run_sized(items.len(), floats, &|task, scratch| {
            if let Some(item) = items[task].lock().unwrap_or_else(PoisonError::into_inner).take() {
                work(item, scratch);
            }
        });
    }

    /// Calls `work` with the number and the contents of each row of `output`.
    pub fn for_rows<T: Send>(
        &mut self,
        output: &mut [T],
        width: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let (floats, rows_a_task) = (output.len(), GRAIN.div_ceil(width));
        self.for_each(
            output.chunks_mut(rows_a_task * width).enumerate(),
            floats,
            |(task, rows), _| {
                for (offset, row) in rows.chunks_mut(width).enumerate() {
                    work(task * rows_a_task + offset, row);
                }
            },
        );
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for (seat, worker) in self.seats[1..].iter().zip(self.workers.drain(..)) {
            seat.status.store(CLOSED, Release);
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

fn serve(seats: &[Seat], own_seat: usize) {
    let seat = &seats[own_seat];
    let mut scratch = Buffer::default();
    loop {
        let called = || seat.status.load(Relaxed) != IDLE;
        let mut idle_since = None;
        while !spin_until(called) {
            if idle_since.get_or_insert_with(Instant::now).elapsed() < SPIN {
                std::thread::yield_now();
            } else {
                std::thread::park();
                idle_since = None;
            }
        }
        match seat.status.compare_exchange(OFFERED, RUNNING, Acquire, Relaxed) {
            Ok(_) => {
                // SAFETY: the leader stored the region before offering it, and cannot leave
                // `run_sized` while this seat is `RUNNING`.
                unsafe { &*seat.region.load(Relaxed) }.drain(seats, own_seat, &mut scratch);
                seat.status.store(IDLE, Release);
            }
            Err(CLOSED) => return,
            Err(_) => {}
        }
    }
}

/// Spins for some tens of microseconds at most, and says whether `ready` came true.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    (0..1024).any(|_| {
        std::hint::spin_loop();
        ready()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whatever_the_thread_count() {
        let mut random = fastrand::Rng::with_seed(1);
        for threads in [1, 2, 3, 33] {
            let mut pool = Pool::new(threads).unwrap();
            for _ in 0..200 {
                let runs: Vec<_> = (0..random.usize(..100)).map(|_| AtomicUsize::new(0)).collect();
                pool.run(runs.len(), &|task, _| _ = runs[task].fetch_add(1, Relaxed));
                assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_leaves_the_pool_usable() {
        let mut pool = Pool::new(3).unwrap();
        assert!(
            catch_unwind(AssertUnwindSafe(|| pool.run(9, &|task, _| assert_ne!(task, 7)))).is_err()
        );
        let total = AtomicUsize::new(0);
        pool.run(9, &|task, _| _ = total.fetch_add(task, Relaxed));
        assert_eq!(total.into_inner(), 36);
    }
}
