//! Snapshots made from files on this machine.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::{FileRecord, STAGING, Snapshot, Staging, Store, file_names, remove_folder};
use crate::digest::Hasher;
use crate::error::AtPath;
use crate::file_names::{gguf_stem, is_plain_name};
use crate::{Error, ModelRef, Result, Runnable, SnapshotId};

impl Store {
    /// Copies the model in a folder or GGUF file into the store, as `local:NAME`.
    ///
    /// The name defaults to that of the folder or file.
    pub fn import(&self, source: &Path, name: Option<&str>) -> Result<Snapshot> {
        let canonical = fs::canonicalize(source).at(source)?;
        let model = ModelRef::local(name.unwrap_or(&default_name(if canonical.is_dir() {
            &canonical
        } else {
            source
        })))?;
        let runnable = Runnable::open(source)?;
        runnable.load_codec()?;
        let checkpoint = &runnable.checkpoint;

        self.install_local(model, |staging| {
            let sizes = checkpoint.files().iter().map(|path| Ok(path.metadata().at(path)?.len()));
            staging.reserve(sizes.sum::<Result<u64>>()?)?;
            for from in checkpoint.files() {
                let to = staging.files().join(stored_name(from, checkpoint.gguf().is_some()));
                io::copy(&mut File::open(from).at(from)?, &mut File::create(&to).at(&to)?)
                    .at(&to)?;
            }
            Ok(())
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

    fn install_local(
        &self,
        model: ModelRef,
        write: impl FnOnce(&Staging) -> Result<()>,
    ) -> Result<Snapshot> {
        self.clear_abandoned_imports()?;
        let staging =
            Staging::try_open(self, &model, "import")?.ok_or_else(|| Error::Busy(model.clone()))?;
        let install = || {
            write(&staging)?;
            let folder = staging.files();
            let files = file_names(&folder)?
                .iter()
                .map(|name| FileRecord::of_file(&folder, name))
                .collect::<Result<Vec<_>>>()?;
            staging.publish(SnapshotId::new(model, &content_hash(&files))?, files)
        };
        let installed = install();
        staging.clear().and(installed)
    }

    /// Unlike a download, an import that was cut short cannot be resumed.
    fn clear_abandoned_imports(&self) -> Result<()> {
        let staging = self.root.join(STAGING);
        for model in file_names(&staging)?
            .iter()
            .filter_map(|key| ModelRef::from_key(key))
            .filter(|model| model.repo().is_none())
        {
            if let Some(_lock) = self.try_lock(&model)? {
                remove_folder(&staging.join(model.key()))?;
            }
        }
        Ok(())
    }
}

fn default_name(source: &Path) -> String {
    let name = source.file_name().unwrap_or_default().to_string_lossy();
    gguf_stem(&name).unwrap_or(&name).into()
}

/// A snapshot's GGUF file is found by its extension, which a blob from some other store lacks.
fn stored_name(path: &Path, is_gguf: bool) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if is_gguf && !(name.ends_with(".gguf") && is_plain_name(&name)) {
        "model.gguf".into()
    } else {
        name.into()
    }
}

/// The SHA-256 of what `sha256sum` prints for the files, in the order of their names.
fn content_hash(files: &[FileRecord]) -> String {
    let mut hasher = Hasher::new();
    for file in files {
        hasher.update(format!("{}  {}\n", file.sha256, file.name).as_bytes());
    }
    hasher.sha256()
}
