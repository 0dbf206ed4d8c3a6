//! Jobs that are processes on this machine.

use std::fs::File;
use std::io::Write;
use std::process::{Child, Command, Stdio};

use emelex_sandbox::process::{self, Identity};
use emelex_sandbox::{Folder, Sandbox};

use crate::job::Runner;
use crate::slurm::drop_job_variables;
use crate::wrapper::{Files, WRAPPER};
use crate::{Job, Outcome, Result, State};

/// Starts a job's wrapper, which does nothing until `save` has recorded its process.
pub fn start(
    job: &mut Job,
    sandbox: &Sandbox,
    journal: &Folder,
    save: impl Fn(&Job) -> Result<()>,
) -> Result<Child> {
    let files = Files::new(journal, job.id);
    let log = File::create(files.path("wrapper.log"))?;
    let mut command = Command::new(sandbox.find_program("bash").unwrap_or("/bin/bash".into()));
    command.arg(files.path(WRAPPER)).current_dir(files.path(""));
    command.stdin(Stdio::piped()).stdout(log.try_clone()?).stderr(log);
    let mut child = process::detach(drop_job_variables(&mut command)).spawn()?;
    job.runner = Runner::Local { processes: Identity::of(child.id()).into_iter().collect() };
    save(job)?;
    child.stdin.take().map_or(Ok(()), |mut gate| gate.write_all(b"go\n"))?;
    job.outcome = State::Running.into();
    Ok(child)
}

/// Brings a job up to date, and says whether it was journalled but never ran.
///
/// Finding the new children of a tagged process reads every process, and waits for `may_search`.
pub fn poll(job: &mut Job, journal: &Folder, may_search: bool) -> bool {
    let Runner::Local { processes } = &mut job.runner else { return false };
    let files = Files::new(journal, job.id);
    let is_alive = processes.first().map_or(Some(false), Identity::is_alive);
    if job.request.is_none() {
        let is_any_alive = processes.iter().any(|process| process.is_alive() == Some(true));
        if is_alive.is_some() && (may_search || !is_any_alive) {
            let tree = Identity::tree(processes);
            processes.truncate(1);
            job.outcome = if tree.is_empty() { State::Vanished } else { State::Running }.into();
            let leader = processes.first().cloned();
            processes.extend(tree.into_iter().filter(|process| Some(process) != leader.as_ref()));
        }
        return false;
    }
    // The exit file is read after the process was looked for, since it is written before that ends.
    job.outcome = match (files.exit_code(None), is_alive, processes.first()) {
        (Some(code), ..) => Outcome::exited(code),
        (None, Some(true), _)
            if job.outcome.state == State::Starting && files.started().is_none() =>
        {
            return false;
        }
        (None, Some(true), _) => State::Running.into(),
        (None, None, Some(process)) => {
            Outcome::from(State::Running).with_detail(format!("on {}", process.host))
        }
        _ if job.outcome.state == State::Starting && files.started().is_none() => return true,
        (_, _, Some(process)) if !process.is_on_this_boot() => {
            Outcome::from(State::Vanished).with_detail("the machine was restarted")
        }
        _ => Outcome::from(State::Vanished).with_detail("it was killed"),
    };
    false
}
