//! One run to a repository, whatever home or host it comes from.
//!
//! A file lock settles it on one host. Cluster file systems may keep locks to a host, so the file also
//! names its holder, who keeps its date fresh.

use std::fs::{File, TryLockError};
use std::io::{Read, Seek, Write};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use emelex_sandbox::process::Identity;

use crate::{Error, Result};

const HEARTBEAT: Duration = Duration::from_secs(20);
const STALE_AFTER: Duration = Duration::from_secs(120);
/// A killed run's children hold its lock until they have loaded their own programs.
const HANDOVER: Duration = Duration::from_millis(500);

pub struct Lease {
    file: File,
    _heartbeat: mpsc::Sender<()>,
}

impl Lease {
    pub fn take(git_folder: &Path) -> Result<Self> {
        let path = git_folder.join("emelex-lease");
        let mut file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let (start, is_locked) =
            (Instant::now(), || matches!(file.try_lock(), Err(TryLockError::WouldBlock)));
        let mut is_held = is_locked();
        while is_held && start.elapsed() < HANDOVER {
            thread::sleep(HANDOVER / 20);
            is_held = is_locked();
        }
        let mut text = String::new();
        file.read_to_string(&mut text)?;
        let holder = serde_json::from_str::<Identity>(&text).ok();
        let is_fresh = !file.metadata()?.modified()?.elapsed().is_ok_and(|age| age > STALE_AFTER);
        if is_held || holder.as_ref().is_some_and(|holder| holder.is_alive().unwrap_or(is_fresh)) {
            let holder = holder.map(|holder| format!("process {} on {}", holder.pid, holder.host));
            return Err(Error::Busy(holder.unwrap_or("it is just starting".into())));
        }
        file.set_len(0).and_then(|()| file.rewind())?;
        file.write_all(emelex_jobs::json::text(&Identity::of(std::process::id()))?.as_bytes())?;
        file.sync_all()?;
        let (beating, (heartbeat, stopped)) = (file.try_clone()?, mpsc::channel());
        thread::spawn(move || {
            while stopped.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                let _ = beating.set_modified(SystemTime::now());
            }
        });
        Ok(Self { file, _heartbeat: heartbeat })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _ = self.file.set_len(0).and_then(|()| self.file.unlock());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_holder_on_another_host_counts_until_its_heartbeat_stops() {
        let folder = tempfile::tempdir().unwrap();
        let lease = Lease::take(folder.path()).unwrap();
        assert!(matches!(Lease::take(folder.path()), Err(Error::Busy(_))));
        drop(lease);
        let mut file = File::create(folder.path().join("emelex-lease")).unwrap();
        file.write_all(br#"{"pid": 7, "host": "far away", "boot": "", "start": ""}"#).unwrap();
        assert!(
            Lease::take(folder.path()).err().unwrap().to_string().contains("process 7 on far away")
        );
        file.set_modified(SystemTime::now() - 2 * STALE_AFTER).unwrap();
        Lease::take(folder.path()).unwrap();
    }
}
