//! `emelex serve`

use std::env;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use emelex::Emelex;
use emelex::model::Selector;
use emelex::server::{ApiKey, Installed, Notice, Server, Settings};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use super::reply;
use crate::interrupt::{self, Interrupted};
use crate::select;
use crate::terminal::Terminal;

const KEY_VARIABLE: &str = "EMELEX_API_KEY";
const KEY_FILE: &str = "api_key";
/// They parse, tokenize and load. Each keeps a heap of its own, so more only take memory.
const WORKER_THREADS: usize = 4;
/// The lines that may wait for a log that nobody reads. Later ones are dropped.
const LOG_BACKLOG: usize = 1024;
const LOG_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Serve {
    /// Load this model at once, and use it for requests that name none of ours
    #[arg(short, long, value_name = "REF")]
    model: Option<Selector>,
    /// The address to listen on; there is no TLS
    #[arg(long, default_value = "127.0.0.1", value_name = "ADDRESS")]
    host: String,
    /// The port; 0 takes a free one
    #[arg(long, default_value_t = 8420, value_name = "N")]
    port: u16,
    /// Unload a model that has not been used for this long
    #[arg(long, default_value_t = Settings::default().idle.as_secs(), value_name = "N")]
    idle_seconds: u64,
}

impl Serve {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        let (key, key_file) = key(emelex)?;
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.max_blocking_threads(WORKER_THREADS).enable_all().build()?;
        let listener =
            runtime.block_on(TcpListener::bind((&*self.host, self.port))).with_context(|| {
                format!(
                    "cannot listen on {}:{}; choose another --host or --port",
                    self.host, self.port
                )
            })?;
        let address = listener.local_addr()?;
        if !address.ip().is_loopback() {
            terminal.warn("other machines can connect, and the key and all text cross the network unencrypted");
        }
        if self.model.is_some() {
            select::model(emelex, terminal, self.model.as_ref())?;
        }

        let (notices, backlog) = mpsc::sync_channel(LOG_BACKLOG);
        let (writing, written) = mpsc::channel::<()>();
        std::thread::spawn(move || {
            backlog.into_iter().for_each(|notice| log(terminal, notice));
            drop(writing);
        });
        let settings =
            Settings { idle: Duration::from_secs(self.idle_seconds), ..Settings::default() };
        let catalog = Installed::new(emelex, self.model.clone())?;
        let server =
            Server::new(catalog, key, settings, move |notice| drop(notices.try_send(notice)));

        let outcome = runtime.block_on(async {
            if self.model.is_some() {
                server.preload().await?;
            }
            let (mut terminated, interrupted) =
                (signal(SignalKind::terminate())?, interrupt::next());
            let url = format!("http://{address}");
            terminal
                .result(&json!({"type": "listening", "url": url, "key_file": key_file}), &url)?;
            let place = key_file.map_or(KEY_VARIABLE.into(), |path| path.display().to_string());
            terminal.note(format!("Clients need the key in {place}."));

            let mut outcome = Ok(());
            let stop = async {
                tokio::select! {
                    _ = terminated.recv() => {}
                    _ = interrupted => outcome = Err(Interrupted.into()),
                }
                terminal.note("Stopping.");
            };
            server.run(listener, stop).await;
            outcome
        });
        drop(runtime);
        written.recv_timeout(LOG_PATIENCE).ok();
        outcome
    }
}

/// The key, and the file that holds it unless the environment does.
fn key(emelex: &Emelex) -> Result<(ApiKey, Option<PathBuf>)> {
    if let Some(key) = env::var_os(KEY_VARIABLE).filter(|key| !key.is_empty()) {
        return Ok((ApiKey::new(&key.to_string_lossy()).context(KEY_VARIABLE)?, None));
    }
    let home = emelex.home();
    let created = DirBuilder::new().recursive(true).mode(0o700).create(home);
    created.with_context(|| format!("cannot use the folder {}", home.display()))?;
    let path = home.join(KEY_FILE);
    Ok((ApiKey::stored(&path)?, Some(path)))
}

fn log(terminal: Terminal, notice: Notice) {
    let (record, line) = match notice {
        Notice::Warning(message) => return terminal.warn(message),
        Notice::Loaded { id, context, took } => {
            let seconds = took.as_secs_f64();
            (
                json!({"type": "loaded", "id": id, "context_tokens": context, "seconds": seconds}),
                format!("Loaded {id} in {seconds:.1} s, with a context of {context} tokens"),
            )
        }
        Notice::Unloaded { id, reason } => (
            json!({"type": "unloaded", "id": id, "reason": reason}),
            format!("Unloaded {id}: {reason}"),
        ),
        Notice::Answered { model, completion } => (
            json!({
                "type": "answered", "model": model, "finish_reason": completion.finish_reason,
                "usage": completion.usage, "drafts": completion.drafts, "diverged_at": completion.diverged_at,
            }),
            format!("{model}: {}", reply::statistics(&completion)),
        ),
        Notice::Refused { path, status } => (
            json!({"type": "refused", "path": path, "status": status}),
            format!("Refused {path} with {status}"),
        ),
    };
    if terminal.json { terminal.side_record(&record) } else { terminal.note(line) }
}
