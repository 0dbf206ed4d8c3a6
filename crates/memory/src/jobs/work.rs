//! Doing the jobs.

use std::time::Duration;

use emelex_agent::{Cancel, LanguageModel, Role, Summary, summarize};
use rusqlite::{Connection, params};
use serde::Serialize;

use super::distill::{Fact, distill};
use super::{Job, JobKind, next, queue};
use crate::lease::Lease;
use crate::{Error, Memory, Result, knowledge, sessions};

/// How often a job looks whether its Session has been resumed.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// What [`Memory::work`] did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct WorkReport {
    /// The compactions that were done.
    pub compacted: usize,
    /// The distillations that were done.
    pub distilled: usize,
    /// The facts that those found.
    pub facts: usize,
    /// The jobs that gave way to a chat, and wait again.
    pub preempted: usize,
    /// The jobs that failed.
    pub failed: Vec<Job>,
}

enum Product {
    Summary(Option<Summary>),
    Facts { facts: Vec<Fact>, messages: usize },
}

impl Memory {
    /// Does up to `most` jobs: a compaction first, then the two kinds in turn.
    ///
    /// A job that is cancelled, or whose Session is resumed meanwhile, waits again at no cost to it.
    pub async fn work(
        &self,
        model: &dyn LanguageModel,
        most: usize,
        cancel: &Cancel,
    ) -> Result<WorkReport> {
        let (mut report, mut preferred) = (WorkReport::default(), JobKind::Compaction);
        for _ in 0..most {
            let claim = Lease::take(self, |db| {
                next(db, preferred)?.map(|job| (job.lease(), job)).ok_or(Error::NoJob(0))
            });
            let (lease, mut job) = match claim {
                Err(Error::NoJob(_)) => break,
                claim => claim?,
            };
            preferred = match job.kind {
                JobKind::Compaction => JobKind::Distillation,
                JobKind::Distillation => JobKind::Compaction,
            };
            let product = self.produce_while_idle(&job, model, cancel).await;
            if cancel.is_cancelled() {
                return Err(emelex_agent::Error::Cancelled.into());
            }
            lease.write(|db| {
                let is_wanted = db.prepare("SELECT 1 FROM jobs WHERE id = ?")?.exists([job.id])?;
                match product {
                    _ if !is_wanted => {}
                    _ if !job.is_session_idle(db)? => report.preempted += 1,
                    Err(Error::Model(emelex_agent::Error::Cancelled)) => report.preempted += 1,
                    Ok(product) => product.store(db, &job, &mut report)?,
                    Err(error) => {
                        job.fail(db, error.to_string())?;
                        report.failed.push(job);
                    }
                }
                Ok(())
            })?;
        }
        Ok(report)
    }

    async fn produce_while_idle(
        &self,
        job: &Job,
        model: &dyn LanguageModel,
        cancel: &Cancel,
    ) -> Result<Product> {
        let stop = cancel.child_token();
        let mut producing = std::pin::pin!(self.produce(job, model, &stop));
        loop {
            match tokio::time::timeout(WATCH_INTERVAL, &mut producing).await {
                Ok(product) => return product,
                Err(_) if self.read(|db| job.is_session_idle(db))? => {}
                Err(_) => stop.cancel(),
            }
        }
    }

    async fn produce(
        &self,
        job: &Job,
        model: &dyn LanguageModel,
        cancel: &Cancel,
    ) -> Result<Product> {
        let session = &job.session_id;
        let (transcript, distilled): (_, usize) = self.read(|db| {
            let sql = "SELECT distilled FROM sessions WHERE id = ?";
            Ok((
                sessions::transcript(db, session)?,
                db.query_row(sql, [session], |row| row.get(0))?,
            ))
        })?;
        let messages = &transcript.messages;
        if job.kind == JobKind::Distillation {
            let new = messages.get(distilled..).unwrap_or_default();
            let facts = distill(model, session, new, cancel).await?;
            return Ok(Product::Facts { facts, messages: messages.len() });
        }
        // A turn that a crash broke off may still get results, so it is left as it is.
        let answer = messages
            .iter()
            .rposition(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
        Ok(Product::Summary(
            match answer.map(|at| at + 1).filter(|&end| end > transcript.covered()) {
                Some(covers) => Some(
                    summarize(model, &transcript, covers, Some(session.clone()), cancel).await?,
                ),
                None => None,
            },
        ))
    }
}

impl Product {
    fn store(self, db: &Connection, job: &Job, report: &mut WorkReport) -> Result<()> {
        let session = &job.session_id;
        db.execute("DELETE FROM jobs WHERE id = ?", [job.id])?;
        match self {
            Self::Summary(summary) => {
                summary
                    .iter()
                    .try_for_each(|summary| sessions::add_summary(db, session, summary))?;
                report.compacted += 1;
            }
            Self::Facts { facts, messages } => {
                let sql = "UPDATE sessions SET distilled = ? WHERE id = ? RETURNING workspace";
                let workspace = db.query_row(sql, params![messages, session], |row| row.get(0))?;
                for Fact { key, text } in &facts {
                    knowledge::add(db, workspace, key, text, Some(session))?;
                }
                // A whole chat may have come and gone meanwhile.
                queue(db, session, JobKind::Distillation)?;
                (report.distilled, report.facts) =
                    (report.distilled + 1, report.facts + facts.len());
            }
        }
        Ok(())
    }
}
