//! Asking the person at the terminal about a call. The turn's view has already shown it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use console::style;
use emelex::agent::{ApprovalRequest, Approver, Decision, async_trait};
use rustix::fs::{Mode, OFlags};
use rustix::termios::{QueueSelector, tcflush, ttyname};

use super::{Terminal, write_stderr};

/// macOS cannot wait for `/dev/tty` to become readable.
const POLL_INTERVAL: Duration = Duration::from_millis(15);
const MAX_ANSWER_BYTES: usize = 4096;

/// Denies every call if there is no terminal.
pub struct Person(pub Terminal);

#[async_trait]
impl Approver for Person {
    async fn approve(&self, request: &ApprovalRequest) -> Decision {
        let Some(keyboard) = keyboard(self.0) else {
            self.0
                .warn(format!("{} needs approval: use a terminal, or --approve-all", request.name));
            return Decision::Deny("it needs approval, and nobody is there to give it".into());
        };
        // What was typed before the question was asked is no answer to it.
        let _ = tcflush(&keyboard, QueueSelector::IFlush);
        write_stderr(style("Allow? [y/N, or say what to do instead] ").bold().for_stderr());
        let answer = line(keyboard).await;
        match &*answer.trim().to_lowercase() {
            "y" | "yes" => Decision::Approve,
            "" | "n" | "no" => Decision::Deny("the user said no. Do not try it another way".into()),
            _ => Decision::Deny(format!("the user said no, and added: {}", answer.trim())),
        }
    }

    fn can_approve(&self) -> bool {
        can_ask(self.0)
    }
}

pub fn can_ask(terminal: Terminal) -> bool {
    !terminal.json && io::stderr().is_terminal()
}

/// A descriptor of its own, so that dropping the question leaves no reader to steal later input.
fn keyboard(terminal: Terminal) -> Option<File> {
    let name = ttyname(io::stderr(), Vec::new()).unwrap_or_default();
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let paths = [OsStr::from_bytes(name.as_bytes()), "/dev/tty".as_ref()];
    let mut paths = paths.into_iter().filter(|_| can_ask(terminal));
    paths.find_map(|path| rustix::fs::open(path, flags, Mode::empty()).ok()).map(File::from)
}

/// The end of input is an empty line.
async fn line(mut keyboard: File) -> String {
    let mut buffer = vec![0; MAX_ANSWER_BYTES];
    loop {
        match keyboard.read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            Ok(count) if buffer[..count].ends_with(b"\n") => {
                return String::from_utf8_lossy(&buffer[..count]).into();
            }
            _ => {
                write_stderr("\n");
                return String::new();
            }
        }
    }
}
