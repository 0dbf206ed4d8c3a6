//! `shell`.

use std::collections::VecDeque;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use super::spec;
use crate::process::Family;
use crate::{
    Access, Action, Arguments, Context, Tool, ToolResult, ToolSpec, Workspace,
    drop_secret_variables, parse,
};

/// How much is kept of each end of the output.
const KEPT_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub struct Shell {
    pub workspace: Arc<Workspace>,
    pub timeout: Duration,
    pub keep_background: bool,
}

#[derive(Deserialize)]
struct Script {
    command: String,
}

#[derive(Default)]
struct Capture {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    dropped: usize,
}

impl Tool for Shell {
    fn spec(&self) -> ToolSpec {
        spec("shell", "Run a command, or move or delete a file.", &["command"], &[])
    }

    fn prepare(&self, arguments: Arguments, _: &Context) -> ToolResult<Action> {
        let (Script { command }, shell) = (parse(arguments)?, self.clone());
        let (verdict, shown) = (self.workspace.judge(Access::Shell(&command)), command.clone());
        let action = Action::new(async move {
            shell
                .run(&command)
                .await
                .map_err(|error| format!("The command did not start: {error}."))?
        });
        Ok(action.verdict(verdict).showing(shown))
    }
}

impl Shell {
    async fn run(&self, script: &str) -> io::Result<ToolResult> {
        let (workspace, (reader, writer)) = (&self.workspace, io::pipe()?);
        workspace.check_identity()?;
        let mut command = workspace.policy.shell(script, workspace.path())?;
        if command.get_current_dir().is_none() {
            command.current_dir(workspace.path());
        }
        command.envs([("NO_COLOR", "1"), ("PAGER", "cat")]);
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        drop_secret_variables(&mut command);
        let mut reader = pipe::Receiver::from_owned_fd(reader.into())?;
        let mut family = Family::spawn(command)?;

        let (mut capture, mut buffer) = (Capture::default(), vec![0; 1 << 16]);
        let mut timeout = std::pin::pin!(tokio::time::sleep(self.timeout));
        let status = loop {
            tokio::select! {
                status = family.wait() => break Some(status?),
                () = &mut timeout => break None,
                count = more(&mut reader, &mut buffer) => capture.add(&buffer[..count]),
            }
        };
        let had_leftovers = (status.is_none() || !self.keep_background) && family.kill();
        // A daemon may hold the pipe open, so only what is in it already is read.
        for _ in 0..64 {
            let Ok(count @ 1..) = rustix::io::read(&reader, &mut buffer[..]) else { break };
            capture.add(&buffer[..count]);
        }

        let mut output = capture.text();
        let Some(status) = status else {
            let seconds = self.timeout.as_secs();
            return Ok(Err(format!("The command was killed after {seconds} s.\n{output}")));
        };
        if had_leftovers {
            output += "\n[Background processes were killed when the command ended.]";
        }
        Ok(match (status.code(), status.signal().unwrap_or_default()) {
            (Some(0), _) if output.is_empty() => {
                Ok("The command succeeded, with no output.".into())
            }
            (Some(0), _) => Ok(output),
            (Some(code), _) => Err(format!("Exit code {code}.\n{output}")),
            (None, signal) => Err(format!("Killed by signal {signal}.\n{output}")),
        })
    }
}

/// Waits for more output, and for ever once there is none.
async fn more(reader: &mut pipe::Receiver, buffer: &mut [u8]) -> usize {
    match reader.read(buffer).await {
        Ok(count @ 1..) => count,
        _ => std::future::pending().await,
    }
}

impl Capture {
    fn add(&mut self, bytes: &[u8]) {
        let (head, tail) = bytes.split_at(bytes.len().min(KEPT_BYTES - self.head.len()));
        self.head.extend(head);
        self.tail.extend(tail);
        let excess = self.tail.len().saturating_sub(KEPT_BYTES);
        self.tail.drain(..excess);
        self.dropped += excess;
    }

    fn text(mut self) -> String {
        if self.dropped > 0 {
            self.head.extend(format!("\n[{} bytes were not kept]\n", self.dropped).bytes());
        }
        self.head.extend(self.tail);
        String::from_utf8_lossy(&self.head).trim_end().into()
    }
}
