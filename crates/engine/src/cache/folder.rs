//! The folder of saved states, which several processes and models may share without locks.
//!
//! A file appears whole, by a rename, and never changes. Any process may delete one at any time.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::{self, DirBuilder, File, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use emelex_plan::{Error, Program, StateId};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::file;
use crate::DiskCache;

const PREFIX: &str = "emelex-";
const COMPLETE: &str = ".state";
const PARTIAL: &str = ".partial";
/// An empty file whose time says when a conversation was forgotten.
const FORGOTTEN: &str = ".forgotten";
const DEFAULT_BYTES: u64 = 10_000_000_000;
/// A partial file that has not grown for this long was left by a process that died.
const ABANDONED: Duration = Duration::from_secs(600);
/// No engine holds an unsaved state for this long.
const REMEMBERED: Duration = Duration::from_secs(30 * 24 * 3600);

/// The hash of a conversation's name, which is part of the names of its files.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Owner(u64);

pub(super) struct Folder {
    path: PathBuf,
    key: u128,
    bytes: Option<u64>,
    context: usize,
    /// The tokens in each file of this model, or none if the file is of no use here.
    index: HashMap<String, Option<Vec<u32>>>,
}

impl Owner {
    pub fn of(conversation: Option<&str>) -> Self {
        Self(conversation.map_or(0, |name| xxh3_64(name.as_bytes())))
    }

    fn of_file(name: &str) -> Option<Self> {
        u64::from_str_radix(name.split('-').nth(2)?, 16).ok().map(Self)
    }

    fn mark(self) -> String {
        format!("{PREFIX}{:016x}{FORGOTTEN}", self.0)
    }
}

pub(crate) fn forget(folder: &Path, conversation: &str) -> io::Result<()> {
    // An engine makes its folder as it starts, so without one there is nobody to tell.
    if !folder.try_exists()? {
        return Ok(());
    }
    let owner = Owner::of(Some(conversation));
    let mark = tempfile::NamedTempFile::new_in(folder)?;
    mark.as_file().set_modified(SystemTime::now())?;
    mark.persist(folder.join(owner.mark()))?;
    let mut owned =
        files(folder).into_iter().filter(|(name, _)| Owner::of_file(name) == Some(owner));
    owned.try_for_each(|(name, _)| match fs::remove_file(folder.join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    })
}

impl Folder {
    pub fn open(disk: &DiskCache, context: usize) -> Result<Self, String> {
        let key = format!("{} {}", env!("CARGO_PKG_VERSION"), disk.key);
        let folder = Self {
            path: disk.folder.clone(),
            key: xxh3_128(key.as_bytes()),
            bytes: disk.bytes,
            context,
            index: HashMap::new(),
        };
        folder.create().map_err(|error| folder.fault(error))?;
        Ok(folder)
    }

    /// The sequences that were on disk at the last [`Self::refresh`].
    pub fn sequences(&self) -> impl Iterator<Item = &[u32]> {
        self.index.values().flatten().map(Vec::as_slice)
    }

    pub fn refresh(&mut self) {
        let (mut known, prefix) = (std::mem::take(&mut self.index), self.prefix());
        for (name, _) in files(&self.path) {
            if name.starts_with(&prefix) && name.ends_with(COMPLETE) {
                let tokens = known.remove(&name).unwrap_or_else(|| {
                    let tokens = file::read_tokens(self.open_own(&name)?, self.context)?;
                    (self.name(&tokens, Owner::of_file(&name)?) == name).then_some(tokens)
                });
                self.index.insert(name, tokens);
            }
        }
    }

    /// The bytes that the files of all models may take.
    pub fn limit(&self) -> u64 {
        self.bytes.unwrap_or_else(|| {
            let free =
                rustix::fs::statvfs(&self.path).map_or(0, |disk| disk.f_bavail * disk.f_frsize);
            let held: u64 = files(&self.path).iter().map(|(_, found)| found.len()).sum();
            DEFAULT_BYTES.min((free + held) / 10)
        })
    }

    /// Imports the state of `tokens`. A damaged file is deleted.
    pub fn read(&mut self, program: &mut dyn Program, tokens: &[u32]) -> Option<(StateId, Owner)> {
        let (name, _) = self.index.iter().find(|(_, held)| held.as_deref() == Some(tokens))?;
        let (source, owner) = (self.open_own(name)?, Owner::of_file(name)?);
        match file::read(&source, &file::header(self.key, tokens), program) {
            Ok(state) => {
                source.set_modified(SystemTime::now()).ok();
                return Some((state, owner));
            }
            Err(Error::OutOfMemory { .. } | Error::Device(_)) => {}
            Err(_) => self.remove_if(|held| held == tokens),
        }
        None
    }

    /// Saves a state of about `bytes`, or says why not.
    pub fn write(
        &mut self,
        program: &mut dyn Program,
        state: StateId,
        tokens: &[u32],
        owner: Owner,
        bytes: u64,
        is_work: &dyn Fn() -> bool,
    ) -> Result<(), String> {
        let (name, limit) = (self.name(tokens, owner), self.limit());
        self.prune(limit.saturating_sub(bytes));
        // The checksum catches what a crash tears, so nothing waits for the disk.
        let mut write = || -> emelex_plan::Result<()> {
            self.create()?;
            let partial =
                tempfile::Builder::new().prefix(&name).suffix(PARTIAL).tempfile_in(&self.path)?;
            file::write(
                partial.as_file(),
                &file::header(self.key, tokens),
                program,
                state,
                is_work,
            )?;
            partial.persist(self.path.join(&name)).map_err(|failure| failure.error)?;
            Ok(())
        };
        write().map_err(|error| self.fault(error))?;
        // It may have replaced a damaged file of the same name.
        self.index.remove(&name);
        self.prune(limit);
        self.refresh();
        Ok(())
    }

    /// Whether a state that was `made` then belongs to a conversation that has been forgotten since.
    pub fn is_forgotten(&self, owner: Owner, made: SystemTime) -> bool {
        let marked = fs::metadata(self.path.join(owner.mark())).and_then(|mark| mark.modified());
        marked.is_ok_and(|marked| marked >= made)
    }

    pub fn remove_if(&mut self, is_useless: impl Fn(&[u32]) -> bool) {
        for (name, _) in
            self.index.extract_if(|_, tokens| tokens.as_deref().is_some_and(&is_useless))
        {
            fs::remove_file(self.path.join(name)).ok();
        }
    }

    /// Deletes abandoned files, and then the least recently used until at most `room` bytes remain.
    fn prune(&self, mut room: u64) {
        let age = |found: &Metadata| found.modified().ok()?.elapsed().ok();
        let mut files = files(&self.path);
        files.sort_by_cached_key(|(_, found)| std::cmp::Reverse(found.modified().ok()));
        for (name, found) in files {
            let is_wanted = if name.ends_with(PARTIAL) {
                age(&found).is_none_or(|age| age < ABANDONED)
            } else if name.ends_with(FORGOTTEN) {
                age(&found).is_none_or(|age| age < REMEMBERED)
            } else {
                found.len() <= room
            };
            if is_wanted {
                room = room.saturating_sub(found.len());
            } else {
                fs::remove_file(self.path.join(name)).ok();
            }
        }
    }

    fn open_own(&self, name: &str) -> Option<File> {
        let file = File::open(self.path.join(name)).ok()?;
        is_own(&file.metadata().ok()?).then_some(file)
    }

    fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)
    }

    fn prefix(&self) -> String {
        format!("{PREFIX}{:016x}-", self.key as u64)
    }

    fn name(&self, tokens: &[u32], owner: Owner) -> String {
        let hash = xxh3_128(&file::header(self.key, tokens));
        format!("{}{:016x}-{hash:032x}{COMPLETE}", self.prefix(), owner.0)
    }

    fn fault(&self, cause: impl Display) -> String {
        format!(
            "prompts cannot be cached in {}: {cause}; set prompt_cache_dir to another folder, or prompt_cache_disk_bytes to 0",
            self.path.display()
        )
    }
}

/// This user's files of the cache. Whatever else is in the folder is neither read nor deleted.
fn files(folder: &Path) -> Vec<(String, Metadata)> {
    let files = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        let is_known = name.starts_with(PREFIX)
            && [COMPLETE, PARTIAL, FORGOTTEN].iter().any(|kind| name.ends_with(kind));
        Some((name, entry.metadata().ok().filter(|found| is_known && is_own(found))?))
    });
    files.collect()
}

fn is_own(found: &Metadata) -> bool {
    found.is_file() && found.uid() == rustix::process::geteuid().as_raw()
}
