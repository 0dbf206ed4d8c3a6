//! `--detach`: the same command again, in a session of its own.

use std::ffi::OsString;
use std::io::{Seek, Write};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use emelex::workflows::{Workflow, process};
use serde_json::json;

use crate::terminal::Terminal;

/// Returns once the run owns its workspace, or fails as the run did.
pub fn start(workflow: &Workflow, terminal: Terminal) -> Result<()> {
    let records = workflow.workspace.records()?;
    let (log, path) = tempfile::Builder::new()
        .prefix("detached-")
        .suffix(".log")
        .tempfile_in(records.path())?
        .keep()?;
    let (signal, mut flag) = (path.with_extension("started"), OsString::from("--detached="));
    flag.push(&signal);
    let mut arguments: Vec<_> = env::args_os().skip(1).collect();
    *arguments
        .iter_mut()
        .find(|word| *word == "--detach")
        .context("--detach must be a word of its own")? = flag;
    // The request may have come from standard input, which has been read.
    let mut request = tempfile::tempfile()?;
    request.write_all(workflow.source.text.as_bytes()).and_then(|()| request.rewind())?;

    let mut command = Command::new(env::current_exe()?);
    command.args(arguments).stdin(request).stdout(log.try_clone()?).stderr(log);
    let mut child = process::detach(&mut command).spawn()?;
    loop {
        let has_ended = child.try_wait()?.is_some();
        if fs::remove_file(&signal).is_ok() {
            break;
        } else if has_ended {
            bail!("{}", fs::read_to_string(&path)?.trim().trim_start_matches("error: "));
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    let (pid, host) = (child.id(), process::host());
    terminal.result(
        &json!({"type": "detached", "pid": pid, "host": host, "log": path.to_string_lossy()}),
        format!("Running as process {pid} on {host}; `kill -INT {pid}` stops it. Its output goes to\n{}", path.display()),
    )
}
