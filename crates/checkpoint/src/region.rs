//! A range of a file, mapped while someone reads it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytes::Bytes;
use memmap2::{Mmap, MmapOptions};

use crate::{Error, Result};

/// An open file of weights.
pub(crate) struct WeightFile {
    pub path: PathBuf,
    pub len: u64,
    file: File,
}

impl WeightFile {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let file = File::open(path).map_err(Error::io(path))?;
        let len = file.metadata().map_err(Error::io(path))?.len();
        Ok(Arc::new(Self { path: path.into(), len, file }))
    }

    /// Refuses a file that ends before `end`.
    pub fn require(&self, end: u64) -> Result<()> {
        if end > self.len { Err(Error::truncated(&self.path, self.len, end)) } else { Ok(()) }
    }

    pub fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.require(offset.saturating_add(len as u64))?;
        let mut bytes = vec![0; len];
        self.file.read_exact_at(&mut bytes, offset).map_err(Error::io(&self.path))?;
        Ok(bytes)
    }
}

pub(crate) struct Region {
    /// `None` when only the file's header has been downloaded.
    file: Option<Arc<WeightFile>>,
    offset: u64,
    pub len: usize,
    /// Lets all experts of a stack share one mapping, since a process may hold only so many.
    mapped: Mutex<Weak<Mmap>>,
}

struct Shared(Arc<Mmap>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Region {
    pub fn new(file: Option<Arc<WeightFile>>, offset: u64, len: usize) -> Arc<Self> {
        Arc::new(Self { file, offset, len, mapped: Mutex::default() })
    }

    /// A copy of the bytes, if they have been downloaded.
    pub fn read(&self) -> Result<Option<Vec<u8>>> {
        self.file.as_ref().map(|file| file.read(self.offset, self.len)).transpose()
    }

    pub fn map(&self) -> io::Result<Bytes> {
        let file = self
            .file
            .as_ref()
            .ok_or_else(|| io::Error::other("the weights have not been downloaded"))?;
        let mut mapped = self.mapped.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(map) = mapped.upgrade() {
            return Ok(Bytes::from_owner(Shared(map)));
        }
        let (found, end) = (file.file.metadata()?.len(), self.offset + self.len as u64);
        if found < end {
            return Err(io::Error::other(Error::truncated(&file.path, found, end)));
        }
        #[expect(unsafe_code, reason = "weights are too large to copy")]
        // SAFETY: the range lies within the file and is mapped read-only. As with any mapping, the
        // file must not be rewritten while it is in use; Emelex never changes an installed model.
        let map = Arc::new(unsafe {
            MmapOptions::new().offset(self.offset).len(self.len).map(&file.file)?
        });
        *mapped = Arc::downgrade(&map);
        Ok(Bytes::from_owner(Shared(map)))
    }
}
