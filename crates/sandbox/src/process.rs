//! Starting, recognising and ending processes.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde::{Deserialize, Serialize};

/// How long a process has to end after it is asked to.
const GRACE: Duration = Duration::from_secs(3);
const LONGEST_NAP: Duration = Duration::from_millis(20);

static BOOT: LazyLock<String> = LazyLock::new(system::boot_id);

/// One process. A pid alone is reused, and means nothing on another host or after a reboot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The process id.
    pub pid: u32,
    /// The machine.
    pub host: String,
    boot: String,
    start: String,
}

impl Identity {
    /// The process that has `pid` now.
    pub fn of(pid: u32) -> Option<Self> {
        Some(Self { pid, host: host(), boot: BOOT.clone(), start: system::status(pid)?.start })
    }

    /// Whether the process runs. Only its own host can tell.
    pub fn is_alive(&self) -> Option<bool> {
        (self.host == host()).then(|| Self::of(self.pid).as_ref() == Some(self))
    }

    /// Whether the process started on this machine since its last reboot.
    pub fn is_on_this_boot(&self) -> bool {
        self.boot == *BOOT
    }

    /// Every process beneath one of `roots`, and those of `roots` that still run.
    pub fn tree(roots: &[Self]) -> Vec<Self> {
        let mut tree: Vec<_> =
            roots.iter().filter(|root| root.is_alive() == Some(true)).cloned().collect();
        let mut others = system::parents();
        others.retain(|(pid, _)| tree.iter().all(|known| known.pid != *pid));
        let mut next = 0;
        while let Some(parent) = tree.get(next).map(|known| known.pid) {
            let children = others.extract_if(.., |(_, of)| *of == parent);
            tree.extend(children.filter_map(|(pid, _)| Self::of(pid)));
            next += 1;
        }
        tree
    }

    /// Ends the process with all beneath it and in its group: politely, and then by force.
    pub fn end(&self) {
        let tree = Self::tree(std::slice::from_ref(self));
        let send = |signal| {
            for process in tree.iter().filter(|process| process.is_alive() == Some(true)) {
                let _ =
                    Pid::from_raw(process.pid.cast_signed()).map(|pid| kill_process(pid, signal));
            }
            if let Some(group) = Pid::from_raw(self.pid.cast_signed()).filter(|_| !tree.is_empty())
            {
                let _ = kill_process_group(group, signal);
            }
        };
        send(Signal::TERM);
        let start = Instant::now();
        while start.elapsed() < GRACE && tree.iter().any(|it| it.is_alive() == Some(true)) {
            std::thread::sleep(LONGEST_NAP);
        }
        send(Signal::KILL);
    }
}

/// This machine's name.
pub fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Gives a command a session of its own, so that neither Ctrl-C nor a logout reaches it.
#[expect(unsafe_code, reason = "the standard library has no stable setsid")]
pub fn detach(command: &mut Command) -> &mut Command {
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) }
}

/// Like [`detach`], but on Linux the command is told to end when the thread that starts it does.
#[cfg_attr(target_os = "linux", expect(unsafe_code, reason = "it must be set in the child"))]
pub fn tether(command: &mut Command) -> &mut Command {
    #[cfg(target_os = "linux")]
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe {
        command
            .pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?));
    }
    detach(command)
}

/// Waits for a child, or ends it with its whole tree and returns nothing once `gives_up` says so.
pub fn wait(
    child: &mut Child,
    mut gives_up: impl FnMut() -> bool,
) -> io::Result<Option<ExitStatus>> {
    let mut nap = Duration::from_micros(500);
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        if gives_up() {
            Identity::of(child.id()).inspect(|process| process.end());
            return child.wait().map(|_| None);
        }
        std::thread::sleep(nap);
        nap = (nap * 5 / 4).min(LONGEST_NAP);
    }
}

struct Status {
    parent: u32,
    start: String,
}

#[cfg(target_os = "linux")]
mod system {
    use std::fs;

    use super::Status;

    pub fn boot_id() -> String {
        fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
    }

    pub fn status(pid: u32) -> Option<Status> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The name before these fields may hold spaces and brackets.
        let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let (state, parent, start) = (fields.first()?, fields.get(1)?, fields.get(19)?);
        (*state != "Z").then_some(Status { parent: parent.parse().ok()?, start: (*start).into() })
    }

    pub fn parents() -> Vec<(u32, u32)> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.filter_map(|pid| Some((pid, status(pid)?.parent))).collect()
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::process::Command;

    use super::Status;

    fn output(program: &str, arguments: &[&str]) -> String {
        let output =
            Command::new(program).args(arguments).env("TZ", "UTC").env("LC_ALL", "C").output();
        output.map(|it| String::from_utf8_lossy(&it.stdout).trim().into()).unwrap_or_default()
    }

    fn processes(selection: &[&str]) -> Vec<(u32, Status)> {
        let table = output("/bin/ps", &[selection, &["-o", "pid=,ppid=,state=,lstart="]].concat());
        let row = |line: &str| {
            let mut fields = line.split_whitespace();
            let (pid, parent) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
            let is_zombie = fields.next()?.starts_with('Z');
            (!is_zombie).then(|| (pid, Status { parent, start: fields.collect() }))
        };
        table.lines().filter_map(row).collect()
    }

    pub fn boot_id() -> String {
        output("/usr/sbin/sysctl", &["-n", "kern.bootsessionuuid"])
    }

    pub fn status(pid: u32) -> Option<Status> {
        processes(&["-p", &pid.to_string()]).pop().map(|(_, status)| status)
    }

    pub fn parents() -> Vec<(u32, u32)> {
        processes(&["-ax"]).into_iter().map(|(pid, status)| (pid, status.parent)).collect()
    }
}
