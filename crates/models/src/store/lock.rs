//! File locks, which the system releases when their process ends, however it ends.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;

use crate::Result;
use crate::error::AtPath;

/// Holds a lock until it is dropped.
#[derive(Debug)]
pub struct Lock {
    _file: File,
}

impl Lock {
    /// Takes the lock alone, unless anyone has it.
    pub(crate) fn try_exclusive(path: &Path) -> Result<Option<Self>> {
        let file = File::options().write(true).create(true).truncate(false).open(path).at(path)?;
        Self::taken(file.try_lock(), file).at(path)
    }

    /// Shares the lock, unless someone has it alone. This works in a read-only store.
    pub(crate) fn try_shared(path: &Path) -> Result<Option<Self>> {
        let file = File::open(path).at(path)?;
        Self::taken(file.try_lock_shared(), file).at(path)
    }

    fn taken(outcome: Result<(), TryLockError>, file: File) -> io::Result<Option<Self>> {
        match outcome {
            Err(TryLockError::WouldBlock) => Ok(None),
            // Some cluster file systems are mounted without locks, and must stay usable.
            Err(TryLockError::Error(error)) if error.kind() != io::ErrorKind::Unsupported => {
                Err(error)
            }
            _ => Ok(Some(Self { _file: file })),
        }
    }
}
