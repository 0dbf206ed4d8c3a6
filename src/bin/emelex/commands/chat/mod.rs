//! `emelex chat` and `emelex resume`

mod attended;
mod conversation;

use anyhow::{Result, ensure};
use clap::Args;
use emelex::Emelex;

use self::conversation::Conversation;
use super::place::PlaceArgs;
use super::request::RequestArgs;
use super::tools::ToolArgs;
use crate::Usage;
use crate::terminal::{Terminal, input};

#[derive(Args)]
pub struct Chat {
    /// The first message; without a terminal it is the only one [default: standard input]
    prompt: Option<String>,
    /// Go on with the workspace's latest Session, or with the one named
    #[arg(long, value_name = "SESSION", num_args = 0..=1, require_equals = true)]
    resume: Option<Option<String>>,
    #[command(flatten)]
    request: RequestArgs,
    #[command(flatten)]
    tools: ToolArgs,
    #[command(flatten)]
    place: PlaceArgs,
}

#[derive(Args)]
pub struct Resume {
    /// The next message; without a terminal it is the only one [default: standard input]
    prompt: Option<String>,
    /// The Session's id, or the start of it [default: the workspace's latest]
    #[arg(long)]
    session: Option<String>,
    /// Run every call without asking, including commands and reads outside the workspace
    #[arg(long)]
    approve_all: bool,
    #[command(flatten)]
    place: PlaceArgs,
}

impl Chat {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        let Self { prompt, resume, request, tools, place } = self;
        ensure!(
            resume.is_none() || !(request.has_settings() || tools.has_settings()),
            Usage(
                "a resumed Session keeps its model, instructions, sampling and tools; \
                leave those options out, or begin a new chat"
                    .into()
            )
        );
        converse(terminal, prompt, || match resume {
            Some(id) => Conversation::resume(
                emelex,
                terminal,
                id,
                tools.approve_all,
                request.context_tokens,
                &place,
            ),
            None => Conversation::begin(emelex, terminal, &request, &tools, &place),
        })
    }
}

impl Resume {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        converse(terminal, self.prompt, || {
            Conversation::resume(
                emelex,
                terminal,
                self.session,
                self.approve_all,
                None,
                &self.place,
            )
        })
    }
}

fn converse(
    terminal: Terminal,
    prompt: Option<String>,
    open: impl FnOnce() -> Result<Conversation>,
) -> Result<()> {
    if terminal.is_attended() {
        let mut conversation = open()?;
        let outcome = conversation.attend(prompt);
        conversation.close();
        return outcome;
    }
    let prompt = input::prompt(prompt)?;
    let mut conversation = open()?;
    let outcome = conversation.turn(prompt);
    conversation.close();
    outcome
}
