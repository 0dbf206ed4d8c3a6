//! Reading chat messages, with line editing and history.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use crate::interrupt::Interrupted;

pub struct Editor {
    editor: DefaultEditor,
    history: PathBuf,
}

impl Editor {
    pub fn new(home: &Path) -> Result<Self> {
        // With stdout redirected, only replies may go there.
        let behavior =
            if io::stdout().is_terminal() { Behavior::Stdio } else { Behavior::PreferTerm };
        let mut editor = DefaultEditor::with_config(
            Config::builder().behavior(behavior).max_history_size(1000)?.build(),
        )?;
        let enter = |modifiers| KeyEvent(KeyCode::Enter, modifiers);
        for key in [enter(Modifiers::SHIFT), enter(Modifiers::ALT), KeyEvent::ctrl('J')] {
            editor.bind_sequence(key, Cmd::Newline);
        }
        let cache = home.join("cache");
        let history = cache.join("prompt_history");
        // Chat works without history, as in a read-only home.
        let _ = emelex_models::create_private_folder(&cache);
        let _ = editor.load_history(&history);
        Ok(Self { editor, history })
    }

    /// The next message exactly as it was typed, or nothing at the end of input.
    pub fn read(&mut self) -> Result<Option<String>> {
        match self.editor.readline("> ") {
            Ok(message) => {
                self.editor.add_history_entry(&message)?;
                let _ = self.editor.append_history(&self.history);
                Ok(Some(message))
            }
            Err(ReadlineError::Eof) => Ok(None),
            Err(ReadlineError::Interrupted) => Err(Interrupted.into()),
            Err(error) => Err(error).context("cannot read from the terminal"),
        }
    }
}
