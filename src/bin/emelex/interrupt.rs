//! Ctrl-C. It cancels the task in hand if there is one, and otherwise ends the process.
//!
//! Ending at once is safe because the store survives a crash at any point.

use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use emelex::agent::Cancel;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

pub const EXIT_STATUS: u8 = 130;

static TASK: Mutex<Option<oneshot::Sender<()>>> = Mutex::new(None);

/// The user pressed Ctrl-C.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

pub fn watch() -> Result<()> {
    let handler = || {
        if replace_task(None).is_none_or(|task| task.send(()).is_err()) {
            crate::terminal::restore();
            std::process::exit(EXIT_STATUS.into());
        }
    };
    ctrlc::set_handler(handler).context("cannot watch for Ctrl-C")
}

/// Runs `task` on this thread. Ctrl-C drops it and gives [`Interrupted`].
pub fn block_on<T>(task: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let interrupted = next();
    let outcome = runtime.block_on(async {
        tokio::select! {
            biased;
            _ = interrupted => Err(Interrupted.into()),
            outcome = task => outcome,
        }
    });
    runtime.shutdown_background();
    outcome
}

/// Runs tasks one after another, and keeps their connections and child processes in between.
pub struct Runner(Option<Runtime>);

impl Runner {
    pub fn new() -> Result<Self> {
        Ok(Self(Some(tokio::runtime::Builder::new_current_thread().enable_all().build()?)))
    }

    /// Ctrl-C asks the task to stop, and waits for it to clean up. A second one ends the process.
    pub fn run<T>(&self, task: impl AsyncFnOnce(&Cancel) -> Result<T>) -> Result<T> {
        let (cancel, interrupted) = (Cancel::new(), next());
        let watch = async {
            let _ = interrupted.await;
            cancel.cancel();
            std::future::pending().await
        };
        let outcome = self.0.as_ref().context("the runtime has stopped")?.block_on(async {
            tokio::select! {
                biased;
                never = watch => never,
                // The task may cancel itself, which is no interruption.
                outcome = async { task(&cancel.child_token()).await } => outcome,
            }
        });
        outcome.map_err(|error| if cancel.is_cancelled() { Interrupted.into() } else { error })
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        // A search that hangs on a dead file server must not keep the process.
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// Takes the next Ctrl-C, for as long as the result is kept.
pub fn next() -> oneshot::Receiver<()> {
    let (sender, interrupted) = oneshot::channel();
    replace_task(Some(sender));
    interrupted
}

fn replace_task(task: Option<oneshot::Sender<()>>) -> Option<oneshot::Sender<()>> {
    std::mem::replace(&mut TASK.lock().unwrap_or_else(PoisonError::into_inner), task)
}
