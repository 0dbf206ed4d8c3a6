//! `emelex chat`

use anyhow::{Result, ensure};
use clap::Args;
use emelex::Emelex;
use emelex::generation::{Completion, GenerationRequest, Message};
use emelex::model::{Capability, Model};
use serde_json::json;

use super::reply;
use super::request::RequestArgs;
use crate::interrupt::Interrupted;
use crate::terminal::editor::Editor;
use crate::terminal::{ClosedPipe, Terminal, describe, input};

const HELP: &str = "\
/help   Show this
/clear  Forget the conversation
/model  Show the model and its context
/quit   Leave, as Ctrl-D does
Alt-Return or Ctrl-J starts a new line. Ctrl-C stops a reply.";

#[derive(Args)]
pub struct Chat {
    /// The first message; without a terminal it is the only one [default: standard input]
    prompt: Option<String>,
    #[command(flatten)]
    request: RequestArgs,
}

struct Conversation {
    model: Model,
    request: RequestArgs,
    messages: Vec<Message>,
    terminal: Terminal,
}

impl Chat {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        if terminal.is_attended() {
            return Conversation::open(emelex, terminal, self.request)?
                .attend(Editor::new(emelex.home())?, self.prompt);
        }
        let prompt = input::prompt(self.prompt)?;
        Conversation::open(emelex, terminal, self.request)?.turn(prompt).map(drop)
    }
}

impl Conversation {
    fn open(emelex: &Emelex, terminal: Terminal, request: RequestArgs) -> Result<Self> {
        let model = request.load(emelex, terminal, &request.options())?;
        ensure!(
            model.capabilities().contains(&Capability::Chat),
            "{} has no chat template; choose its instruction-tuned variant, or use `emelex generate`",
            model.id().model()
        );
        let conversation = Self { model, messages: request.opening(), request, terminal };
        terminal.record(&json!({"type": "session", "session_id": null, "model_snapshot": conversation.model.id(), "resumed": false}))?;
        Ok(conversation)
    }

    fn attend(mut self, mut editor: Editor, mut first: Option<String>) -> Result<()> {
        self.show_model();
        self.terminal.note("/help lists the commands.");
        while let Some(line) =
            first.take().map_or_else(|| editor.read(), |first| Ok(Some(first)))?
        {
            match line.trim() {
                "" => {}
                "/help" => self.terminal.note(HELP),
                "/model" => self.show_model(),
                "/quit" => break,
                "/clear" => {
                    self.messages = self.request.opening();
                    self.terminal.note("The conversation is forgotten.");
                }
                command if is_command(command) => {
                    self.terminal.warn(format!("there is no command {command}; /help lists them"))
                }
                _ => self.attended_turn(line)?,
            }
        }
        Ok(())
    }

    fn attended_turn(&mut self, message: String) -> Result<()> {
        match self.turn(message) {
            Ok(completion) => self.terminal.note(reply::statistics(&completion)),
            Err(error) if error.is::<Interrupted>() => {
                self.terminal.note("Stopped. That turn is not part of the conversation.")
            }
            Err(error) if error.is::<ClosedPipe>() => return Err(error),
            Err(error) => {
                self.terminal.error(&error);
                self.terminal
                    .note("That turn is not part of the conversation. /clear starts a new one.");
            }
        }
        Ok(())
    }

    /// Only a turn that is answered joins the conversation, so that roles always alternate.
    fn turn(&mut self, message: String) -> Result<Completion> {
        self.terminal.record(&json!({"type": "turn_started"}))?;
        let mut messages = self.messages.clone();
        messages.push(Message::user(message));
        let request = self.request.with_thinking(
            GenerationRequest::chat(messages.clone()).options(self.request.options()),
        );
        match reply::show(&self.model, request, self.terminal, &reply::TURN) {
            Ok((answer, completion)) => {
                messages.push(answer);
                self.messages = messages;
                Ok(completion)
            }
            Err(error) if error.is::<Interrupted>() => {
                self.terminal.record(&json!({"type": "cancelled"})).and(Err(error))
            }
            Err(error) => self
                .terminal
                .record(&json!({"type": "turn_failed", "message": describe(&error)}))
                .and(Err(error)),
        }
    }

    fn show_model(&self) {
        self.terminal.note(format!(
            "{}, context of {} tokens",
            self.model.id(),
            self.model.fit().context_tokens
        ));
    }
}

/// One line that starts with `/word`, which a path such as `/etc/hosts` does not.
fn is_command(line: &str) -> bool {
    let word = line.split_whitespace().next().and_then(|word| word.strip_prefix('/'));
    !line.contains('\n') && word.is_some_and(|word| word.chars().all(char::is_alphabetic))
}
