//! Text that users hand over whole: a prompt or a file.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::Usage;

/// Four times a million-token context.
const MAX_BYTES: u64 = 16 << 20;

/// The prompt: the argument or, if that is absent or `-`, standard input.
pub fn prompt(argument: Option<String>) -> Result<String> {
    let prompt = match argument {
        Some(prompt) if prompt != "-" => prompt,
        None if io::stdin().is_terminal() => String::new(),
        _ => read(io::stdin()).context("cannot read the prompt from standard input")?,
    };
    ensure!(
        !prompt.trim().is_empty(),
        Usage("there is no prompt; give one as an argument or on standard input".into())
    );
    Ok(prompt)
}

/// A text file, with Unix line ends.
pub fn file(path: &Path) -> Result<String> {
    let text = File::open(path)
        .map_err(Into::into)
        .and_then(read)
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.replace("\r\n", "\n"))
}

fn read(source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is longer than 16 MiB");
    let text =
        std::str::from_utf8(&bytes).ok().context("it is not UTF-8 text; save it as UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}').into())
}
