//! Hashes of file contents, computed as the bytes go by.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

const READ_BUFFER: usize = 1 << 20;

/// Hashes and counts what is written to it.
#[derive(Clone)]
pub(crate) struct Hasher {
    sha256: Context,
    git_blob: Option<Context>,
    len: u64,
}

impl Hasher {
    pub fn new() -> Self {
        Self { sha256: Context::new(&SHA256), git_blob: None, len: 0 }
    }

    /// Also computes Git's id for a file of `size` bytes, the only hash that the Hub gives for small files.
    pub fn with_git_blob(size: u64) -> Self {
        let mut git_blob = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
        git_blob.update(format!("blob {size}\0").as_bytes());
        Self { git_blob: Some(git_blob), ..Self::new() }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.sha256.update(bytes);
        if let Some(git_blob) = &mut self.git_blob {
            git_blob.update(bytes);
        }
        self.len += bytes.len() as u64;
    }

    pub fn update_from_file(mut self, path: &Path) -> io::Result<Self> {
        io::copy(&mut BufReader::with_capacity(READ_BUFFER, File::open(path)?), &mut self)?;
        Ok(self)
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn sha256(&self) -> String {
        hex::encode(self.sha256.clone().finish())
    }

    pub fn git_blob(&self) -> Option<String> {
        self.git_blob.clone().map(|context| hex::encode(context.finish()))
    }
}

impl Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_match_git_and_sha256sum() {
        let mut hasher = Hasher::with_git_blob(6);
        hasher.update(b"hel");
        hasher.update(b"lo\n");
        assert_eq!(hasher.git_blob().unwrap(), "ce013625030ba8dba906f756967f9e9ca394464a");
        assert_eq!(
            hasher.sha256(),
            "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03"
        );
    }
}
