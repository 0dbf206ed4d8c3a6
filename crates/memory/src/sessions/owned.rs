//! A Session that this process has, and alone may add to.

use std::path::Path;
use std::sync::Arc;

use emelex_agent::{BoxError, Journal, Message, Summary, ToolCall};
use rusqlite::params;
use serde_json::Value;

use super::{CallRecord, CallState, SessionRecord, delete, find, messages, record};
use crate::database::add_workspace;
use crate::lease::{self, Lease};
use crate::{Error, JobKind, Memory, Result, Time, jobs};

const NOT_RUN: &str = "Not run: Emelex stopped before this call began.";
const UNCERTAIN: &str = "Emelex stopped while this call was running, so it may have had all, some \
    or none of its effects. Check before you repeat it.";
const NAMED_CALL_CHARS: usize = 200;

/// The journal of one Session. Other processes can have it once every clone is dropped.
#[derive(Clone, Debug)]
pub struct OwnedSession {
    id: String,
    lease: Arc<Lease>,
}

impl Memory {
    /// Begins a Session. `settings` is the caller's, and is kept as it is.
    pub fn create_session(
        &self,
        workspace: &Path,
        model: &str,
        settings: &Value,
    ) -> Result<OwnedSession> {
        let (lease, id) = Lease::take(self, |db| {
            let id = format!("{:012x}", fastrand::u64(..1 << 48));
            db.execute(
                "INSERT INTO sessions (id, workspace, model, created_at, updated_at)
                VALUES (?1, ?2, ?3, ?4, ?4)",
                params![id, add_workspace(db, workspace)?, model, Time::now()],
            )?;
            db.execute("INSERT INTO session_settings VALUES (?, ?)", [&id, &settings.to_string()])?;
            Ok((lease::of_session(&id), id))
        })?;
        Ok(OwnedSession { id, lease: lease.into() })
    }

    /// Takes a Session, unless another process has it.
    pub fn own_session(&self, id: &str) -> Result<OwnedSession> {
        let (lease, id) = Lease::take(self, |db| {
            find(db, id).map(|info| (lease::of_session(&info.id), info.id))
        })?;
        Ok(OwnedSession { id, lease: lease.into() })
    }
}

impl OwnedSession {
    /// The Session's whole id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The database that it is in.
    pub fn memory(&self) -> &Memory {
        &self.lease.memory
    }

    /// All of the Session.
    pub fn record(&self) -> Result<SessionRecord> {
        self.memory().session(&self.id)
    }

    /// Closes the calls that a crash left open, without running any, and gives them.
    ///
    /// If one had started, this is an error unless its unknown effects are accepted.
    pub fn recover(&self, accepts_unknown_effects: bool) -> Result<Vec<CallRecord>> {
        self.lease.write(|db| {
            let open = record(db, find(db, &self.id)?)?.open_calls;
            let result = |CallRecord { call, state }: &CallRecord| match state {
                CallState::Planned => Ok(Message::tool(&call.id, NOT_RUN)),
                CallState::Started if accepts_unknown_effects => {
                    Ok(Message::tool(&call.id, UNCERTAIN))
                }
                CallState::Started => {
                    let call = format!("{} {}", call.name, Value::from(call.arguments.clone()));
                    let call = call.chars().take(NAMED_CALL_CHARS).collect();
                    Err(Error::Uncertain { session: self.id.clone(), call })
                }
            };
            let results = open.iter().map(result).collect::<Result<Vec<_>>>()?;
            if !results.is_empty() {
                messages::append(db, &self.id, &results)?;
            }
            Ok(open)
        })
    }

    /// Leaves work for [`Memory::work`], unless it is queued already or there is none to do.
    pub fn queue(&self, kind: JobKind) -> Result<()> {
        self.lease.write(|db| jobs::queue(db, &self.id, kind))
    }

    /// Deletes the Session if nothing was said in it.
    pub fn delete_if_empty(&self) -> Result<()> {
        self.lease.write(|db| match find(db, &self.id)?.message_count {
            0 => delete(db, &self.id),
            _ => Ok(()),
        })
    }
}

impl Journal for OwnedSession {
    fn append(&mut self, messages: &[Message]) -> Result<(), BoxError> {
        Ok(self.lease.write(|db| messages::append(db, &self.id, messages))?)
    }

    fn start(&mut self, _: &ToolCall) -> Result<(), BoxError> {
        Ok(self.lease.write(|db| messages::advance_call(db, &self.id, "started"))?)
    }

    fn summarize(&mut self, summary: &Summary) -> Result<(), BoxError> {
        Ok(self.lease.write(|db| messages::add_summary(db, &self.id, summary))?)
    }
}
