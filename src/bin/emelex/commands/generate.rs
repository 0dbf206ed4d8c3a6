//! `emelex generate`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use emelex::Emelex;
use emelex::generation::{FinishReason, GenerationRequest, Message, Options};
use serde_json::Value;

use super::reply;
use super::request::RequestArgs;
use crate::terminal::{Terminal, input};

#[derive(Args)]
pub struct Generate {
    /// The prompt [default: standard input]
    prompt: Option<String>,
    /// Continue the text as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "thinking", "thinking_budget"])]
    raw: bool,
    /// Hold the answer to the JSON Schema in this file
    #[arg(long, value_name = "FILE", conflicts_with = "stop")]
    schema: Option<PathBuf>,
    /// With --json, give each token's log-probability and its N likeliest rivals
    #[arg(long, value_name = "N")]
    logprobs: Option<usize>,
    /// Print token counts and speed on stderr
    #[arg(long)]
    stats: bool,
    #[command(flatten)]
    request: RequestArgs,
}

impl Generate {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        anyhow::ensure!(
            terminal.json || self.logprobs.is_none(),
            crate::Usage("--logprobs needs --json".into())
        );
        let prompt = input::prompt(self.prompt)?;
        let schema = self.schema.as_deref().map(read_schema).transpose()?;
        let options =
            Options { logprobs: self.logprobs, schema: schema.clone(), ..self.request.options() };
        let model = self.request.load(emelex, terminal, &options)?;
        let request = match self.request.opening() {
            _ if self.raw => GenerationRequest::raw(prompt),
            opening if opening.is_empty() => GenerationRequest::text(prompt),
            opening => GenerationRequest::chat([opening, vec![Message::user(prompt)]].concat()),
        };
        let request = schema.into_iter().fold(request.options(options), GenerationRequest::schema);
        let request = self.request.with_thinking(request);
        let (_, completion) = reply::show(&model, request, terminal, &reply::GENERATION)?;
        if self.stats {
            terminal.note(reply::statistics(&completion));
        }
        let is_cut = self.schema.is_some() && completion.finish_reason != FinishReason::Stop;
        anyhow::ensure!(
            !is_cut,
            "the answer was cut before its JSON was whole; raise --max-tokens or the context"
        );
        Ok(())
    }
}

fn read_schema(path: &Path) -> Result<Value> {
    serde_json::from_str(&input::file(path)?)
        .with_context(|| format!("{} is not JSON", path.display()))
}
