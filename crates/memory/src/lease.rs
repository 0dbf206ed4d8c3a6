//! One process at a time has a Session or a job.
//!
//! On its own host a lease lasts exactly as long as its process. From other hosts it lasts five
//! minutes after its last renewal. Every write checks the lease, so a process that was wrongly
//! taken for dead can do no harm.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{process, thread};

use rusqlite::{Connection, OptionalExtension, params};
use sysinfo::{Pid, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System};

use crate::{Error, Memory, Result, Time};

const RENEWAL: Duration = Duration::from_secs(60);
const LIFETIME: Duration = Duration::from_secs(300);
/// The system gives a process's start in whole seconds.
const START_SLACK: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Lease {
    pub memory: Memory,
    name: String,
    token: i64,
    /// Dropping this ends the renewals.
    _renewing: Sender<()>,
}

struct Holder {
    host: String,
    boot: String,
    pid: u32,
    renewed_at: Time,
}

impl Lease {
    /// Takes the lease that `choose` names, in the same transaction.
    pub fn take<T>(
        memory: &Memory,
        choose: impl FnOnce(&Connection) -> Result<(String, T)>,
    ) -> Result<(Self, T)> {
        let token = fastrand::i64(..);
        let (name, chosen) = memory.write(|db| {
            let (name, chosen) = choose(db)?;
            ensure_free(db, &name)?;
            db.execute(
                "INSERT OR REPLACE INTO leases VALUES (?, ?, ?, ?, ?, ?)",
                params![name, token, host(), boot(), process::id(), Time::now()],
            )?;
            Ok((name, chosen))
        })?;
        let (renewing, ended) = mpsc::channel();
        let shared = memory.clone();
        thread::spawn(move || {
            while ended.recv_timeout(RENEWAL) == Err(RecvTimeoutError::Timeout) {
                // A lease that lapses shows at the next write.
                let _ = shared.write(|db| renew(db, token));
            }
        });
        Ok((Self { memory: memory.clone(), name, token, _renewing: renewing }, chosen))
    }

    /// Makes a change, provided that the lease is still this process's.
    pub fn write<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        self.memory.write(|db| {
            if renew(db, self.token)? { work(db) } else { Err(Error::LeaseLost(self.name.clone())) }
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // If this fails, the lease ends with the process.
        let sql = "DELETE FROM leases WHERE token = ?";
        let _ = self.memory.write(|db| Ok(db.execute(sql, [self.token])?));
    }
}

pub fn of_session(id: &str) -> String {
    format!("Session {id}")
}

pub fn ensure_free(db: &Connection, name: &str) -> Result<()> {
    let sql = "SELECT host, boot, pid, renewed_at FROM leases WHERE name = ?";
    let holder = db.prepare_cached(sql)?.query_row([name], |row| {
        Ok(Holder {
            host: row.get(0)?,
            boot: row.get(1)?,
            pid: row.get(2)?,
            renewed_at: row.get(3)?,
        })
    });
    match holder.optional()?.filter(Holder::is_alive) {
        Some(Holder { host: at, pid, .. }) => {
            Err(Error::InUse { name: name.into(), is_remote: at != host(), host: at, pid })
        }
        None => Ok(()),
    }
}

pub fn is_free(db: &Connection, name: &str) -> Result<bool> {
    match ensure_free(db, name) {
        Err(Error::InUse { .. }) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

fn renew(db: &Connection, token: i64) -> Result<bool> {
    let sql = "UPDATE leases SET renewed_at = ? WHERE token = ?";
    Ok(db.execute(sql, params![Time::now(), token])? > 0)
}

impl Holder {
    fn is_alive(&self) -> bool {
        let is_recent = self.renewed_at.plus(LIFETIME) > Time::now();
        let moment = |seconds: u64| Time(seconds.cast_signed() * 1000);
        if self.host != host() {
            return is_recent;
        }
        if self.boot != boot() {
            // This host has restarted, unless another one has its name.
            return is_recent && self.renewed_at > moment(System::boot_time());
        }
        let (mut system, pid) = (System::new(), Pid::from_u32(self.pid));
        let wanted = ProcessRefreshKind::nothing().without_tasks();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), true, wanted);
        // A process that started after the last renewal has only inherited the number.
        system.process(pid).is_some_and(|process| {
            process.status() != ProcessStatus::Zombie
                && moment(process.start_time()) <= self.renewed_at.plus(START_SLACK)
        })
    }
}

pub fn host() -> String {
    System::host_name().unwrap_or_default()
}

/// Process numbers mean something only within one boot and one namespace.
#[cfg(target_os = "linux")]
fn boot() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    format!("{} {}", boot.trim(), namespace.display())
}

#[cfg(not(target_os = "linux"))]
fn boot() -> String {
    System::boot_time().to_string()
}
