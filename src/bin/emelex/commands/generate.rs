//! `emelex generate`

use anyhow::Result;
use clap::Args;
use emelex::Emelex;
use emelex::generation::{GenerationRequest, Message, Options};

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
        let options = Options { logprobs: self.logprobs, ..self.request.options() };
        let model = self.request.load(emelex, terminal, &options)?;
        let request = match self.request.opening() {
            _ if self.raw => GenerationRequest::raw(prompt),
            opening if opening.is_empty() => GenerationRequest::text(prompt),
            opening => GenerationRequest::chat([opening, vec![Message::user(prompt)]].concat()),
        };
        let request = self.request.with_thinking(request.options(options));
        let (_, completion) = reply::show(&model, request, terminal, &reply::GENERATION)?;
        if self.stats {
            terminal.note(reply::statistics(&completion));
        }
        Ok(())
    }
}
