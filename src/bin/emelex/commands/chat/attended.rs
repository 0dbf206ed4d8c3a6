//! The chat prompt and its slash commands.

use std::io;

use anyhow::{Result, bail};
use dialoguer::MultiSelect;
use emelex::agent::Role;

use super::conversation::Conversation;
use crate::interrupt::{self, Interrupted};
use crate::terminal::editor::Editor;
use crate::terminal::{ClosedPipe, excerpt};

const HELP: &str = "\
/help     Show this
/tools    Choose which tools may run
/undo     Take back the last turn's file edits
/compact  Replace the conversation with a summary
/clear    Begin a new Session
/session  Show this Session
/model    Show the model and its context
/quit     Leave, as Ctrl-D does
Alt-Return or Ctrl-J starts a new line. Ctrl-C stops a turn.";
const RECAP_COLUMNS: usize = 200;

impl Conversation {
    pub fn attend(&mut self, mut first: Option<String>) -> Result<()> {
        let mut editor = Editor::new(self.emelex.home())?;
        self.terminal.note(self.answerer.describe());
        self.show_session();
        self.terminal.note("/help lists the commands.");
        let mut reading = first.is_none().then(|| self.session.agent().read_ahead());
        while let Some(line) =
            first.take().map_or_else(|| editor.read(), |first| Ok(Some(first)))?
        {
            let outcome = match line.trim() {
                "" => Ok(()),
                _ if !is_command(&line) => {
                    reading.take();
                    self.turn(line)
                }
                "/quit" | "/exit" => break,
                "/tools" => Ok(self.choose_tools()?),
                command => self.command(command),
            };
            match outcome {
                Ok(()) => {}
                Err(error) if error.is::<ClosedPipe>() => return Err(error),
                Err(error) if error.is::<Interrupted>() => self.terminal.note("Stopped."),
                Err(error) => self.terminal.error(&error),
            }
        }
        Ok(())
    }

    fn command(&mut self, command: &str) -> Result<()> {
        match command {
            "/help" => self.terminal.note(HELP),
            "/model" => self.terminal.note(self.answerer.describe()),
            "/session" => self.show_session(),
            "/undo" => self.undo(),
            "/compact" => {
                if !self.compact()? {
                    self.terminal.note("There is nothing to summarize.");
                }
            }
            "/clear" => {
                self.restart()?;
                self.show_session();
            }
            _ => self.terminal.warn(format!("there is no command {command}; /help lists them")),
        }
        Ok(())
    }

    fn show_session(&mut self) {
        let (id, workspace) = (self.session.id().to_owned(), self.emelex.directory().display());
        let transcript = self.session.agent().transcript();
        let size = match (transcript.messages.len(), transcript.covered()) {
            (0, _) => "new".into(),
            (all, 0) => format!("{all} messages"),
            (all, covered) => format!("{all} messages, {covered} of them summarized"),
        };
        self.terminal.note(format!("Session {id} in {workspace}: {size}"));
        for (role, label) in [(Role::User, "Last asked"), (Role::Assistant, "Last answer")] {
            if let Some(last) = transcript.messages.iter().rfind(|last| last.role == role) {
                self.terminal.note(format!("{label}: {}", excerpt(&last.content, RECAP_COLUMNS)));
            }
        }
    }

    fn undo(&mut self) {
        let undone = self.kit.workspace.undo();
        for (file, reason) in &undone.kept {
            self.terminal.warn(format!("{file} is left as it is: {reason}"));
        }
        if !undone.restored.is_empty() {
            let files = undone.restored.join(", ");
            self.terminal.note(format!("Took back the changes to {files}."));
            self.session.agent().note(format!("The user has undone your last changes to {files}."));
        } else if undone.kept.is_empty() {
            self.terminal.note("There are no file edits to take back.");
        }
    }

    fn choose_tools(&mut self) -> Result<()> {
        let agent = self.session.agent();
        let tools: Vec<_> = agent.tools().map(|(spec, is_on)| (spec.name.clone(), is_on)).collect();
        if tools.is_empty() {
            self.terminal.note("This Session has no tools.");
            return Ok(());
        }
        // The selector raises Ctrl-C as a signal too, which must not end the process on the spot.
        let interrupted = interrupt::next();
        let selector = MultiSelect::new()
            .with_prompt("Tools that may run (Space toggles, Enter applies, Esc cancels)")
            .items_checked(tools.clone());
        match selector.interact_opt() {
            Ok(Some(chosen)) => {
                for (index, (name, _)) in tools.iter().enumerate() {
                    agent.enable_tool(name, chosen.contains(&index));
                }
            }
            Ok(None) => {}
            Err(dialoguer::Error::IO(error)) if error.kind() == io::ErrorKind::Interrupted => {
                let _ = interrupted.blocking_recv();
                crate::terminal::restore();
                bail!(Interrupted)
            }
            Err(error) => bail!(error),
        }
        Ok(())
    }
}

/// One line that starts with `/word`, which a path such as `/etc/hosts` does not.
fn is_command(line: &str) -> bool {
    let word = line.split_whitespace().next().and_then(|word| word.strip_prefix('/'));
    !line.contains('\n') && word.is_some_and(|word| word.chars().all(char::is_alphabetic))
}
