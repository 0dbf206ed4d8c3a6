//! `emelex generate`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use emelex::Emelex;
use emelex::generation::{FinishReason, GenerationRequest, Message, Options};
use serde_json::Value;

use super::reply;
use super::request::RequestArgs;
use super::tools::ToolArgs;
use crate::terminal::turn::TurnView;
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
    /// Let the model use tools, as in a chat that is not saved
    #[arg(long, conflicts_with_all = ["raw", "schema", "logprobs"])]
    agent: bool,
    #[command(flatten)]
    request: RequestArgs,
    #[command(flatten)]
    tools: ToolArgs,
}

impl Generate {
    pub fn run(mut self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        anyhow::ensure!(
            terminal.json || self.logprobs.is_none(),
            crate::Usage("--logprobs needs --json".into())
        );
        anyhow::ensure!(
            self.agent || !(self.tools.approve_all || self.tools.has_settings()),
            crate::Usage("the options for tools need --agent".into())
        );
        let prompt = input::prompt(self.prompt.take())?;
        if self.agent {
            return self.run_agent(emelex, terminal, prompt);
        }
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
        let completion = reply::show(&model, request, terminal)?;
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

    fn run_agent(&self, emelex: &Emelex, terminal: Terminal, prompt: String) -> Result<()> {
        let (mut answerer, overrides) = self.request.begin(emelex, terminal)?;
        let kit = self.tools.kit(emelex, terminal, &mut answerer, None)?;
        let settings = kit.settings(emelex, terminal, &answerer, overrides)?;
        let mut agent = kit.agent(&settings, answerer.model, terminal).build();
        kit.runner.run(async |cancel| {
            let mut view = TurnView::new(terminal, cancel).with_footer(self.stats);
            let outcome = agent.turn(prompt, cancel, |event| view.show(&event)).await;
            view.finish()?;
            Ok(outcome.map(drop)?)
        })
    }
}

fn read_schema(path: &Path) -> Result<Value> {
    serde_json::from_str(&input::file(path)?)
        .with_context(|| format!("{} is not JSON", path.display()))
}
