//! Child processes that leave nothing behind.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::{self, PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group, setsid};
use sysinfo::{ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind};
use tokio::process::Child;

/// Finds a daemon that has left both its parent and its session.
const MARKER: &str = "EMELEX_COMMAND";
/// A process that waits on a dead file server cannot be killed, and must not hang us.
const PATIENCE: Duration = Duration::from_secs(2);

/// A command in a session of its own, out of reach of the terminal. Dropping it before it has
/// ended kills it with all that it started.
pub struct Family {
    pub child: Child,
    leader: Pid,
    marker: OsString,
    _watchdog: Watchdog,
    has_ended: bool,
}

/// Kills the command's group if the pipe closes first, as it does when this process is killed.
struct Watchdog {
    process: std::process::Child,
    lifeline: PipeWriter,
}

impl Family {
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let mark = format!("{:016x}", fastrand::u64(..));
        command.env(MARKER, &mark);
        let (input, lifeline) = io::pipe()?;
        let watchdog = Command::new("/bin/sh")
            .args(["-c", r#"read group && { read _; kill -s KILL -- "-$group"; }"#])
            .env_clear()
            .stdin(input)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        let watchdog = Watchdog { process: watchdog, lifeline };
        // The command names itself, so that it never runs unwatched.
        let lifeline = watchdog.lifeline.try_clone()?;
        #[expect(unsafe_code, reason = "the standard library cannot start a session")]
        // SAFETY: `setsid` and writing a number to a pipe neither allocate nor take a lock.
        unsafe {
            command.pre_exec(move || writeln!(&lifeline, "{}", setsid()?.as_raw_pid()));
        }
        let child = tokio::process::Command::from(command).kill_on_drop(true).spawn()?;
        let leader = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        let leader = leader.ok_or(io::ErrorKind::NotFound)?;
        let marker = format!("{MARKER}={mark}").into();
        Ok(Self { child, leader, marker, _watchdog: watchdog, has_ended: false })
    }

    /// Waits for the command itself. What it left running is then no longer killed on drop.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        let status = self.child.wait().await?;
        self.has_ended = true;
        Ok(status)
    }

    /// Kills what is running and waits until it is gone. Says whether there was anything.
    ///
    /// Once the command has ended by itself, daemons are spared, such as a build server.
    pub fn kill(&mut self) -> bool {
        let (started, mut was_any) = (Instant::now(), false);
        loop {
            // They are listed first, since killing a parent hides its children.
            let members = self.members();
            if members.is_empty() || started.elapsed() > PATIENCE {
                return was_any;
            }
            let _ = kill_process_group(self.leader, Signal::KILL);
            for member in members {
                let _ = kill_process(member, Signal::KILL);
            }
            was_any = true;
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn members(&self) -> Vec<Pid> {
        let environments = if self.has_ended { UpdateKind::Never } else { UpdateKind::Always };
        let wanted = ProcessRefreshKind::nothing().without_tasks().with_environ(environments);
        let mut system = System::new();
        system.refresh_processes_specifics(ProcessesToUpdate::All, true, wanted);
        let session = sysinfo::Pid::from_u32(self.leader.as_raw_pid().cast_unsigned());
        let mut members = HashSet::new();
        loop {
            let known = members.len();
            for (&id, process) in system.processes() {
                let is_member = process.session_id() == Some(session)
                    || process.environ().contains(&self.marker)
                    || process.parent().is_some_and(|parent| members.contains(&parent));
                if is_member && process.status() != ProcessStatus::Zombie {
                    members.insert(id);
                }
            }
            if members.len() == known {
                let ids = members.into_iter().map(|id| id.as_u32().cast_signed());
                return ids.filter_map(Pid::from_raw).collect();
            }
        }
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        if !self.has_ended {
            self.kill();
            let _ = self.child.try_wait();
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
