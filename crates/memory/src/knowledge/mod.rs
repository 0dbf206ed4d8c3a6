//! Knowledge: facts about a workspace, each under a key, in numbered versions that never change.

mod search;

use std::path::{Path, PathBuf};

use rusqlite::{Connection, Row, params};
use serde::Serialize;

use crate::database::{add_workspace, limit, lossy, path_at, rows, workspace_id};
use crate::{Error, Memory, Result, Time};

const MAX_KEY_CHARS: usize = 200;
const MAX_TEXT_BYTES: usize = 16 << 10;
const ENTRY: &str = "SELECT k.id, w.path, key, text, active, pinned, source, updated_at
    FROM knowledge k JOIN workspaces w ON w.id = k.workspace
    JOIN knowledge_versions v ON v.knowledge = k.id AND v.version = k.active";

/// An entry, in its active version.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Knowledge {
    /// Its number, which is never used again.
    pub id: i64,
    /// The folder that it is about.
    #[serde(serialize_with = "lossy")]
    pub workspace: PathBuf,
    /// Its name in that workspace.
    pub key: String,
    /// What it says.
    pub text: String,
    /// The active version.
    pub version: u32,
    /// Whether it is recalled whatever the question.
    pub pinned: bool,
    /// The Session that a model drew it from, unless the user wrote it.
    pub source_session: Option<String>,
    /// When the active version last changed.
    pub updated_at_ms: Time,
}

/// One version of an entry.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct KnowledgeVersion {
    /// Its number, from 1.
    pub version: u32,
    /// What it says.
    pub text: String,
    /// Whether it is the one that is recalled.
    pub active: bool,
    /// The Session that a model drew it from, unless the user wrote it.
    pub source_session: Option<String>,
    /// When it was written.
    pub created_at_ms: Time,
}

/// `entry` is always a key of the workspace or, failing that, an id.
impl Memory {
    /// Adds an entry, or a new active version of one.
    pub fn add_knowledge(&self, workspace: &Path, key: &str, text: &str) -> Result<Knowledge> {
        self.write(|db| add(db, add_workspace(db, workspace)?, key, text, None))
    }

    /// The entries of a workspace, or of all: the pinned ones, then the newest.
    pub fn list_knowledge(&self, workspace: Option<&Path>, most: usize) -> Result<Vec<Knowledge>> {
        self.read(|db| {
            let id = workspace.map(|path| workspace_id(db, path)).transpose()?;
            let filter = if id.is_some() { "k.workspace = ?" } else { "? IS NULL" };
            let order = "pinned DESC, updated_at DESC, k.id DESC";
            let sql = format!("{ENTRY} WHERE {filter} ORDER BY {order} LIMIT ?");
            rows(db, &sql, params![id, limit(most)], read_entry)
        })
    }

    /// One entry.
    pub fn knowledge(&self, workspace: &Path, entry: &str) -> Result<Knowledge> {
        self.read(|db| find(db, workspace, entry))
    }

    /// Every version of an entry, from the first.
    pub fn knowledge_history(&self, entry: &Knowledge) -> Result<Vec<KnowledgeVersion>> {
        let sql = "SELECT version, text, source, created_at FROM knowledge_versions
            WHERE knowledge = ? ORDER BY version";
        let read = |row: &Row<'_>| {
            let (version, text, source_session, created_at_ms) = row.try_into()?;
            let active = version == entry.version;
            Ok(KnowledgeVersion { version, text, active, source_session, created_at_ms })
        };
        self.read(|db| rows(db, sql, [entry.id], read))
    }

    /// Makes an earlier or later version the active one.
    pub fn activate_knowledge(
        &self,
        workspace: &Path,
        entry: &str,
        version: u32,
    ) -> Result<Knowledge> {
        self.write(|db| {
            let Knowledge { id, key, .. } = find(db, workspace, entry)?;
            let sql = "SELECT 1 FROM knowledge_versions WHERE knowledge = ? AND version = ?";
            if !db.prepare(sql)?.exists(params![id, version])? {
                return Err(Error::NoVersion { key, version });
            }
            activate(db, id, version)
        })
    }

    /// Has an entry recalled whatever the question, or only when it is relevant.
    pub fn pin_knowledge(&self, workspace: &Path, entry: &str, pinned: bool) -> Result<Knowledge> {
        self.write(|db| {
            let entry = find(db, workspace, entry)?;
            db.execute("UPDATE knowledge SET pinned = ? WHERE id = ?", params![pinned, entry.id])?;
            Ok(Knowledge { pinned, ..entry })
        })
    }

    /// Deletes an entry with all its versions.
    pub fn forget_knowledge(&self, workspace: &Path, entry: &str) -> Result<Knowledge> {
        self.write(|db| {
            let entry = find(db, workspace, entry)?;
            db.execute(
                "DELETE FROM knowledge_index
                WHERE rowid = (SELECT (workspace << 32) + id FROM knowledge WHERE id = ?)",
                [entry.id],
            )?;
            db.execute("DELETE FROM knowledge WHERE id = ?", [entry.id])?;
            Ok(entry)
        })
    }
}

/// What a model writes is kept as a version, but never displaces what the user wrote or pinned.
pub(crate) fn add(
    db: &Connection,
    workspace: i64,
    key: &str,
    text: &str,
    source: Option<&str>,
) -> Result<Knowledge> {
    let (key, text) = (key.trim(), text.trim());
    if !(1..=MAX_KEY_CHARS).contains(&key.chars().count()) || key.contains(char::is_control) {
        return Err(Error::Invalid(format!(
            "a key must be one line of 1 to {MAX_KEY_CHARS} characters"
        )));
    }
    if !(1..=MAX_TEXT_BYTES).contains(&text.len()) {
        return Err(Error::Invalid("the text must not be empty, or longer than 16 KiB".into()));
    }
    let current = by_key(db, workspace, key)?;
    let id = match &current {
        Some(current) => current.id,
        None => db
            .prepare_cached(
                "INSERT INTO knowledge (workspace, key, active, updated_at) VALUES (?, ?, 1, 0)",
            )?
            .insert(params![workspace, key])?,
    };
    let sql = "SELECT version, text FROM knowledge_versions WHERE knowledge = ? ORDER BY version";
    let versions = rows(db, sql, [id], |row| <(u32, String)>::try_from(row))?;
    let is_known = |current: &Knowledge| match source {
        Some(_) => versions.iter().any(|(_, known)| known == text),
        None => current.text == text && current.source_session.is_none(),
    };
    if let Some(current) = current.clone().filter(is_known) {
        return Ok(current);
    }
    let version = versions.last().map_or(1, |(last, _)| last + 1);
    db.prepare_cached("INSERT INTO knowledge_versions VALUES (?, ?, ?, ?, ?)")?
        .execute(params![id, version, text, source, Time::now()])?;
    match current {
        Some(kept) if source.is_some() && (kept.pinned || kept.source_session.is_none()) => {
            Ok(kept)
        }
        _ => activate(db, id, version),
    }
}

fn activate(db: &Connection, id: i64, version: u32) -> Result<Knowledge> {
    db.prepare_cached("UPDATE knowledge SET active = ?, updated_at = ? WHERE id = ?")?
        .execute(params![version, Time::now(), id])?;
    let entry = by_id(db, id)?;
    db.prepare_cached(
        "INSERT OR REPLACE INTO knowledge_index (rowid, key, text)
        SELECT (workspace << 32) + id, key, ? FROM knowledge WHERE id = ?",
    )?
    .execute(params![entry.text, id])?;
    Ok(entry)
}

fn find(db: &Connection, workspace: &Path, entry: &str) -> Result<Knowledge> {
    let workspace = workspace_id(db, workspace)?;
    let sql = format!("{ENTRY} WHERE k.workspace = ? AND k.id = ?");
    let numbered = rows(db, &sql, params![workspace, entry.parse::<i64>().ok()], read_entry)?.pop();
    by_key(db, workspace, entry)?.or(numbered).ok_or_else(|| Error::NoKnowledge(entry.into()))
}

fn by_key(db: &Connection, workspace: i64, key: &str) -> Result<Option<Knowledge>> {
    let sql = format!("{ENTRY} WHERE k.workspace = ? AND key = ?");
    Ok(rows(db, &sql, params![workspace, key], read_entry)?.pop())
}

fn by_id(db: &Connection, id: i64) -> Result<Knowledge> {
    Ok(db.prepare_cached(&format!("{ENTRY} WHERE k.id = ?"))?.query_row([id], read_entry)?)
}

fn read_entry(row: &Row<'_>) -> rusqlite::Result<Knowledge> {
    Ok(Knowledge {
        id: row.get(0)?,
        workspace: path_at(row, 1)?,
        key: row.get(2)?,
        text: row.get(3)?,
        version: row.get(4)?,
        pinned: row.get(5)?,
        source_session: row.get(6)?,
        updated_at_ms: row.get(7)?,
    })
}
