//! `emelex model` and `emelex models`

mod upkeep;

use std::num::ParseIntError;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};
use emelex::Emelex;
use emelex::model::{DownloadOptions, Listing, ModelRef, Selector, Snapshot, SnapshotId};
use serde_json::{Value, json};

use crate::select;
use crate::terminal::{Terminal, size, table};

/// A training folder may hold thousands of other files.
const MAX_LEFTOVERS_SHOWN: usize = 10;

#[derive(Subcommand)]
pub enum Model {
    /// Copy a checkpoint folder or a GGUF file into the home, as local:NAME
    Import {
        /// The folder or file
        path: PathBuf,
        /// The name to give it [default: that of the folder or file]
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        mode: ImportMode,
    },
}

#[derive(Args)]
#[group(multiple = false)]
pub struct ImportMode {
    /// Delete the model's source files once the copy is installed
    #[arg(long = "move")]
    moves: bool,
    /// Leave the files where they are, and hash them before each use
    #[arg(long)]
    symlink: bool,
}

#[derive(Subcommand)]
pub enum Models {
    /// List the installed snapshots
    List,
    /// The same as `model import PATH --name NAME`
    Import {
        /// The name to give it
        name: String,
        /// The folder or GGUF file
        path: PathBuf,
        #[command(flatten)]
        mode: ImportMode,
    },
    /// Show or set the model that is used when none is named
    Default {
        /// An installed model
        #[arg(value_name = "REF")]
        model: Option<Selector>,
        /// Have no default
        #[arg(long, conflicts_with = "model")]
        clear: bool,
    },
    /// Fetch the latest commit of Hub models; files that did not change are shared
    Update {
        /// An installed model [default: each that came from the Hub]
        #[arg(value_name = "REF")]
        model: Option<ModelRef>,
        /// Fetch it even if it does not fit this machine
        #[arg(long)]
        ignore_fit: bool,
    },
    /// Delete paused downloads, and replaced Hub snapshots that nothing uses
    Gc {
        /// Only say what would go
        #[arg(long)]
        dry_run: bool,
    },
    /// Delete a snapshot
    Remove {
        /// Its whole id, as `models list` prints it
        snapshot: SnapshotId,
        /// Even if stored Sessions use it; they cannot go on until it is installed again
        #[arg(long)]
        force: bool,
    },
    /// Hash a model's files and compare them with its manifest
    Verify {
        /// An installed model [default: every snapshot]
        #[arg(value_name = "REF")]
        model: Option<Selector>,
    },
    /// Print where a model's files are
    Path {
        /// An installed model
        #[arg(value_name = "REF")]
        model: Selector,
    },
    /// Install a quantized copy of a model, as local:NAME
    Quantize {
        /// The model; a missing Hub model is downloaded
        #[arg(value_name = "REF")]
        model: Selector,
        /// The bits of a weight: 2, 3, 4, 5, 6 or 8
        #[arg(long, value_name = "N", value_parser = one_of::<u8>(["2", "3", "4", "5", "6", "8"]), hide_possible_values = true)]
        bits: u8,
        /// The name to give the copy
        #[arg(long)]
        name: String,
        /// The weights that share a scale
        #[arg(long, value_name = "N", default_value = "64", value_parser = one_of::<usize>(["32", "64", "128"]))]
        group_size: usize,
    },
}

impl Model {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        let Self::Import { path, name, mode } = self;
        import(emelex, terminal, &path, name.as_deref(), &mode)
    }
}

impl Models {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        let models = emelex.models()?;
        match self {
            Self::List => list(emelex, terminal),
            Self::Import { name, path, mode } => {
                import(emelex, terminal, &path, Some(&name), &mode)
            }
            Self::Update { model, ignore_fit } => {
                upkeep::update(&models, terminal, model.as_ref(), &DownloadOptions { ignore_fit })
            }
            Self::Gc { dry_run } => upkeep::collect_garbage(&models, terminal, dry_run),
            Self::Default { model, clear } => default(emelex, terminal, model, clear),
            Self::Remove { snapshot, force } => {
                if force {
                    models.remove_despite_sessions(&snapshot)?
                } else {
                    models.remove(&snapshot)?
                }
                terminal.result(
                    &json!({"type": "removed", "id": snapshot}),
                    format!("Removed {snapshot}"),
                )
            }
            Self::Verify { model } => {
                let failures = verify(emelex, terminal, model.as_ref(), |_| Ok(()))?;
                ensure!(failures == 0, "{failures} of the snapshots failed the check");
                Ok(())
            }
            Self::Path { model } => {
                let snapshot = models.resolve(&model)?;
                terminal.result(&snapshot_record("path", &snapshot), snapshot.path().display())
            }
            Self::Quantize { model, bits, name, group_size } => {
                ModelRef::local(&name)?;
                let source = select::resolve_or_download(
                    &models,
                    terminal,
                    &model,
                    &DownloadOptions { ignore_fit: true },
                )?;
                let spinner = terminal.spinner(&format!("Quantizing {model}"));
                let snapshot = models
                    .quantize(&source, &name, bits, group_size)
                    .with_context(|| format!("cannot quantize {model}"))?;
                drop(spinner);
                installed(terminal, &snapshot)
            }
        }
    }
}

pub fn installed(terminal: Terminal, snapshot: &Snapshot) -> Result<()> {
    terminal.result(
        &snapshot_record("installed", snapshot),
        format!("Installed {} ({})", snapshot.id(), size(snapshot.bytes())),
    )
}

/// Hashes one model or all, runs `also` on each that is intact, and returns how many failed.
pub fn verify(
    emelex: &Emelex,
    terminal: Terminal,
    model: Option<&Selector>,
    also: impl Fn(&Snapshot) -> Result<()>,
) -> Result<usize> {
    let models = emelex.models()?;
    let listing = match model {
        Some(model) => Listing { snapshots: vec![models.resolve(model)?], problems: Vec::new() },
        None => models.list()?,
    };
    let mut failures = listing.problems.len();
    for problem in listing.problems {
        terminal.error(&problem.into());
    }
    for snapshot in &listing.snapshots {
        let spinner = terminal.spinner(&format!("Checking {}", snapshot.id().model()));
        let outcome = snapshot.verify().map_err(Into::into).and_then(|()| also(snapshot));
        drop(spinner);
        match outcome {
            Ok(()) => terminal.result(
                &json!({"type": "verified", "id": snapshot.id()}),
                format!("ok  {}", snapshot.id()),
            )?,
            Err(error) => {
                terminal.error(&error);
                failures += 1;
            }
        }
    }
    Ok(failures)
}

fn import(
    emelex: &Emelex,
    terminal: Terminal,
    path: &Path,
    name: Option<&str>,
    mode: &ImportMode,
) -> Result<()> {
    let models = emelex.models()?;
    let spinner = terminal.spinner(&format!("Importing {}", path.display()));
    let alone = |snapshot| (snapshot, Vec::new());
    let outcome = match mode {
        ImportMode { moves: true, .. } => models.import_moving(path, name),
        ImportMode { symlink: true, .. } => models.link(path, name).map(alone),
        _ => models.import(path, name).map(alone),
    };
    drop(spinner);
    let (snapshot, left) = outcome.with_context(|| format!("cannot import {}", path.display()))?;
    for leftover in left.iter().take(MAX_LEFTOVERS_SHOWN) {
        terminal.warn(format!("{} stays: {}", leftover.path.display(), leftover.reason));
    }
    if left.len() > MAX_LEFTOVERS_SHOWN {
        terminal.warn(format!("{} more files stay", left.len() - MAX_LEFTOVERS_SHOWN));
    }
    installed(terminal, &snapshot)
}

fn list(emelex: &Emelex, terminal: Terminal) -> Result<()> {
    let models = emelex.models()?;
    let listing = models.list()?;
    for problem in &listing.problems {
        terminal.warn(problem);
    }
    // Resolving would hash a linked model.
    let default = listing.snapshots.iter().find(|snapshot| match &emelex.config().default_model {
        Some(Selector::Newest(model)) => snapshot.id().model() == model,
        Some(Selector::Exact(id)) => snapshot.id() == id,
        None => false,
    });
    let mut rows = vec![["SNAPSHOT", "SIZE", "FAMILY", "WEIGHTS", ""].map(String::from)];
    for snapshot in &listing.snapshots {
        let is_default = default.is_some_and(|default| default.id() == snapshot.id());
        let description = models
            .describe(snapshot)
            .inspect_err(|error| terminal.warn(format!("{}: {error}", snapshot.id())))
            .ok();
        if terminal.json {
            terminal.record(&crate::record(
                "model",
                [snapshot_fields(snapshot), json!({"default": is_default}), json!(description)],
            ))?;
        }
        let (family, weights) = description
            .map(|description| (description.family, description.weights))
            .unwrap_or_default();
        let marks = [is_default.then_some("default"), snapshot.link_target().map(|_| "linked")];
        rows.push([
            snapshot.id().to_string(),
            size(snapshot.bytes()),
            family,
            weights,
            marks.into_iter().flatten().collect::<Vec<_>>().join(", "),
        ]);
    }
    if listing.snapshots.is_empty() {
        terminal.note("No model is installed. `emelex hub search` or `emelex model import PATH` installs one.");
    } else if !terminal.json {
        terminal.text(&(table(&rows) + "\n"))?;
    }
    Ok(())
}

fn default(
    emelex: &Emelex,
    terminal: Terminal,
    model: Option<Selector>,
    clear: bool,
) -> Result<()> {
    if let Some(model) = &model {
        emelex.models()?.resolve(model)?;
    }
    let default = if clear || model.is_some() {
        emelex.store_default_model(model.as_ref())?;
        model
    } else {
        emelex.config().default_model.clone()
    };
    let line = default.as_ref().map_or("No default model is set.".into(), Selector::to_string);
    terminal.result(&json!({"type": "default_model", "model": default}), line)
}

fn snapshot_record(kind: &str, snapshot: &Snapshot) -> Value {
    crate::record(kind, [snapshot_fields(snapshot)])
}

fn snapshot_fields(snapshot: &Snapshot) -> Value {
    json!({
        "id": snapshot.id(),
        "model": snapshot.id().model(),
        "path": snapshot.path().to_string_lossy(),
        "linked": snapshot.link_target().is_some(),
        "bytes": snapshot.bytes(),
        "installed_at_ms": snapshot.installed_at_ms(),
    })
}

fn one_of<T>(values: impl Into<PossibleValuesParser>) -> impl TypedValueParser<Value = T>
where
    T: FromStr<Err = ParseIntError> + Clone + Send + Sync + 'static,
{
    values.into().try_map(|value| value.parse())
}
