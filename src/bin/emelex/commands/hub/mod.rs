//! `emelex hub`

mod auth;
mod search;

use anyhow::{Context, Result};
use clap::Subcommand;
use emelex::Emelex;
use emelex::hub::{Presence, RemoteModel};
use emelex::model::{self, DownloadOptions, Fit, Models, Selector};
use serde_json::{Value, json};

use crate::terminal::{Terminal, cards, size, table};
use crate::{interrupt, record, select};

#[derive(Subcommand)]
pub enum Hub {
    /// Find models that use tools and fit this machine
    Search(search::Search),
    /// List the filters that `hub search --require` takes
    Capabilities,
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
    /// Manage the stored token
    #[command(subcommand)]
    Auth(auth::Auth),
}

impl Hub {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        let models = emelex.models()?;
        match self {
            Self::Search(command) => command.run(emelex, terminal),
            Self::Capabilities => search::capabilities(terminal),
            Self::Auth(command) => command.run(emelex, terminal),
            Self::Inspect { model } => inspect(&models, terminal, &model),
            Self::Download { model, ignore_fit } => {
                let snapshot = select::download(
                    &models,
                    terminal,
                    &model,
                    &DownloadOptions { ignore_fit },
                    select::to_stdout,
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
    let is_installed = models.presence(&remote.id) == Presence::Installed;
    let speed = models.decode_speed(description).map_or("unknown".into(), cards::speed);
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
        ["Decoding", &speed],
        ["Capabilities", &capabilities.join(" ")],
    ]
    .map(|row| row.map(String::from));
    terminal.result(&model_record(models, &remote, &fit, fits), table(&rows))
}

fn model_record(models: &Models, remote: &RemoteModel, fit: &Fit, fits: bool) -> Value {
    let status = models.presence(&remote.id);
    let fields = json!({
        "id": remote.id,
        "download_bytes": remote.download_bytes,
        "installed": status == Presence::Installed,
        "status": status,
        "fits": fits,
        "fit": fit,
        "estimated_decode_tokens_per_second": models.decode_speed(&remote.description),
    });
    record("hub_model", [fields, json!(remote.description)])
}
