//! Deleting snapshots, but not those that Sessions and settings depend on.

use emelex_models::{Garbage, Selector, SnapshotId};

use super::Models;
use crate::config::Config;
use crate::{Error, Result};

impl Models {
    /// Deletes a snapshot, unless a program has it loaded or a stored Session uses it.
    ///
    /// Of a linked one, only the record goes.
    pub fn remove(&self, id: &SnapshotId) -> Result<()> {
        let users = self.session_snapshots()?;
        match users.iter().filter(|used| *used == id).count() {
            0 => self.remove_despite_sessions(id),
            sessions => Err(Error::UsedBySessions { id: id.to_string(), sessions }),
        }
    }

    /// Like [`Self::remove`], though the Sessions cannot go on until it is installed again.
    pub fn remove_despite_sessions(&self, id: &SnapshotId) -> Result<()> {
        Ok(self.store.remove(id)?)
    }

    /// Deletes paused downloads, and the Hub snapshots that a newer one has replaced and that no
    /// program, Session or setting names. With `is_dry_run` it only lists them.
    pub fn collect_garbage(&self, is_dry_run: bool) -> Result<Vec<Garbage>> {
        let config = self.emelex.config();
        let provider = config.provider.model.as_deref().and_then(|model| model.parse().ok());
        // A project's default hides the home's, which still holds everywhere else.
        let home_default = Config::load(self.emelex.home(), None)?.0.default_model;
        let named =
            [config.default_model.clone(), home_default, config.memory.model.clone(), provider];
        let mut kept = self.session_snapshots()?;
        kept.extend(named.into_iter().filter_map(|selector| match selector? {
            Selector::Exact(id) => Some(id),
            Selector::Newest(_) => None,
        }));
        Ok(self.store.collect_garbage(&kept, is_dry_run)?)
    }

    /// The snapshot of each Session in which something was said.
    fn session_snapshots(&self) -> Result<Vec<SnapshotId>> {
        if !self.emelex.has_memory() {
            return Ok(Vec::new());
        }
        let sessions = self.emelex.memory()?.sessions(None, usize::MAX)?;
        let begun = sessions.iter().filter(|session| session.message_count > 0);
        Ok(begun.filter_map(|session| session.model.parse().ok()).collect())
    }
}
