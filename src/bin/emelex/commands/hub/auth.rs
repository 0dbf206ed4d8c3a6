//! `emelex hub auth`

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use emelex::Emelex;
use emelex::hub::TokenSource;
use serde_json::json;

use crate::Usage;
use crate::terminal::{Terminal, ask};

const MAX_TOKEN_BYTES: usize = 4096;

#[derive(Subcommand)]
pub enum Auth {
    /// Store a token, typed at a hidden prompt
    Login {
        /// Read it from one line of standard input instead
        #[arg(long)]
        token_stdin: bool,
        /// Taken only to be refused, as the parser's own refusal would print it
        #[arg(hide = true)]
        stray: Vec<String>,
    },
    /// Say where the token in use comes from
    Status,
    /// Delete the stored token
    Logout,
}

impl Auth {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        let source = emelex.hub_token_source();
        let (kind, line) = match self {
            Self::Status => {
                let (source, line) = describe(source);
                return terminal.result(&json!({"type": "hub_auth", "source": source}), line);
            }
            Self::Login { token_stdin, stray } => {
                ensure!(
                    stray.is_empty(),
                    Usage(
                        "a token is never taken as an argument, which others can see; \
                        type it at the prompt, or use --token-stdin"
                            .into()
                    )
                );
                emelex.store_hub_token(Some(&read_token(terminal, token_stdin)?))?;
                ("hub_login", "The token is stored.")
            }
            Self::Logout => {
                emelex.store_hub_token(None)?;
                ("hub_logout", "No token is stored now.")
            }
        };
        if matches!(source, TokenSource::Given | TokenSource::Disabled) {
            terminal.warn("HF_TOKEN is set, and it decides until it is unset");
        }
        terminal.result(&json!({"type": kind}), line)
    }
}

fn describe(source: TokenSource) -> (&'static str, &'static str) {
    match source {
        TokenSource::Given => ("environment", "The token comes from HF_TOKEN."),
        TokenSource::Disabled => ("disabled", "Anonymous, because HF_TOKEN is empty."),
        TokenSource::Stored => ("stored", "The token comes from config.toml in the home."),
        TokenSource::Withheld => {
            ("withheld", "Anonymous: the stored token is not sent to the mirror in HF_ENDPOINT.")
        }
        TokenSource::Anonymous => {
            ("anonymous", "Anonymous. `emelex hub auth login` stores a token.")
        }
    }
}

fn read_token(terminal: Terminal, from_stdin: bool) -> Result<String> {
    let mut line = Vec::new();
    if from_stdin {
        io::stdin().lock().take(MAX_TOKEN_BYTES as u64 + 1).read_until(b'\n', &mut line)?;
    } else {
        ensure!(
            terminal.is_attended(),
            Usage("there is no terminal to ask on; pipe the token to --token-stdin".into())
        );
        line = ask::secret("Token (hidden): ")?;
    }
    ensure!(line.len() <= MAX_TOKEN_BYTES, "that is too long to be a token");
    let text = String::from_utf8(line).ok().context("the token is not UTF-8 text")?;
    let token = text.trim_start_matches('\u{feff}').trim();
    ensure!(!token.is_empty(), "no token was given; make one at huggingface.co/settings/tokens");
    Ok(token.into())
}
