//! Snapshots made from files on this machine.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{FileRecord, STAGING, Snapshot, Staging, Store, file_names};
use crate::digest::Hasher;
use crate::error::AtPath;
use crate::file_names::{gguf_stem, is_plain_name};
use crate::{Error, ModelRef, Result, Runnable, SnapshotId, hf_cache};

/// A file that a move left where it was.
#[derive(Debug)]
pub struct Leftover {
    /// The file.
    pub path: PathBuf,
    /// Why it stayed.
    pub reason: String,
}

/// A model outside the store.
struct Source {
    model: ModelRef,
    runnable: Runnable,
    /// The canonical folder that holds its files.
    folder: PathBuf,
    /// Whether the user named the folder, and not a file in it.
    is_folder: bool,
}

impl Store {
    /// Copies the model in a folder or GGUF file into the store, as `local:NAME`.
    ///
    /// The name defaults to that of the folder or file, or of its repository in the Hugging Face cache.
    pub fn import(&self, source: &Path, name: Option<&str>) -> Result<Snapshot> {
        self.copy(&Source::open(source, name)?)
    }

    /// Imports a model, and then deletes each source file of which the store has an exact copy.
    pub fn import_moving(
        &self,
        source: &Path,
        name: Option<&str>,
    ) -> Result<(Snapshot, Vec<Leftover>)> {
        let source = Source::open(source, name)?;
        self.refuse_own_files(&source)?;
        let moving: Vec<_> = source.files().iter().filter_map(|path| place(path)).collect();
        let needs_them = |snapshot: &&Snapshot| {
            let mut places = snapshot.files().iter().filter_map(|file| place(&snapshot.file(file)));
            places.any(|place| moving.contains(&place))
        };
        if let Some(dependent) = self.list()?.snapshots.iter().find(needs_them) {
            return Err(Error::SourceInUse(dependent.id().to_string()));
        }
        let snapshot = self.copy(&source)?;
        // An earlier import may have made this snapshot, and it is about to be the only copy.
        snapshot.verify()?;
        let leftovers = source.retire(&snapshot);
        Ok((snapshot, leftovers))
    }

    /// Records a model that stays where it is, as `local:NAME`.
    pub fn link(&self, source: &Path, name: Option<&str>) -> Result<Snapshot> {
        let source = Source::open(source, name)?;
        self.refuse_own_files(&source)?;
        let mut names: Vec<_> = source.files().iter().map(|path| name_of(path)).collect();
        source.refuse_odd_names(&names)?;
        let entry = names.first().filter(|_| source.is_gguf()).cloned();
        names.sort();
        self.stage_local(&source.model, "link", |staging| {
            let files = FileRecord::of_files(&source.folder, &names)?;
            staging.test(&source.runnable)?;
            let id = local_id(&source.model, &files, Some(&source.folder))?;
            staging.publish_link(id, files, &source.folder, entry)
        })
    }

    /// Installs a quantized copy of `source`, in the MLX affine format, as `local:NAME`.
    pub fn quantize(
        &self,
        source: &Snapshot,
        name: &str,
        bits: u8,
        group_size: usize,
    ) -> Result<Snapshot> {
        let _lease = source.lease()?;
        let checkpoint = Runnable::open(&source.path())?.checkpoint;
        self.install_local(ModelRef::local(name)?, |staging| {
            Ok(emelex_checkpoint::quantize(
                &checkpoint,
                &staging.files(),
                bits,
                group_size,
                &|_, _| true,
            )?)
        })
    }

    fn copy(&self, source: &Source) -> Result<Snapshot> {
        let names: Vec<_> =
            source.files().iter().map(|path| stored_name(path, source.is_gguf())).collect();
        source.refuse_odd_names(&names)?;
        self.install_local(source.model.clone(), |staging| {
            let sizes = source.files().iter().map(|path| Ok(path.metadata().at(path)?.len()));
            staging.reserve(sizes.sum::<Result<u64>>()?)?;
            for (from, name) in source.files().iter().zip(&names) {
                let to = staging.files().join(name);
                io::copy(&mut File::open(from).at(from)?, &mut File::create(&to).at(&to)?)
                    .at(&to)?;
            }
            Ok(())
        })
    }

    fn install_local(
        &self,
        model: ModelRef,
        write: impl FnOnce(&Staging) -> Result<()>,
    ) -> Result<Snapshot> {
        self.stage_local(&model, "import", |staging| {
            write(staging)?;
            let folder = staging.files();
            let files = FileRecord::of_files(&folder, &file_names(&folder)?)?;
            staging.certify(&files)?;
            staging.publish(local_id(&model, &files, None)?, files)
        })
    }

    fn stage_local(
        &self,
        model: &ModelRef,
        attempt: &str,
        install: impl FnOnce(&Staging) -> Result<Snapshot>,
    ) -> Result<Snapshot> {
        // Unlike a download, an import that was cut short cannot be resumed.
        self.clear_unfinished(STAGING, |model| model.repo().is_none(), false)?;
        let staging =
            Staging::try_open(self, model, attempt)?.ok_or_else(|| Error::Busy(model.clone()))?;
        let installed = install(&staging);
        staging.clear().and(installed)
    }

    fn refuse_own_files(&self, source: &Source) -> Result<()> {
        match fs::canonicalize(&self.root) {
            Ok(root) if source.folder.starts_with(&root) => {
                Err(Error::SourceInUse("the store".into()))
            }
            _ => Ok(()),
        }
    }
}

impl Source {
    fn open(path: &Path, name: Option<&str>) -> Result<Self> {
        let canonical = fs::canonicalize(path).at(path)?;
        let is_folder = canonical.is_dir();
        let (folder, entry) = if is_folder {
            let folder = hf_cache::main_snapshot(&canonical).unwrap_or(canonical);
            (folder.clone(), folder)
        } else {
            // A link to a file keeps its own name, by which the other parts are found.
            let folder = std::path::absolute(path).at(path)?.with_file_name("");
            let folder = fs::canonicalize(folder).at(path)?;
            (folder.clone(), folder.join(path.file_name().unwrap_or_default()))
        };
        let own_name = name_of(&entry);
        let name =
            name.or_else(|| hf_cache::snapshot_name(&entry)).or_else(|| gguf_stem(&own_name));
        let model = ModelRef::local(name.unwrap_or(&own_name))?;
        let runnable = Runnable::open(&entry)?;
        runnable.load_codec()?;
        Ok(Self { model, runnable, folder, is_folder })
    }

    fn files(&self) -> &[PathBuf] {
        self.runnable.checkpoint.files()
    }

    fn is_gguf(&self) -> bool {
        self.runnable.checkpoint.gguf().is_some()
    }

    /// A manifest that has such a name is never read back.
    fn refuse_odd_names(&self, names: &[String]) -> Result<()> {
        let Some(odd) = names.iter().find(|name| !is_plain_name(name)) else { return Ok(()) };
        let cause = io::Error::other("a hidden or oddly named file cannot be imported; rename it");
        Err(cause).at(&self.folder.join(odd))
    }

    /// Deletes the files that `snapshot` has too, and their folder if that leaves it empty.
    fn retire(self, snapshot: &Snapshot) -> Vec<Leftover> {
        let Self { runnable, folder, is_folder, .. } = self;
        let files = runnable.checkpoint.files().to_vec();
        // NFS keeps a deleted file for as long as it is mapped.
        drop(runnable);
        let retire = |path: &Path| {
            if path.is_symlink() {
                return Err("it is a link to a file that others may use".to_owned());
            }
            let now =
                FileRecord::of_file(&folder, &name_of(path)).map_err(|why| why.to_string())?;
            if !snapshot.files().iter().any(|file| file.sha256 == now.sha256) {
                return Err("it changed during the import".into());
            }
            fs::remove_file(path).map_err(|error| error.to_string())
        };
        let mut leftovers: Vec<_> = files
            .iter()
            .filter_map(|path| Some(Leftover { reason: retire(path).err()?, path: path.clone() }))
            .collect();
        if is_folder && fs::remove_dir(&folder).is_err() {
            let rest = file_names(&folder).unwrap_or_default().into_iter();
            let rest = rest.map(|name| folder.join(name)).filter(|path| !files.contains(path));
            let reason = "the model does not need it";
            leftovers.extend(rest.map(|path| Leftover { path, reason: reason.into() }));
        }
        leftovers
    }
}

/// A file's folder and name, whichever links and mounts lead there.
fn place(path: &Path) -> Option<(u64, u64, OsString)> {
    let path = fs::canonicalize(path).ok()?;
    let folder = path.parent()?.metadata().ok()?;
    Some((folder.dev(), folder.ino(), path.file_name()?.into()))
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

/// A snapshot's GGUF file is found by its extension, which a blob from some other store lacks.
fn stored_name(path: &Path, is_gguf: bool) -> String {
    let name = name_of(path);
    if is_gguf && !(name.ends_with(".gguf") && is_plain_name(&name)) {
        "model.gguf".into()
    } else {
        name
    }
}

/// The SHA-256 of what `sha256sum` prints for the files, in the order of their names.
///
/// A link's target counts too, so that a link is never taken for a copy.
fn local_id(model: &ModelRef, files: &[FileRecord], target: Option<&Path>) -> Result<SnapshotId> {
    let mut hasher = Hasher::new();
    for file in files {
        hasher.update(format!("{}  {}\n", file.sha256, file.name).as_bytes());
    }
    if let Some(target) = target {
        hasher.update(target.as_os_str().as_bytes());
    }
    SnapshotId::new(model.clone(), &hasher.sha256())
}
