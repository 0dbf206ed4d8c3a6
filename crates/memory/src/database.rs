//! Opening the database, and its transactions.
//!
//! It always has a rollback journal. A write-ahead log needs memory that all its users share, and
//! no host can tell that it is the only one: the server of a network folder sees it as local.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, OptionalExtension, Params, Row, TransactionBehavior};

use crate::{Error, Result, mount};

const FILE: &str = "memory.db";
/// "EMLX".
const APPLICATION_ID: u32 = 0x454d_4c58;
/// Entry N takes version N to N + 1. One that has been released never changes.
const MIGRATIONS: &[&str] = &[include_str!("migrations/1.sql")];
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);
/// A database up to this size is checked whole whenever it is opened, which takes a moment.
const CHECKED_BYTES: u64 = 1 << 20;

/// The database of one home. Clones share a connection.
#[derive(Clone, Debug)]
pub struct Memory {
    connection: Arc<Mutex<Connection>>,
    path: PathBuf,
}

impl Memory {
    /// Opens the database in a folder, creating or upgrading it as needed.
    ///
    /// One that is newer or damaged is refused, and not written to.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        create_privately(&path).map_err(|cause| Error::File { path: path.clone(), cause })?;
        mount::check_locks(folder)?;
        let memory = Self { connection: Arc::new(Connection::open(&path)?.into()), path };
        let version = memory.with(|connection| {
            connection.busy_timeout(BUSY_TIMEOUT)?;
            memory.version(connection)
        })?;
        if memory.bytes() <= CHECKED_BYTES {
            memory.check()?;
        }
        memory.with(|connection| {
            Ok(connection.execute_batch(
                "PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
                PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;",
            )?)
        })?;
        if version < MIGRATIONS.len() {
            memory.migrate()?;
        }
        Ok(memory)
    }

    /// The database's file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.path.metadata().map_or(0, |found| found.len())
    }

    pub(crate) fn check(&self) -> Result<()> {
        let verdict: String = self.with(|connection| {
            Ok(connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?)
        })?;
        if verdict == "ok" { Ok(()) } else { Err(self.damaged(verdict.replace('\n', " "))) }
    }

    /// Reads one consistent state. Writers wait meanwhile, so `work` must not.
    pub(crate) fn read<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        self.with(|connection| work(&*connection.transaction()?))
    }

    /// Makes all of a change or none, and returns once it is on the disk.
    pub(crate) fn write<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        self.with(|connection| {
            let change = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            // A newer release may have upgraded it since it was opened.
            self.version(&change)?;
            let outcome = work(&change)?;
            change.commit()?;
            Ok(outcome)
        })
    }

    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        let outcome = work(&mut self.connection.lock().unwrap_or_else(PoisonError::into_inner));
        outcome.map_err(|error| match &error {
            Error::Database(cause) => match cause.sqlite_error_code() {
                Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => self.damaged(cause),
                Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => {
                    Error::Disk { path: self.path.clone(), cause: cause.to_string() }
                }
                Some(ErrorCode::DatabaseBusy) => Error::Busy,
                _ => error,
            },
            _ => error,
        })
    }

    fn version(&self, connection: &Connection) -> Result<usize> {
        let (application, version, pages): (u32, usize, u64) = connection.query_row(
            "SELECT * FROM pragma_application_id, pragma_user_version, pragma_page_count",
            [],
            |row| row.try_into(),
        )?;
        match (application, version) {
            (APPLICATION_ID, _) if version > MIGRATIONS.len() => {
                Err(Error::Newer(self.path.clone()))
            }
            (APPLICATION_ID, 1..) => Ok(version),
            (0, 0) if pages <= 1 => Ok(0),
            _ => Err(self.damaged("it is not a database of Emelex")),
        }
    }

    fn migrate(&self) -> Result<()> {
        self.write(|db| {
            for migration in &MIGRATIONS[self.version(db)?..] {
                db.execute_batch(migration)?;
            }
            db.pragma_update(None, "application_id", APPLICATION_ID)?;
            Ok(db.pragma_update(None, "user_version", MIGRATIONS.len())?)
        })
    }

    fn damaged(&self, cause: impl ToString) -> Error {
        Error::Damaged { path: self.path.clone(), cause: cause.to_string() }
    }
}

/// An existing file is not opened, since closing it would drop this process's locks on it.
fn create_privately(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    match File::options().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

pub(crate) fn rows<T>(
    db: &Connection,
    sql: &str,
    params: impl Params,
    read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
) -> Result<Vec<T>> {
    Ok(db.prepare_cached(sql)?.query_map(params, read)?.collect::<Result<_, _>>()?)
}

/// A workspace's number, or zero, which matches nothing.
pub(crate) fn workspace_id(db: &Connection, path: &Path) -> Result<i64> {
    let (sql, path) = ("SELECT id FROM workspaces WHERE path = ?", path.as_os_str().as_bytes());
    Ok(db.query_row(sql, [path], |row| row.get(0)).optional()?.unwrap_or(0))
}

pub(crate) fn add_workspace(db: &Connection, path: &Path) -> Result<i64> {
    db.execute(
        "INSERT OR IGNORE INTO workspaces (path) VALUES (?)",
        [path.as_os_str().as_bytes()],
    )?;
    workspace_id(db, path)
}

pub(crate) fn path_at(row: &Row<'_>, column: usize) -> rusqlite::Result<PathBuf> {
    Ok(std::ffi::OsStr::from_bytes(row.get_ref(column)?.as_blob()?).into())
}

/// JSON cannot hold a path that is not UTF-8.
pub(crate) fn lossy<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

/// SQLite's `LIMIT`, which is signed.
pub(crate) fn limit(most: usize) -> i64 {
    most.try_into().unwrap_or(i64::MAX)
}
