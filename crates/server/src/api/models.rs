//! `/v1/models`, in a form that OpenAI's clients, Anthropic's and Codex can all read.

use serde_json::{Value, json};

use crate::Entry;
use crate::reply::unix_seconds;

/// Codex takes a listed model's system prompt from the list.
const CODEX_INSTRUCTIONS: &str = "You are a coding agent in the user's terminal. Use the tools to \
    read code, change it and run its tests. Read a file before you edit it, keep changes small, \
    and end with a short account of what you did and what is left.";

pub(crate) fn list(entries: &[Entry]) -> Value {
    json!({
        "object": "list",
        "data": entries.iter().map(describe).collect::<Value>(),
        "has_more": false,
        "first_id": entries.first().map(|entry| &entry.name),
        "last_id": entries.last().map(|entry| &entry.name),
        "models": entries.iter().map(for_codex).collect::<Value>(),
    })
}

pub(crate) fn describe(entry: &Entry) -> Value {
    json!({
        "id": entry.name,
        "object": "model",
        "created": unix_seconds(entry.installed),
        "owned_by": "emelex",
        "type": "model",
        "display_name": entry.name,
        "created_at": humantime::format_rfc3339_seconds(entry.installed).to_string(),
        "lifecycle": "active",
        "max_input_tokens": entry.context,
    })
}

fn for_codex(entry: &Entry) -> Value {
    json!({
        "slug": entry.name,
        "display_name": entry.name,
        "description": entry.id,
        "base_instructions": CODEX_INSTRUCTIONS,
        "context_window": entry.context,
        "truncation_policy": {"mode": "tokens", "limit": (entry.context / 4).min(10_000)},
        "input_modalities": ["text"],
        "shell_type": "unified_exec",
        "apply_patch_tool_type": "freeform",
        "experimental_supported_tools": [],
        "supported_reasoning_levels": [],
        "supports_reasoning_summaries": false,
        "supports_parallel_tool_calls": true,
        "support_verbosity": false,
        "supported_in_api": true,
        "visibility": "list",
        "priority": 0,
    })
}
