//! A file of which some bytes are on disk, and the record of which.
//!
//! A file is cut into pieces, each of which fills from its start. A ledger beside it has one
//! little-endian `u64` for each piece: the bytes that it holds. A count is written after its bytes,
//! so a kill loses nothing. A file without a ledger holds the start of the remote one.

use std::fs::{self, File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::Result;
use crate::error::AtPath;
use crate::store::remove_file;

/// Long enough that the round trip before each piece costs little.
const PIECE_BYTES: u64 = if cfg!(test) { 16 } else { 16 << 20 };
const COUNT_BYTES: usize = size_of::<u64>();

pub(super) struct Partial {
    pub path: PathBuf,
    pub file: Arc<File>,
    size: u64,
    ledger: Option<File>,
    counts: Vec<AtomicU64>,
    held: AtomicU64,
}

impl Partial {
    /// Takes up what `path` holds of a file of `size` bytes.
    pub fn open(path: PathBuf, size: u64) -> Result<Self> {
        let mut found = path.metadata().ok();
        // Adding to a shared file would change the snapshot that has it too.
        let is_unusable =
            |found: &mut Metadata| found.len() > size || (found.len() < size && found.nlink() > 1);
        if found.take_if(is_unusable).is_some() {
            Self::discard(&path)?;
        }
        let len = found.map(|found| found.len());
        let pieces = size.div_ceil(PIECE_BYTES) as usize;
        let ledger_path = beside(&path, "ledger");
        let recorded = fs::read(&ledger_path).ok().filter(|all| all.len() == pieces * COUNT_BYTES);
        let count = |index: usize| {
            let within = len.unwrap_or(0).saturating_sub(index as u64 * PIECE_BYTES);
            let recorded = recorded.as_ref().map(|all| all.as_chunks().0[index]);
            within.min(PIECE_BYTES).min(recorded.map_or(u64::MAX, u64::from_le_bytes))
        };
        let counts: Vec<_> = (0..pieces).map(count).collect();
        let held = counts.iter().sum();

        // A whole file may be read-only, and shared with an installed snapshot.
        let is_whole = len.is_some() && held == size;
        let open = |path: &Path| {
            File::options().read(true).write(!is_whole).create(!is_whole).truncate(false).open(path)
        };
        let start_ledger = || -> io::Result<File> {
            let bytes: Vec<_> = counts.iter().copied().flat_map(u64::to_le_bytes).collect();
            let ledger = open(&ledger_path)?;
            ledger.write_all_at(&bytes, 0).map(|()| ledger)
        };
        let ledger = (pieces > 1 && !is_whole).then(start_ledger).transpose().at(&ledger_path)?;
        Ok(Self {
            file: open(&path).at(&path)?.into(),
            path,
            size,
            ledger,
            counts: counts.into_iter().map(AtomicU64::new).collect(),
            held: AtomicU64::new(held),
        })
    }

    /// Deletes the file at `path` with its ledger.
    pub fn discard(path: &Path) -> Result<()> {
        remove_file(path)?;
        remove_file(&beside(path, "ledger"))
    }

    /// Leaves a whole file with nothing beside it.
    pub fn close(&self) -> Result<()> {
        remove_file(&beside(&self.path, "ledger"))
    }

    pub fn pieces(&self) -> usize {
        self.counts.len()
    }

    pub fn piece(&self, index: usize) -> Range<u64> {
        let start = index as u64 * PIECE_BYTES;
        start..self.size.min(start + PIECE_BYTES)
    }

    /// The bytes on disk, in all pieces.
    pub fn held(&self) -> u64 {
        self.held.load(Relaxed)
    }

    /// The first missing byte from the piece that holds byte `from` on, or else the size.
    pub fn first_gap(&self, from: u64) -> u64 {
        let gap = |index: usize| {
            let piece = self.piece(index);
            Some(piece.start + self.counts[index].load(Relaxed)).filter(|end| *end < piece.end)
        };
        ((from / PIECE_BYTES) as usize..self.pieces()).find_map(gap).unwrap_or(self.size)
    }

    /// Writes bytes that leave no gap before them in their piece.
    pub fn write(&self, at: u64, bytes: &[u8]) -> Result<()> {
        self.file.write_all_at(bytes, at).at(&self.path)?;
        let end = at + bytes.len() as u64;
        for index in (at / PIECE_BYTES) as usize..end.div_ceil(PIECE_BYTES) as usize {
            let piece = self.piece(index);
            let count = end.min(piece.end) - piece.start;
            let gained = count.saturating_sub(self.counts[index].fetch_max(count, Relaxed));
            self.held.fetch_add(gained, Relaxed);
            if let Some(ledger) = self.ledger.as_ref().filter(|_| gained > 0) {
                let place = (index * COUNT_BYTES) as u64;
                ledger.write_all_at(&count.to_le_bytes(), place).at(&self.path)?;
            }
        }
        Ok(())
    }
}

/// A hidden name, which no file of a snapshot can have.
pub(super) fn beside(path: &Path, extension: &str) -> PathBuf {
    path.with_file_name(format!(".{}.{extension}", path.file_name().unwrap_or_default().display()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn what_was_written_in_any_order_is_found_again(
            size in 1..100_u8,
            writes in prop::collection::vec((0..100_u64, 1..40_u64), 0..12),
        ) {
            let folder = tempfile::tempdir().unwrap();
            let (path, whole) = (folder.path().join("file"), Vec::from_iter(1..=size));
            let size = u64::from(size);
            let mut written = vec![0; whole.len()];
            for (from, len) in writes.into_iter().chain([(0, size)]) {
                let partial = Partial::open(path.clone(), size).unwrap();
                prop_assert_eq!(partial.held(), written.iter().sum::<u64>());
                let start = partial.first_gap(from % size);
                let span = start as usize..size.min(start + len) as usize;
                if !span.is_empty() {
                    partial.write(start, &whole[span.clone()]).unwrap();
                    written[span].fill(1);
                }
                prop_assert_eq!(partial.held(), written.iter().sum::<u64>());
            }
            prop_assert_eq!(fs::read(&path).unwrap(), whole);
        }
    }
}
