//! `emelex memory`

mod knowledge;
mod sessions;

use std::path::Path;

use anyhow::{Result, bail, ensure};
use clap::{Args, Subcommand};
use emelex::Emelex;
use emelex::agent::{AgentSettings, ModelSource};
use emelex::memory::{self, Job, WorkReport};
use serde::Serialize;
use serde_json::json;

use crate::answerer::Answerer;
use crate::interrupt::Runner;
use crate::record;
use crate::terminal::{Terminal, size, table};

#[derive(Subcommand)]
pub enum Memory {
    /// Count what is stored
    Status,
    /// Print the workspace's Sessions and Knowledge as JSON records
    Export {
        /// Those of every workspace
        #[arg(long)]
        all: bool,
    },
    /// Check the database, delete Sessions past `retention_days`, and give back space
    Gc,
    /// Run the waiting jobs, which summarize Sessions and draw Knowledge from them
    Work {
        /// Stop after this many
        #[arg(long, value_name = "N", default_value_t = 16)]
        max_jobs: usize,
    },
    /// List the jobs that have failed for good
    Failures,
    /// Let a failed job run again
    Retry {
        /// Its number
        job: i64,
    },
    /// Manage saved conversations
    #[command(subcommand)]
    Sessions(sessions::Sessions),
    /// Manage what the agent remembers about this workspace
    #[command(subcommand)]
    Knowledge(knowledge::Knowledge),
}

#[derive(Args)]
pub struct Limit {
    /// Show at most this many; 0 shows all
    #[arg(long, value_name = "N", default_value_t = 50)]
    limit: usize,
}

impl Memory {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        let memory = emelex.memory()?;
        match self {
            Self::Status => status(&memory, terminal),
            Self::Export { all } => export(&memory, (!all).then(|| emelex.directory()), terminal),
            Self::Gc => {
                let (deleted, bytes) = (emelex.collect_memory_garbage()?, memory.status()?.bytes);
                terminal.result(
                    &json!({"type": "memory_gc", "deleted_sessions": deleted, "bytes": bytes}),
                    format!(
                        "Deleted {} Sessions. The database takes {}.",
                        deleted.len(),
                        size(bytes)
                    ),
                )
            }
            Self::Work { max_jobs } => work(emelex, &memory, terminal, max_jobs),
            Self::Failures => {
                let row = |job: &Job| {
                    let (kind, error) = (job.kind.as_str().into(), job.error.clone());
                    [job.id.to_string(), kind, job.session_id.clone(), error.unwrap_or_default()]
                };
                let jobs = Listing { kind: "job", items: memory.failed_jobs()?, most: usize::MAX };
                jobs.print(terminal, ["JOB", "KIND", "SESSION", "ERROR"], row, "No job has failed.")
            }
            Self::Retry { job } => {
                memory.retry_job(job)?;
                let text = format!("Job {job} waits for `emelex memory work`.");
                terminal.result(&json!({"type": "job_queued", "id": job}), text)
            }
            Self::Sessions(command) => command.run(emelex, &memory, terminal),
            Self::Knowledge(command) => command.run(emelex.directory(), &memory, terminal),
        }
    }
}

fn status(memory: &memory::Memory, terminal: Terminal) -> Result<()> {
    let (status, path) = (memory.status()?, memory.path().display().to_string());
    let rows = [
        ("Database", format!("{path} ({})", size(status.bytes))),
        ("Sessions", status.sessions.to_string()),
        ("Knowledge", status.knowledge.to_string()),
        ("Pending jobs", status.pending_jobs.to_string()),
        ("Failed jobs", status.failed_jobs.to_string()),
    ];
    let fields = [json!({"path": path}), json!(status)];
    terminal.result(
        &record("memory_status", fields),
        table(&rows.map(|(name, value)| [name.into(), value])),
    )
}

/// This is how data is rescued, so a Session that cannot be read does not hold back the rest.
fn export(memory: &memory::Memory, workspace: Option<&Path>, terminal: Terminal) -> Result<()> {
    let mut unread = Vec::new();
    for session in memory.sessions(workspace, usize::MAX)? {
        match memory.session(&session.id) {
            Ok(record) => sessions::export(&record)?,
            Err(error @ (memory::Error::DamagedSession { .. } | memory::Error::Damaged { .. })) => {
                terminal.warn(error);
                unread.push(session.id);
            }
            Err(error) => bail!(error),
        }
    }
    for entry in memory.list_knowledge(workspace, usize::MAX)? {
        knowledge::export(memory, &entry)?;
    }
    ensure!(unread.is_empty(), "all was exported but the damaged Sessions: {}", unread.join(", "));
    Ok(())
}

fn work(emelex: &Emelex, memory: &memory::Memory, terminal: Terminal, most: usize) -> Result<()> {
    let mut report = WorkReport::default();
    if most > 0 && memory.has_work()? {
        let named = emelex.config().memory.model.as_ref();
        let answerer = Answerer::choose(emelex, terminal, named, None)?;
        keep_private(memory, &answerer.source)?;
        let _spinner = terminal.spinner("Working");
        report = Runner::new()?
            .run(async |cancel| Ok(memory.work(&*answerer.model, most, cancel).await?))?;
    }
    let WorkReport { compacted, distilled, facts, preempted, failed, .. } = &report;
    terminal.result(
        &record("memory_work", [json!(report)]),
        format!(
            "{compacted} compacted, {distilled} distilled into {facts} facts, {preempted} put off, {} failed",
            failed.len()
        ),
    )?;
    let Some(Job { id, error: Some(error), .. }) = failed.first() else { return Ok(()) };
    bail!("job {id} failed: {error}")
}

/// A conversation goes to no one who has not already heard it.
fn keep_private(memory: &memory::Memory, reader: &ModelSource) -> Result<()> {
    if matches!(reader, ModelSource::Local { .. }) {
        return Ok(());
    }
    for Job { session_id, .. } in memory.pending_jobs()? {
        let heard = AgentSettings::of(&memory.session(&session_id)?)?.source;
        let is_same = match (&heard, reader) {
            (ModelSource::Endpoint { url, .. }, ModelSource::Endpoint { url: other, .. }) => {
                url == other
            }
            (ModelSource::External(one), ModelSource::External(other)) => {
                one.program == other.program
            }
            _ => false,
        };
        ensure!(
            is_same,
            "Session {session_id} was held elsewhere, with {heard}, so it is not sent to {reader}; set memory.model to a local model, or delete the Session"
        );
    }
    Ok(())
}

/// Results that may have been cut at `most`, which shows in there being one more.
struct Listing<T> {
    kind: &'static str,
    items: Vec<T>,
    most: usize,
}

impl Limit {
    fn fetch<T>(
        &self,
        kind: &'static str,
        read: impl FnOnce(usize) -> memory::Result<Vec<T>>,
    ) -> Result<Listing<T>> {
        let most = if self.limit == 0 { usize::MAX } else { self.limit };
        Ok(Listing { kind, items: read(most.saturating_add(1))?, most })
    }
}

impl<T: Serialize> Listing<T> {
    fn print<const N: usize>(
        &self,
        terminal: Terminal,
        headings: [&str; N],
        row: impl Fn(&T) -> [String; N],
        if_empty: &str,
    ) -> Result<()> {
        let mut shown = self.items.iter().take(self.most);
        if terminal.json {
            shown.try_for_each(|item| terminal.record(&record(self.kind, [json!(item)])))?;
        } else if self.items.is_empty() {
            terminal.note(if_empty);
        } else {
            let rows: Vec<_> =
                [headings.map(Into::into)].into_iter().chain(shown.map(row)).collect();
            terminal.text(&(table(&rows) + "\n"))?;
        }
        if self.items.len() > self.most {
            terminal.warn(format!("only the first {} are shown; --limit 0 shows all", self.most));
        }
        Ok(())
    }
}
