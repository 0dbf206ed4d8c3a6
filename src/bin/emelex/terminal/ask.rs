//! Short questions to the person at the terminal. Ctrl-C gives [`Interrupted`].

use std::io::{self, Read};

use anyhow::Result;
use dialoguer::{Confirm, Input, Select};
use rustix::termios::{LocalModes, OptionalActions, SpecialCodeIndex, tcgetattr, tcsetattr};

use super::write_stderr;
use crate::interrupt::Interrupted;

/// The index of one of `choices`. Escape interrupts too.
pub fn choose(question: &str, choices: &[String]) -> Result<usize> {
    let select = Select::new().with_prompt(question).items(choices).default(0);
    Ok(answer(|| select.interact_opt())?.ok_or(Interrupted)?)
}

pub fn confirm(question: &str) -> Result<bool> {
    Ok(answer(|| Confirm::new().with_prompt(question).default(true).interact_opt())? == Some(true))
}

pub fn line(question: &str) -> Result<String> {
    answer(|| Input::<String>::new().with_prompt(question).allow_empty(true).interact_text())
}

/// A line that is not shown. Ctrl-C is read as a key, so that the echo always comes back.
pub fn secret(prompt: &str) -> Result<Vec<u8>> {
    let usual = tcgetattr(io::stdin())?;
    let mut hidden = usual.clone();
    hidden.local_modes -= LocalModes::ECHO | LocalModes::ICANON | LocalModes::ISIG;
    hidden.special_codes[SpecialCodeIndex::VMIN] = 1;
    tcsetattr(io::stdin(), OptionalActions::Now, &hidden)?;
    write_stderr(prompt);
    let typed = read_line();
    tcsetattr(io::stdin(), OptionalActions::Now, &usual)?;
    write_stderr("\n");
    typed
}

fn read_line() -> Result<Vec<u8>> {
    let mut line = Vec::new();
    for byte in io::stdin().lock().bytes() {
        match byte? {
            b'\r' | b'\n' | b'\x04' => break,
            b'\x03' => return Err(Interrupted.into()),
            b'\x08' | b'\x7f' => drop(line.pop()),
            b'\x15' => line.clear(),
            byte => line.push(byte),
        }
    }
    Ok(line)
}

fn answer<T>(ask: impl FnOnce() -> dialoguer::Result<T>) -> Result<T> {
    match ask() {
        Err(dialoguer::Error::IO(error)) if error.kind() == io::ErrorKind::Interrupted => {
            super::restore();
            Err(Interrupted.into())
        }
        outcome => Ok(outcome?),
    }
}
