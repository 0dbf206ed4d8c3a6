//! Spreads slow set-up work over the host's cores.

use std::sync::atomic::{AtomicUsize, Ordering};

use emelex_plan::Result;

/// Calls `work` on every item, and stops at the first error.
pub fn try_each<T: Sync>(items: &[T], work: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    let next = AtomicUsize::new(0);
    let drain = || {
        let mut remaining = std::iter::from_fn(|| items.get(next.fetch_add(1, Ordering::Relaxed)));
        remaining.try_for_each(&work).inspect_err(|_| next.store(items.len(), Ordering::Relaxed))
    };
    let threads =
        std::thread::available_parallelism().map_or(1, usize::from).min(items.len()).min(16);
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(drain)).collect();
        workers.into_iter().try_for_each(|worker| {
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}
