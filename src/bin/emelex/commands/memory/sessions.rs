//! `emelex memory sessions`

use std::fmt::Write;

use anyhow::Result;
use clap::Subcommand;
use emelex::Emelex;
use emelex::agent::Role;
use emelex::memory::{CallState, Memory, SessionInfo, SessionRecord};
use serde_json::{Value, json};

use super::Limit;
use crate::record;
use crate::terminal::Terminal;

#[derive(Subcommand)]
pub enum Sessions {
    /// List the workspace's Sessions, the last used first
    List {
        /// Those of every workspace
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        limit: Limit,
    },
    /// Print a Session's messages
    Show {
        /// Its id, or the start of it
        id: String,
    },
    /// Print all of a Session as one JSON record
    Export {
        /// Its id, or the start of it
        id: String,
    },
    /// Close the tool calls that a crash left open, without running them
    Recover {
        /// Its id, or the start of it
        id: String,
        /// Go on although a call that had started may or may not have taken effect
        #[arg(long)]
        accept_unknown_effects: bool,
    },
    /// Delete a Session and its cached state; Knowledge that was drawn from it stays
    Delete {
        /// Its id, or the start of it
        id: String,
    },
}

impl Sessions {
    pub fn run(self, emelex: &Emelex, memory: &Memory, terminal: Terminal) -> Result<()> {
        match self {
            Self::List { all, limit } => {
                let workspace = (!all).then(|| emelex.directory());
                let sessions = limit.fetch("session", |most| memory.sessions(workspace, most))?;
                let row = |session: &SessionInfo| {
                    let (used, count) =
                        (session.updated_at_ms.to_string(), session.message_count.to_string());
                    let workspace =
                        if all { session.workspace.display().to_string() } else { String::new() };
                    [session.id.clone(), used, count, session.title.clone(), workspace]
                };
                let headings =
                    ["ID", "LAST USED", "MESSAGES", "TITLE", if all { "WORKSPACE" } else { "" }];
                sessions.print(terminal, headings, row, "There are no Sessions here.")
            }
            Self::Show { id } if !terminal.json => terminal.text(&describe(&memory.session(&id)?)?),
            Self::Show { id } | Self::Export { id } => export(&memory.session(&id)?),
            Self::Recover { id, accept_unknown_effects } => {
                let session = memory.own_session(&id)?;
                let (calls, id) = (session.recover(accept_unknown_effects)?, session.id());
                terminal.result(
                    &json!({"type": "recovery", "session_id": id, "calls": calls}),
                    format!("Closed {} open calls. Session {id} can be resumed.", calls.len()),
                )
            }
            Self::Delete { id } => {
                let id = emelex.delete_session(&id)?.id;
                terminal.result(
                    &json!({"type": "session_deleted", "id": id}),
                    format!("Deleted Session {id}"),
                )
            }
        }
    }
}

pub fn export(session: &SessionRecord) -> Result<()> {
    let summary = session.transcript.summary.as_ref();
    let contents = json!({
        "settings": session.settings,
        "messages": session.transcript.messages,
        "summary": summary.map(|summary| json!({"covers": summary.covers, "text": summary.text})),
        "open_calls": session.open_calls,
    });
    Terminal { json: true }.record(&record("session", [json!(session.info), contents]))
}

fn describe(session: &SessionRecord) -> Result<String> {
    let SessionInfo { id, workspace, model, created_at_ms, .. } = &session.info;
    let mut text =
        format!("Session {id} in {}, with {model}, since {created_at_ms}\n", workspace.display());
    for message in &session.transcript.messages {
        let speaker = match message.role {
            Role::System => "note",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "result",
        };
        writeln!(text, "\n[{speaker}]")?;
        if !message.content.is_empty() {
            writeln!(text, "{}", message.content.trim_end())?;
        }
        for call in &message.tool_calls {
            writeln!(text, "{} {}", call.name, Value::from(call.arguments.clone()))?;
        }
    }
    if let Some(summary) = &session.transcript.summary {
        writeln!(text, "\n[summary of the first {} messages]\n{}", summary.covers, summary.text)?;
    }
    for open in &session.open_calls {
        let state = if open.state == CallState::Started { "has started" } else { "has not begun" };
        writeln!(text, "\nThe call of {} {state}, and has no result.", open.call.name)?;
    }
    Ok(text)
}
