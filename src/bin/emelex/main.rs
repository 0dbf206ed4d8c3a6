//! The `emelex` command: it parses arguments and prints, and leaves the rest to the library.

mod answerer;
mod browse;
mod commands;
mod interrupt;
mod onboarding;
mod select;
mod terminal;

use std::env;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::builder::TypedValueParser;
use clap::{Args, ColorChoice, Parser};
use emelex::Emelex;
use emelex::device::Device;
use emelex::hub::HubCredentials;
use serde_json::{Value, json};

use crate::commands::Command;
use crate::interrupt::Interrupted;
use crate::terminal::{ClosedPipe, Terminal};

const USAGE_STATUS: u8 = 2;

/// Runs open language models on your own hardware.
#[derive(Parser)]
#[command(version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
struct Global {
    /// Where models and settings live [default: $EMELEX_HOME, else ~/.emelex]
    #[arg(long, global = true, value_name = "PATH")]
    home: Option<PathBuf>,
    /// The workspace, for tools, Sessions, Knowledge and project settings; other paths stay relative to the current directory
    #[arg(short = 'C', long, visible_alias = "root", global = true, value_name = "PATH")]
    directory: Option<PathBuf>,
    /// Ignore the project's .emelex.toml
    #[arg(long, global = true)]
    no_project_config: bool,
    /// Print one JSON record a line
    #[arg(long, global = true)]
    json: bool,
    /// When to use colour
    #[arg(long, global = true, default_value = "auto", value_name = "WHEN")]
    color: ColorChoice,
    /// auto, cpu, cuda[:N], mlx, or reference (plain float32, for checking accuracy)
    #[arg(long, global = true, default_value = "auto")]
    device: Device,
    /// Processor threads [default: one for each core that this process may use]
    #[arg(long, global = true, value_name = "N", value_parser = count_up_to(1024))]
    threads: Option<NonZeroUsize>,
}

/// The command line is wrong in a way that only shows while it runs.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

fn main() -> ExitCode {
    let Cli { command, global } = Cli::parse();
    let terminal = Terminal::new(global.json, global.color);
    match interrupt::watch().and_then(|()| command.run(|| global.open(), terminal)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<ClosedPipe>() => ExitCode::SUCCESS,
        Err(error) if error.is::<Interrupted>() => interrupt::EXIT_STATUS.into(),
        Err(error) => {
            terminal.error(&error);
            if error.is::<Usage>() { USAGE_STATUS.into() } else { ExitCode::FAILURE }
        }
    }
}

impl Global {
    fn open(self) -> Result<Emelex> {
        let variable = |name| env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        let is_offline = variable("HF_HUB_OFFLINE")
            .is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true"));
        let mut builder = Emelex::builder()
            .project_config(!self.no_project_config)
            .device(self.device)
            .offline(is_offline);
        if let Some(home) = self.home {
            builder = builder.home(home);
        }
        if let Some(directory) = self.directory {
            builder = builder.directory(directory);
        }
        if let Some(threads) = self.threads {
            builder = builder.threads(threads);
        }
        if let Some(endpoint) = variable("HF_ENDPOINT").filter(|endpoint| !endpoint.is_empty()) {
            builder = builder.hub_endpoint(endpoint);
        }
        if let Some(cache) = hugging_face_cache() {
            builder = builder.hub_cache(cache);
        }
        if let Some(token) = variable("HF_TOKEN") {
            builder = builder.hub_credentials(HubCredentials::token(&token));
        }
        Ok(builder.build()?)
    }
}

/// Where Hugging Face's own tools keep models.
fn hugging_face_cache() -> Option<PathBuf> {
    let folder = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let caches = || folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = || folder("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
    folder("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")))
}

fn count_up_to(most: u64) -> impl TypedValueParser<Value = NonZeroUsize> {
    clap::builder::RangedU64ValueParser::<usize>::new()
        .range(1..=most)
        .try_map(NonZeroUsize::try_from)
}

/// A `--json` record: its type, then the fields of each object.
fn record(kind: &str, objects: impl IntoIterator<Item = Value>) -> Value {
    let fields =
        [json!({"type": kind})].into_iter().chain(objects).filter_map(|object| match object {
            Value::Object(fields) => Some(fields),
            _ => None,
        });
    Value::Object(fields.flatten().collect())
}
