//! Sessions, Summaries and Knowledge.

use std::time::Duration;

pub use emelex_memory::*;

use crate::Emelex;

const FOLDER: &str = "memory";

impl Emelex {
    /// Opens the home's database, creating it if need be.
    pub fn memory(&self) -> crate::Result<Memory> {
        Ok(Memory::open(&self.home().join(FOLDER))?)
    }

    pub(crate) fn has_memory(&self) -> bool {
        self.home().join(FOLDER).exists()
    }

    /// Deletes a Session, and what it has left in the prompt cache.
    pub fn delete_session(&self, id: &str) -> crate::Result<SessionInfo> {
        let deleted = self.memory()?.delete_session(id)?;
        self.forget_conversation(&deleted.id)?;
        Ok(deleted)
    }

    /// Deletes the Sessions that are empty or past `retention_days`, and shrinks the database.
    /// Gives their ids.
    pub fn collect_memory_garbage(&self) -> crate::Result<Vec<String>> {
        let days = self.config().memory.retention_days;
        let retention = days.map(|days| Duration::from_secs(days.get().saturating_mul(86_400)));
        let deleted = self.memory()?.collect_garbage(retention)?;
        deleted.iter().try_for_each(|id| self.forget_conversation(id))?;
        Ok(deleted)
    }
}
