//! Work for a model that can wait until nobody is chatting.

mod distill;
mod work;

use std::time::Duration;

use rusqlite::{Connection, Row, params};
use serde::Serialize;

pub use self::work::WorkReport;
use crate::database::rows;
use crate::{Error, Memory, Result, Time, lease};

pub(crate) const MOST_FAILURES: u32 = 3;
const FIRST_BACKOFF: Duration = Duration::from_secs(30);
const JOB: &str = "SELECT id, session, kind = 'compaction', failures, error FROM jobs";

/// What a job does with its Session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum JobKind {
    /// Writes a Summary of it.
    Compaction,
    /// Draws Knowledge from it.
    Distillation,
}

/// A job that is not done.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Job {
    /// Its number.
    pub id: i64,
    /// The Session that it reads.
    pub session_id: String,
    /// What it does.
    pub kind: JobKind,
    /// How often it has failed. The third time is for good.
    pub failures: u32,
    /// Why it last failed.
    pub error: Option<String>,
}

impl JobKind {
    /// Its name, in lower case.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Compaction => "compaction",
            Self::Distillation => "distillation",
        }
    }
}

impl Memory {
    /// Whether [`Self::work`] would find something to do now.
    pub fn has_work(&self) -> Result<bool> {
        self.read(|db| Ok(next(db, JobKind::Compaction)?.is_some()))
    }

    /// The jobs that will be tried, now or later.
    pub fn pending_jobs(&self) -> Result<Vec<Job>> {
        let sql = format!("{JOB} WHERE failures < ? ORDER BY id");
        self.read(|db| rows(db, &sql, [MOST_FAILURES], read_job))
    }

    /// The jobs that have failed for good.
    pub fn failed_jobs(&self) -> Result<Vec<Job>> {
        let sql = format!("{JOB} WHERE failures >= ? ORDER BY id");
        self.read(|db| rows(db, &sql, [MOST_FAILURES], read_job))
    }

    /// Gives a job that has failed a fresh start.
    pub fn retry_job(&self, id: i64) -> Result<()> {
        let sql =
            "UPDATE jobs SET failures = 0, error = NULL, due_at = 0 WHERE id = ? AND failures > 0";
        self.write(|db| if db.execute(sql, [id])? == 1 { Ok(()) } else { Err(Error::NoJob(id)) })
    }
}

pub(crate) fn queue(db: &Connection, session: &str, kind: JobKind) -> Result<()> {
    let done = match kind {
        JobKind::Compaction => "(SELECT ifnull(max(covers), 0) FROM summaries WHERE session = ?1)",
        JobKind::Distillation => "distilled",
    };
    let sql = format!(
        "INSERT OR IGNORE INTO jobs (session, kind, due_at)
        SELECT id, ?2, 0 FROM sessions WHERE id = ?1 AND messages > {done}"
    );
    db.execute(&sql, [session, kind.as_str()])?;
    Ok(())
}

/// The oldest job that is due and whose Session is idle, of the preferred kind if there is one.
fn next(db: &Connection, preferred: JobKind) -> Result<Option<Job>> {
    let sql = format!("{JOB} WHERE failures < ? AND due_at <= ? ORDER BY kind != ?, id");
    for job in rows(db, &sql, params![MOST_FAILURES, Time::now(), preferred.as_str()], read_job)? {
        if lease::is_free(db, &job.lease())? && job.is_session_idle(db)? {
            return Ok(Some(job));
        }
    }
    Ok(None)
}

impl Job {
    fn lease(&self) -> String {
        format!("job {}", self.id)
    }

    fn is_session_idle(&self, db: &Connection) -> Result<bool> {
        lease::is_free(db, &lease::of_session(&self.session_id))
    }

    fn fail(&mut self, db: &Connection, error: String) -> Result<()> {
        let due_at = Time::now().plus(FIRST_BACKOFF * (1 << self.failures));
        (self.failures, self.error) = (self.failures + 1, Some(error));
        let sql = "UPDATE jobs SET failures = ?, error = ?, due_at = ? WHERE id = ?";
        db.execute(sql, params![self.failures, self.error, due_at, self.id])?;
        Ok(())
    }
}

fn read_job(row: &Row<'_>) -> rusqlite::Result<Job> {
    let (id, session_id, is_compaction, failures, error) = row.try_into()?;
    let kind = if is_compaction { JobKind::Compaction } else { JobKind::Distillation };
    Ok(Job { id, session_id, kind, failures, error })
}
