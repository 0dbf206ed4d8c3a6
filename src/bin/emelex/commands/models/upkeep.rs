//! `emelex models update` and `emelex models gc`

use anyhow::{Result, ensure};
use emelex::model::{DownloadOptions, ModelRef, Models};
use serde_json::json;

use crate::terminal::{Terminal, size};
use crate::{record, select};

/// Brings one Hub model, or each, to its latest commit.
pub fn update(
    models: &Models,
    terminal: Terminal,
    model: Option<&ModelRef>,
    options: &DownloadOptions,
) -> Result<()> {
    let installed = match model {
        Some(model) => vec![models.resolve(model)?],
        None => {
            let mut newest = select::newest_of_each(models, terminal)?;
            newest.retain(|snapshot| snapshot.id().model().repo().is_some());
            newest
        }
    };
    if installed.is_empty() {
        terminal.note("No model from the Hub is installed.");
    }
    let mut failures = 0;
    for before in &installed {
        let (before, model) = (before.id(), before.id().model());
        let outcome = select::download(models, terminal, &model.into(), options, select::to_stdout);
        let Some(now) = terminal.unless_failed(outcome)? else {
            failures += 1;
            continue;
        };
        let (id, is_new) = (now.id(), now.id() != before);
        terminal.result(
            &json!({"type": "updated", "id": id, "previous": before, "changed": is_new}),
            if is_new { format!("Updated to {id}") } else { format!("{model} is up to date") },
        )?;
    }
    ensure!(failures == 0, "{failures} of the models could not be updated");
    Ok(())
}

pub fn collect_garbage(models: &Models, terminal: Terminal, is_dry_run: bool) -> Result<()> {
    let garbage = models.collect_garbage(is_dry_run)?;
    let (remove, free) =
        if is_dry_run { ("Would remove", "Would free") } else { ("Removed", "Freed") };
    for item in &garbage {
        let unfinished = || format!("unfinished work on {}", item.model);
        let what = item.id.as_ref().map_or_else(unfinished, ToString::to_string);
        let line = format!("{remove} {what} ({})", size(item.bytes));
        terminal.result(&record("garbage", [json!(item)]), line)?;
    }
    let bytes: u64 = garbage.iter().map(|item| item.bytes).sum();
    let total = json!({"type": "gc", "bytes": bytes, "dry_run": is_dry_run});
    terminal.result(&total, format!("{free} {}", size(bytes)))
}
