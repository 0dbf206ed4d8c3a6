//! The database as a whole: its counts, and giving space back.

use std::time::Duration;

use serde::Serialize;

use crate::database::rows;
use crate::jobs::MOST_FAILURES;
use crate::{Memory, Result, Time, lease};

/// What the database holds, over all workspaces.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The size of its file.
    pub bytes: u64,
    /// Its Sessions.
    pub sessions: usize,
    /// Its Knowledge entries.
    pub knowledge: usize,
    /// The jobs that are waiting or running.
    pub pending_jobs: usize,
    /// The jobs that have failed for good.
    pub failed_jobs: usize,
}

impl Memory {
    /// Counts what is stored.
    pub fn status(&self) -> Result<Status> {
        let sql = "SELECT (SELECT count(*) FROM sessions), (SELECT count(*) FROM knowledge),
            (SELECT count(*) FROM jobs WHERE failures < ?1),
            (SELECT count(*) FROM jobs WHERE failures >= ?1)";
        let (sessions, knowledge, pending_jobs, failed_jobs) =
            self.read(|db| Ok(db.query_row(sql, [MOST_FAILURES], |row| row.try_into())?))?;
        Ok(Status { bytes: self.bytes(), sessions, knowledge, pending_jobs, failed_jobs })
    }

    /// Checks the whole database, deletes the Sessions that are empty or have gone unused for
    /// `retention`, and shrinks the file. Gives the ids of the deleted Sessions.
    pub fn collect_garbage(&self, retention: Option<Duration>) -> Result<Vec<String>> {
        self.check()?;
        let oldest = retention.map_or(Time(i64::MIN), |retention| Time::now().minus(retention));
        let deleted = self.write(|db| {
            let sql = "SELECT id FROM sessions WHERE messages = 0 OR updated_at < ?";
            let mut deleted = Vec::new();
            for id in rows(db, sql, [oldest], |row| row.get::<_, String>(0))? {
                if lease::is_free(db, &lease::of_session(&id))? {
                    crate::sessions::delete(db, &id)?;
                    deleted.push(id);
                }
            }
            db.execute("INSERT INTO knowledge_index (knowledge_index) VALUES ('optimize')", [])?;
            Ok(deleted)
        })?;
        self.with(|connection| Ok(connection.execute_batch("VACUUM")?))?;
        Ok(deleted)
    }
}
