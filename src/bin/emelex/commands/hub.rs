//! `emelex hub`

use anyhow::{Context, Result};
use clap::Subcommand;
use emelex::Emelex;
use emelex::model::{self, DownloadOptions, Models, Selector};
use serde_json::json;

use crate::terminal::{Terminal, size, table};
use crate::{interrupt, record, select};

#[derive(Subcommand)]
pub enum Hub {
    /// Say what a model is and whether it fits, without fetching its weights
    Inspect {
        /// [NAMESPACE/]REPO[:QUANT][@COMMIT]
        #[arg(value_name = "REPO")]
        model: Selector,
    },
    /// Install a model, or resume doing so
    Download {
        /// [NAMESPACE/]REPO[:QUANT][@COMMIT]
        #[arg(value_name = "REPO")]
        model: Selector,
        /// Fetch it even if it does not fit this machine, to quantize it or run it on another
        #[arg(long)]
        ignore_fit: bool,
    },
}

impl Hub {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        let models = emelex.models()?;
        match self {
            Self::Inspect { model } => inspect(&models, terminal, &model),
            Self::Download { model, ignore_fit } => {
                // A reader that has gone shows again in the last record, and should not undo the download.
                let emit = |terminal: Terminal, record: &_| drop(terminal.record(record));
                let snapshot = select::download(
                    &models,
                    terminal,
                    &model,
                    &DownloadOptions { ignore_fit },
                    emit,
                )?;
                super::models::installed(terminal, &snapshot)
            }
        }
    }
}

fn inspect(models: &Models, terminal: Terminal, model: &Selector) -> Result<()> {
    let spinner = terminal.spinner(&format!("Inspecting {model}"));
    let remote = interrupt::block_on(async { Ok(models.inspect(model).await?) })
        .with_context(|| format!("cannot inspect {model}"))?;
    drop(spinner);
    let description = &remote.description;
    let (fit, fits, verdict) = match models.fit(description) {
        Ok(fit) => {
            let needs = format!(
                "{} loaded, {} more at a context of {}",
                size(fit.residency_bytes),
                size(fit.state_bytes),
                fit.context_tokens
            );
            (fit, true, format!("yes: {needs}; {} is free", size(fit.available_bytes)))
        }
        Err(emelex::Error::Models(refusal @ model::Error::DoesNotFit { fit, .. })) => {
            (fit, false, format!("no: {refusal}"))
        }
        Err(error) => return Err(error.into()),
    };
    let is_installed = models.resolve(&remote.id).is_ok();
    let capabilities: Vec<_> = description.capabilities.iter().map(ToString::to_string).collect();
    let rows = [
        ["Snapshot", &remote.id.to_string()],
        ["Family", &description.family],
        ["Weights", &description.weights],
        [
            "Download",
            &format!(
                "{}{}",
                size(remote.download_bytes),
                if is_installed { " (installed)" } else { "" }
            ),
        ],
        ["Context", &format!("{} tokens declared", description.declared_context)],
        ["Fits", &verdict],
        ["Capabilities", &capabilities.join(" ")],
    ]
    .map(|row| row.map(String::from));
    let fields = json!({"id": remote.id, "download_bytes": remote.download_bytes, "installed": is_installed, "fits": fits, "fit": fit});
    terminal.result(&record("hub_model", [fields, json!(description)]), table(&rows))
}
