//! Which model a command runs.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, bail};
use emelex::Emelex;
use emelex::model::{self, DownloadOptions, LoadOptions, Model, Models, Selector, Snapshot};
use serde_json::Value;

use crate::interrupt::{self, Interrupted};
use crate::terminal::transfers::Transfers;
use crate::terminal::{Terminal, ask};
use crate::{Usage, onboarding};

/// The model that was named, downloaded if need be; else the default; else the one installed or chosen.
pub fn model(emelex: &Emelex, terminal: Terminal, named: Option<&Selector>) -> Result<Snapshot> {
    let models = emelex.models()?;
    match (named, &emelex.config().default_model) {
        (Some(named), _) => {
            resolve_or_download(&models, terminal, named, &DownloadOptions::default())
        }
        // A cloned project can set the default, so that never starts a download.
        (None, Some(default)) => {
            models.resolve(default).context("cannot use the configured default_model")
        }
        (None, None) => among_installed(&models, terminal),
    }
}

pub fn load(
    emelex: &Emelex,
    terminal: Terminal,
    snapshot: &Snapshot,
    context_tokens: Option<NonZeroUsize>,
) -> Result<Model> {
    let _spinner = terminal.spinner(&format!("Loading {}", snapshot.id().model()));
    Ok(emelex.models()?.load(snapshot, &LoadOptions { context_tokens })?)
}

pub fn resolve_or_download(
    models: &Models,
    terminal: Terminal,
    named: &Selector,
    options: &DownloadOptions,
) -> Result<Snapshot> {
    match models.resolve(named) {
        Err(emelex::Error::Models(model::Error::NotInstalled(_)))
            if named.model().repo().is_some() =>
        {
            download(models, terminal, named, options, Terminal::side_record)
        }
        found => Ok(found?),
    }
}

/// Downloads with progress. With `--json`, its records go to `emit`.
pub fn download(
    models: &Models,
    terminal: Terminal,
    model: &Selector,
    options: &DownloadOptions,
    emit: fn(Terminal, &Value),
) -> Result<Snapshot> {
    let transfers = Transfers::new(terminal, emit);
    let outcome = interrupt::block_on(async {
        Ok(models.download(model, options, |progress| transfers.show(progress)).await?)
    });
    drop(transfers);
    if outcome.as_ref().is_err_and(|error| error.is::<Interrupted>()) {
        terminal.note("Paused. The same command resumes the download.");
    }
    outcome.with_context(|| format!("cannot download {model}"))
}

/// An `emit` for commands whose result is the download.
pub fn to_stdout(terminal: Terminal, record: &Value) {
    // A reader that has gone shows again in the last record, and should not undo the download.
    drop(terminal.record(record));
}

/// The newest healthy snapshot of each model. The unhealthy ones are warned of.
pub fn newest_of_each(models: &Models, terminal: Terminal) -> Result<Vec<Snapshot>> {
    let listing = models.list()?;
    for problem in listing.problems {
        terminal.warn(problem);
    }
    let mut newest = listing.snapshots;
    newest.dedup_by(|older, newer| older.id().model() == newer.id().model());
    Ok(newest)
}

fn among_installed(models: &Models, terminal: Terminal) -> Result<Snapshot> {
    let mut newest = newest_of_each(models, terminal)?;
    let names: Vec<_> = newest.iter().map(|snapshot| snapshot.id().model().to_string()).collect();
    let choice = match names.len() {
        0 if terminal.is_attended() => return onboarding::run(models, terminal),
        0 => bail!(
            "no model is installed; find one with `emelex hub search` and name it with `--model`, \
            or run `emelex model import PATH`"
        ),
        1 => 0,
        _ if terminal.is_attended() => ask::choose("Model", &names)?,
        _ => bail!(Usage(format!(
            "several models are installed; choose one with --model or `emelex models default REF`: {}",
            names.join(", ")
        ))),
    };
    Ok(newest.swap_remove(choice))
}
