//! `emelex jobs` and `emelex hpc`

use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Subcommand;
use emelex::Emelex;
use emelex::workflows::jobs::{self, Job, Profile, TICK};
use emelex::workflows::{Event, Workspace};
use serde_json::json;

use crate::record;
use crate::terminal::{Terminal, table};

const MAX_LOG_BYTES: u64 = 16 << 20;

#[derive(Subcommand)]
pub enum Jobs {
    /// Show the jobs of this workspace's runs
    List {
        /// Those of every workspace
        #[arg(long)]
        all: bool,
    },
    /// Show the end of a job's log
    Logs {
        /// Its id, SLURM id or pid
        id: String,
        /// How many lines
        #[arg(short = 'n', long, default_value_t = 50, value_name = "N")]
        lines: usize,
        /// Go on showing it until the job ends
        #[arg(short, long)]
        follow: bool,
    },
    /// Stop jobs; the run that waits for them is told
    Cancel {
        /// Their ids, SLURM ids or pids
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum Hpc {
    /// Show the default HPC profile
    Show,
    /// Check a profile, and make a copy of it the default for every workflow
    Set {
        /// A JSON file
        file: PathBuf,
    },
    /// Go back to running jobs on this machine
    Clear,
}

impl Jobs {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        let here = Workspace::enclosing(emelex.home(), emelex.directory())?;
        let open = || {
            refreshed(
                here.as_ref().context("no workflow has run in this folder, so it has no jobs")?,
                terminal,
            )
        };
        match self {
            Self::List { all } => list(
                &if all { Workspace::all(emelex.home()) } else { Vec::from_iter(here) },
                all,
                terminal,
            ),
            Self::Logs { id, lines, follow } => logs(&mut open()?, &id, lines, follow, terminal),
            Self::Cancel { ids } => {
                let mut jobs = open()?;
                for job in
                    ids.iter().map(|id| jobs.find(id).cloned()).collect::<Result<Vec<_>, _>>()?
                {
                    jobs.cancel(job.id)?;
                    let line = if job.is_live() {
                        format!("Cancelled {}", job.id)
                    } else {
                        format!("{job}")
                    };
                    terminal.result(&json!({"type": "job_cancelled", "id": job.id.to_string(), "was_live": job.is_live()}), line)?;
                }
                Ok(())
            }
        }
    }
}

impl Hpc {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        match self {
            Self::Show => {}
            Self::Set { file } => emelex.store_hpc_profile(Some(&Profile::read(&file)?))?,
            Self::Clear => emelex.store_hpc_profile(None)?,
        }
        let profile = emelex.hpc_profile()?;
        let none = "There is no default HPC profile, so jobs run on this machine.";
        let text = profile.as_ref().map_or(Ok(none.into()), serde_json::to_string_pretty)?;
        terminal.result(&json!({"type": "hpc_profile", "profile": profile}), text)
    }
}

/// The journal with each live job looked at now, since no run may be watching.
fn refreshed(workspace: &Workspace, terminal: Terminal) -> Result<jobs::Jobs> {
    let mut jobs = workspace.jobs()?;
    for notice in jobs.poll()? {
        if let jobs::Notice::Outage(problem) = notice {
            terminal.warn(format!("{problem}; these are the last known states"));
        }
    }
    Ok(jobs)
}

fn list(workspaces: &[Workspace], names_them: bool, terminal: Terminal) -> Result<()> {
    let mut is_empty = true;
    for workspace in workspaces {
        let (jobs, path) = (refreshed(workspace, terminal)?, workspace.path.to_string_lossy());
        let row = |job: &Job| {
            [
                job.id.to_string(),
                job.name().into(),
                job.place(),
                job.owner.run.clone(),
                job.owner.task.clone(),
                job.outcome.to_string(),
            ]
        };
        for job in jobs.all() {
            let more = json!({"run": job.owner.run, "workspace": path, "created": job.created, "ended": job.ended});
            terminal.record(&record("job", [serde_json::to_value(Event::from(job))?, more]))?;
        }
        if !jobs.all().is_empty() && !terminal.json {
            let heading = ["ID", "NAME", "WHERE", "RUN", "TASK", "STATE"].map(String::from);
            let rows: Vec<_> = [heading].into_iter().chain(jobs.all().iter().map(row)).collect();
            terminal.text(&format!(
                "{}{}\n",
                if names_them { format!("{path}\n") } else { String::new() },
                table(&rows)
            ))?;
            is_empty = false;
        }
    }
    if is_empty {
        terminal.note("There are no jobs.");
    }
    Ok(())
}

fn logs(
    jobs: &mut jobs::Jobs,
    id: &str,
    lines: usize,
    follow: bool,
    terminal: Terminal,
) -> Result<()> {
    let show = |text: &str| {
        if terminal.json {
            terminal.record(&json!({"type": "job_log", "text": text}))
        } else {
            terminal.text(text)
        }
    };
    let mut job = jobs.find(id)?.clone();
    let mut shown =
        jobs.open_log(&job).and_then(|log| log.metadata().ok()).map_or(0, |it| it.len());
    let tail = jobs.log_tail(&job, lines, MAX_LOG_BYTES);
    show(&if tail.is_empty() { tail } else { tail + "\n" })?;
    while follow && job.is_live() {
        std::thread::sleep(4 * TICK);
        jobs.poll()?;
        job = jobs.find(id)?.clone();
        if let Some(mut log) = jobs.open_log(&job) {
            let mut more = Vec::new();
            log.seek(SeekFrom::Start(shown))?;
            shown += log.take(MAX_LOG_BYTES).read_to_end(&mut more)? as u64;
            if !more.is_empty() {
                show(&String::from_utf8_lossy(&more))?;
            }
        }
    }
    terminal.note(job);
    Ok(())
}
