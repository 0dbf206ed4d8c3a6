//! Messages as they are stored: JSON, each chained to the one before by a hash.

use emelex_agent::{Arguments, Message, Role, Summary, ToolCall, Transcript};
use ring::digest::{Context, SHA256};
use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};

use crate::database::rows;
use crate::{Error, Result, Time};

const TITLE_CHARS: usize = 60;

/// The stored form, which stays as it is when [`Message`] changes.
#[derive(Serialize, Deserialize)]
struct Stored {
    role: Role,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    answers: Option<String>,
    parts: Vec<Part>,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Part {
    Reasoning { text: String },
    Text { text: String },
    Call { id: String, name: String, arguments: Arguments },
}

pub fn append(db: &Connection, session: &str, messages: &[Message]) -> Result<()> {
    let sql = "SELECT messages FROM sessions WHERE id = ?";
    let count: usize = db.query_row(sql, [session], |row| row.get(0))?;
    let (mut hash, now) = (hash_of_prefix(db, session, count)?, Time::now());
    for (position, message) in (count..).zip(messages) {
        let json = serde_json::to_string(&Stored::from(message.clone()))
            .map_err(|error| Error::Invalid(error.to_string()))?;
        hash = chain(&hash, &json);
        db.prepare_cached("INSERT INTO messages VALUES (?, ?, ?, ?, ?)")?
            .execute(params![session, position, json, hash, now])?;
        for ordinal in 0..message.tool_calls.len() {
            db.prepare_cached("INSERT INTO calls VALUES (?, ?, ?, 'planned')")?
                .execute(params![session, position, ordinal])?;
        }
        if message.role == Role::Tool {
            advance_call(db, session, "completed")?;
        }
    }
    let first = messages.iter().find(|message| message.role == Role::User);
    let words =
        first.into_iter().flat_map(|first| first.content.split_whitespace().take(TITLE_CHARS));
    let title: String = words.collect::<Vec<_>>().join(" ").chars().take(TITLE_CHARS).collect();
    db.execute(
        "UPDATE sessions SET messages = ?, updated_at = ?, title = iif(title = '', ?, title) WHERE id = ?",
        params![count + messages.len(), now, title, session],
    )?;
    Ok(())
}

/// Moves the first call without a result to a new state.
pub fn advance_call(db: &Connection, session: &str, state: &str) -> Result<()> {
    let sql = "UPDATE calls SET state = ?2 WHERE session = ?1 AND (position, ordinal) = (
        SELECT position, ordinal FROM calls WHERE session = ?1 AND state != 'completed'
        ORDER BY position, ordinal LIMIT 1)";
    match db.prepare_cached(sql)?.execute([session, state])? {
        1 => Ok(()),
        _ => Err(Error::Invalid(format!("Session {session} has no open tool call"))),
    }
}

pub fn add_summary(db: &Connection, session: &str, summary: &Summary) -> Result<()> {
    let hash = hash_of_prefix(db, session, summary.covers)?;
    db.execute(
        "INSERT OR REPLACE INTO summaries VALUES (?, ?, ?, ?, ?)",
        params![session, summary.covers, hash, summary.text, Time::now()],
    )?;
    db.execute("DELETE FROM jobs WHERE session = ? AND kind = 'compaction'", [session])?;
    Ok(())
}

/// The messages, checked against their hashes, and the longest Summary of a true prefix of them.
pub fn transcript(db: &Connection, session: &str) -> Result<Transcript> {
    let (mut messages, mut hash) = (Vec::new(), Vec::new());
    let sql = "SELECT json, hash FROM messages WHERE session = ? ORDER BY position";
    for (json, stored_hash) in rows(db, sql, [session], |row| <(String, Vec<u8>)>::try_from(row))? {
        hash = chain(&hash, &json);
        let stored = serde_json::from_str::<Stored>(&json).ok().filter(|_| hash == stored_hash);
        let position = messages.len();
        messages.push(
            stored.ok_or(Error::DamagedSession { session: session.into(), position })?.into(),
        );
    }
    let sql = "SELECT covers, text FROM summaries s JOIN messages m
        ON m.session = s.session AND m.position = covers - 1 AND m.hash = prefix_hash
        WHERE s.session = ? ORDER BY covers DESC LIMIT 1";
    let summary =
        db.query_row(sql, [session], |row| Ok(Summary { covers: row.get(0)?, text: row.get(1)? }));
    Ok(Transcript { messages, summary: summary.optional()? })
}

fn hash_of_prefix(db: &Connection, session: &str, length: usize) -> Result<Vec<u8>> {
    let Some(last) = length.checked_sub(1) else { return Ok(Vec::new()) };
    let sql = "SELECT hash FROM messages WHERE session = ? AND position = ?";
    Ok(db.query_row(sql, params![session, last], |row| row.get(0))?)
}

fn chain(previous: &[u8], json: &str) -> Vec<u8> {
    let mut context = Context::new(&SHA256);
    context.update(previous);
    context.update(json.as_bytes());
    context.finish().as_ref().into()
}

impl From<Message> for Stored {
    fn from(Message { role, content, reasoning, tool_calls, tool_call_id }: Message) -> Self {
        let reasoning = (!reasoning.is_empty()).then_some(Part::Reasoning { text: reasoning });
        let text = (!content.is_empty()).then_some(Part::Text { text: content });
        let calls = tool_calls.into_iter();
        let calls =
            calls.map(|ToolCall { id, name, arguments }| Part::Call { id, name, arguments });
        let parts = reasoning.into_iter().chain(text).chain(calls).collect();
        Self { role, answers: tool_call_id, parts }
    }
}

impl From<Stored> for Message {
    fn from(Stored { role, answers, parts }: Stored) -> Self {
        let mut message = Self { tool_call_id: answers, ..Self::new(role, "") };
        for part in parts {
            match part {
                Part::Reasoning { text } => message.reasoning += &text,
                Part::Text { text } => message.content += &text,
                Part::Call { id, name, arguments } => {
                    message.tool_calls.push(ToolCall { id, name, arguments });
                }
            }
        }
        message
    }
}
