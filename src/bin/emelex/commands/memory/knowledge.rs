//! `emelex memory knowledge`

use std::path::Path;

use anyhow::Result;
use clap::{Args, Subcommand};
use emelex::memory::{self, KnowledgeVersion, Memory};
use serde_json::json;

use super::{Limit, Listing};
use crate::record;
use crate::terminal::{Terminal, excerpt};

const TEXT_COLUMNS: usize = 80;

#[derive(Subcommand)]
pub enum Knowledge {
    /// List the entries: the pinned ones, then the newest
    List(Limit),
    /// Find entries by their words, the best first
    Search {
        /// Plain words
        #[arg(required = true)]
        query: Vec<String>,
        #[command(flatten)]
        limit: Limit,
    },
    /// Print an entry's active version
    Show(Entry),
    /// List an entry's versions
    History(Entry),
    /// Add an entry, or a new version of one
    Add {
        /// A short name
        key: String,
        /// What to remember
        #[arg(allow_hyphen_values = true)]
        text: String,
    },
    /// Make another version the active one
    Activate {
        #[command(flatten)]
        entry: Entry,
        /// The version's number
        version: u32,
    },
    /// Recall an entry whatever the question
    Pin(Entry),
    /// Recall an entry only when it is relevant
    Unpin(Entry),
    /// Delete an entry with all its versions
    Forget(Entry),
}

#[derive(Args)]
pub struct Entry {
    /// The entry's key or number
    id: String,
}

impl Knowledge {
    pub fn run(self, workspace: &Path, memory: &Memory, terminal: Terminal) -> Result<()> {
        let (kind, verb, entry) = match self {
            Self::List(limit) => {
                let entries =
                    limit.fetch("knowledge", |most| memory.list_knowledge(Some(workspace), most));
                return list(&entries?, terminal, "This workspace has no Knowledge.");
            }
            Self::Search { query, limit } => {
                let search = |most| memory.search_knowledge(workspace, &query.join(" "), most);
                return list(&limit.fetch("knowledge", search)?, terminal, "Nothing matches.");
            }
            Self::Show(Entry { id }) => {
                let entry = memory.knowledge(workspace, &id)?;
                return terminal.result(&record("knowledge", [json!(entry)]), &entry.text);
            }
            Self::History(Entry { id }) => {
                return history(
                    memory.knowledge_history(&memory.knowledge(workspace, &id)?)?,
                    terminal,
                );
            }
            Self::Add { key, text } => {
                ("knowledge", "Saved", memory.add_knowledge(workspace, &key, &text))
            }
            Self::Activate { entry, version } => {
                ("knowledge", "Activated", memory.activate_knowledge(workspace, &entry.id, version))
            }
            Self::Pin(Entry { id }) => {
                ("knowledge", "Pinned", memory.pin_knowledge(workspace, &id, true))
            }
            Self::Unpin(Entry { id }) => {
                ("knowledge", "Unpinned", memory.pin_knowledge(workspace, &id, false))
            }
            Self::Forget(Entry { id }) => {
                ("knowledge_forgotten", "Forgot", memory.forget_knowledge(workspace, &id))
            }
        };
        let entry = entry?;
        let text = format!("{verb} {} (entry {}, version {})", entry.key, entry.id, entry.version);
        terminal.result(&record(kind, [json!(entry)]), text)
    }
}

pub fn export(memory: &Memory, entry: &memory::Knowledge) -> Result<()> {
    let versions = json!({"versions": memory.knowledge_history(entry)?});
    Terminal { json: true }.record(&record("knowledge", [json!(entry), versions]))
}

fn list(entries: &Listing<memory::Knowledge>, terminal: Terminal, if_empty: &str) -> Result<()> {
    let row = |entry: &memory::Knowledge| {
        let version = format!("{}{}", entry.version, if entry.pinned { " pinned" } else { "" });
        [entry.id.to_string(), entry.key.clone(), version, excerpt(&entry.text, TEXT_COLUMNS)]
    };
    entries.print(terminal, ["ID", "KEY", "VERSION", "TEXT"], row, if_empty)
}

fn history(versions: Vec<KnowledgeVersion>, terminal: Terminal) -> Result<()> {
    let row = |version: &KnowledgeVersion| {
        let number = format!("{}{}", version.version, if version.active { " active" } else { "" });
        let source =
            version.source_session.as_ref().map_or("user".into(), |id| format!("Session {id}"));
        [number, version.created_at_ms.to_string(), source, excerpt(&version.text, TEXT_COLUMNS)]
    };
    let listing = Listing { kind: "knowledge_version", items: versions, most: usize::MAX };
    listing.print(terminal, ["VERSION", "WRITTEN", "SOURCE", "TEXT"], row, "")
}
