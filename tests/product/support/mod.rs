pub mod checkpoint;
pub mod gguf;
mod home;
pub mod hub;
mod pty;
pub mod script;

use std::process::Child;
use std::time::{Duration, Instant};

pub use checkpoint::{Checkpoint, GREETING};
pub use home::{Home, Outcome};
pub use hub::{Fault, Hub, REPO};
pub use pty::Pty;
use rustix::process::{Pid, Signal, kill_process};

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(60);

pub fn press_ctrl_c(child: &Child) {
    kill_process(Pid::from_child(child), Signal::INT).unwrap();
}

#[track_caller]
pub fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "the condition never held");
        std::thread::sleep(Duration::from_millis(5));
    }
}
