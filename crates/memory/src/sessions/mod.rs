//! Sessions: conversations that outlive their process.

mod messages;
mod owned;

use std::path::{Path, PathBuf};

use emelex_agent::{Message, ToolCall, Transcript};
use rusqlite::{Connection, Row, params};
use serde::Serialize;
use serde_json::Value;

pub(crate) use self::messages::{add_summary, transcript};
pub use self::owned::OwnedSession;
use crate::database::{limit, lossy, path_at, rows, workspace_id};
use crate::{Error, Memory, Result, Time, lease};

const INFO: &str = "SELECT s.id, w.path, model, title, messages, created_at, updated_at
    FROM sessions s JOIN workspaces w ON w.id = s.workspace";
const SHORTEST_PREFIX: usize = 4;

/// A Session, without its contents.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SessionInfo {
    /// Its name. The first four characters or more do too, if no other has them.
    pub id: String,
    /// The folder that it works in.
    #[serde(serialize_with = "lossy")]
    pub workspace: PathBuf,
    /// The model that answers in it.
    pub model: String,
    /// The start of its first message.
    pub title: String,
    /// How many messages it has.
    pub message_count: usize,
    /// When it began.
    pub created_at_ms: Time,
    /// When its last message was saved.
    pub updated_at_ms: Time,
}

/// All of a Session.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SessionRecord {
    /// What lists show.
    pub info: SessionInfo,
    /// What it was created with, which never changes.
    pub settings: Value,
    /// Its messages, and its latest Summary.
    pub transcript: Transcript,
    /// The calls that have no result yet.
    pub open_calls: Vec<CallRecord>,
}

/// A call, and how far it got.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CallRecord {
    /// What the model asked for.
    #[serde(flatten)]
    pub call: ToolCall,
    /// How far it got.
    pub state: CallState,
}

/// How far a call without a result got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CallState {
    /// It has had no effect.
    Planned,
    /// It may have had any of its effects.
    Started,
}

impl Memory {
    /// The Sessions of a workspace, or of all, with the last used first.
    pub fn sessions(&self, workspace: Option<&Path>, most: usize) -> Result<Vec<SessionInfo>> {
        self.read(|db| {
            let id = workspace.map(|path| workspace_id(db, path)).transpose()?;
            let filter = if id.is_some() { "workspace = ?" } else { "? IS NULL" };
            let sql =
                format!("{INFO} WHERE {filter} ORDER BY updated_at DESC, s.rowid DESC LIMIT ?");
            rows(db, &sql, params![id, limit(most)], read_info)
        })
    }

    /// The Session of a workspace in which something was last said.
    pub fn latest_session(&self, workspace: &Path) -> Result<Option<SessionInfo>> {
        let sql = format!(
            "{INFO} WHERE workspace = ? AND messages > 0 ORDER BY updated_at DESC, s.rowid DESC LIMIT 1"
        );
        self.read(|db| Ok(rows(db, &sql, [workspace_id(db, workspace)?], read_info)?.pop()))
    }

    /// Reads a Session, whether or not a process has it, and checks it against its hashes.
    pub fn session(&self, id: &str) -> Result<SessionRecord> {
        self.read(|db| record(db, find(db, id)?))
    }

    /// Deletes a Session that no process has. Knowledge that was drawn from it stays.
    pub fn delete_session(&self, id: &str) -> Result<SessionInfo> {
        self.write(|db| {
            let info = find(db, id)?;
            lease::ensure_free(db, &lease::of_session(&info.id))?;
            delete(db, &info.id)?;
            Ok(info)
        })
    }
}

pub(crate) fn delete(db: &Connection, id: &str) -> Result<()> {
    db.execute("DELETE FROM sessions WHERE id = ?", [id])?;
    db.execute("DELETE FROM leases WHERE name = ?", [lease::of_session(id)])?;
    Ok(())
}

fn find(db: &Connection, id: &str) -> Result<SessionInfo> {
    let sql = format!("{INFO} WHERE s.id BETWEEN ?1 AND ?1 || '~' LIMIT 2");
    match <[_; 1]>::try_from(rows(db, &sql, [id], read_info)?) {
        Ok([info]) if id.len() >= SHORTEST_PREFIX => Ok(info),
        _ => Err(Error::NoSession(id.into())),
    }
}

fn record(db: &Connection, info: SessionInfo) -> Result<SessionRecord> {
    let transcript = transcript(db, &info.id)?;
    let sql = "SELECT json FROM session_settings WHERE session = ?";
    let settings: String = db.query_row(sql, [&info.id], |row| row.get(0))?;
    let damaged = |position| Error::DamagedSession { session: info.id.clone(), position };
    let settings = serde_json::from_str(&settings).map_err(|_| damaged(0))?;
    if transcript.messages.len() != info.message_count {
        return Err(damaged(transcript.messages.len()));
    }
    let open_calls = open_calls(db, &info.id, &transcript.messages)?;
    Ok(SessionRecord { info, settings, transcript, open_calls })
}

fn open_calls(db: &Connection, id: &str, messages: &[Message]) -> Result<Vec<CallRecord>> {
    let sql = "SELECT position, ordinal, state = 'started' FROM calls
        WHERE session = ? AND state != 'completed' ORDER BY position, ordinal";
    let record = |(position, ordinal, is_started): (usize, usize, bool)| {
        let call = messages.get(position).and_then(|message| message.tool_calls.get(ordinal));
        let call = call.cloned().ok_or(Error::DamagedSession { session: id.into(), position })?;
        Ok(CallRecord {
            call,
            state: if is_started { CallState::Started } else { CallState::Planned },
        })
    };
    rows(db, sql, [id], |row| row.try_into())?.into_iter().map(record).collect()
}

fn read_info(row: &Row<'_>) -> rusqlite::Result<SessionInfo> {
    Ok(SessionInfo {
        id: row.get(0)?,
        workspace: path_at(row, 1)?,
        model: row.get(2)?,
        title: row.get(3)?,
        message_count: row.get(4)?,
        created_at_ms: row.get(5)?,
        updated_at_ms: row.get(6)?,
    })
}
