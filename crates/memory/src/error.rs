use std::io;
use std::path::PathBuf;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why memory could not do something. Each message names the cause and the next step.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the variants")]
pub enum Error {
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("{} was written by a newer Emelex, and is left untouched; upgrade Emelex", .0.display())]
    Newer(PathBuf),
    #[error(
        "{} is damaged ({cause}), and is left untouched; restore it from a backup, or move it away to start afresh",
        path.display()
    )]
    Damaged { path: PathBuf, cause: String },
    #[error(
        "cannot write {}: {cause}; all that was saved is intact, so make room on the disk and try again",
        path.display()
    )]
    Disk { path: PathBuf, cause: String },
    #[error(
        "this home is on a file system whose locks do not reach other hosts, and {host} uses it; set EMELEX_HOME to another folder here, or delete {} once that host is done with it",
        claim.display()
    )]
    OtherHost { host: String, claim: PathBuf },
    #[error("another process has kept the memory database locked for a minute; try again")]
    Busy,
    #[error("the memory database failed: {0}")]
    Database(#[from] rusqlite::Error),
    #[error("no single Session has the id `{0}`; `emelex memory sessions list --all` shows them")]
    NoSession(String),
    #[error("{name} is in use by process {pid} on {host}; end that first{}", if *is_remote { ", or if it has died, wait five minutes" } else { "" })]
    InUse { name: String, host: String, pid: u32, is_remote: bool },
    #[error("another process has taken over {0}; resume it again")]
    LeaseLost(String),
    #[error(
        "Session {session} stopped while it ran `{call}`, which may or may not have taken effect; check that, then run `emelex memory sessions recover {session} --accept-unknown-effects`"
    )]
    Uncertain { session: String, call: String },
    #[error("Session {session} is damaged at message {position}; delete it, or restore a backup")]
    DamagedSession { session: String, position: usize },
    #[error(
        "this workspace has no Knowledge `{0}`; `emelex memory knowledge list` shows what it has"
    )]
    NoKnowledge(String),
    #[error("`{key}` has no version {version}; `emelex memory knowledge history` shows them")]
    NoVersion { key: String, version: u32 },
    #[error("there is no failed job {0}; `emelex memory failures` shows them")]
    NoJob(i64),
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Model(#[from] emelex_agent::Error),
}
