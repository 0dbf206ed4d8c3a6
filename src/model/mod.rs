//! Finding, installing and loading models.

mod estimate;
mod load_test;
mod loaded;
mod removal;
mod search;

use std::path::Path;
use std::sync::OnceLock;

pub use emelex_models::{
    Capability, Description, Error, FileRecord, Fit, Garbage, Leftover, Listing, ModelRef,
    Selector, Snapshot, SnapshotId,
};
use emelex_models::{Hub, Presence, Progress, RemoteModel, Store};

pub use self::estimate::Recommendation;
use self::load_test::OnDevice;
pub(crate) use self::loaded::Sizing;
pub use self::loaded::{LoadOptions, Model};
pub use self::search::Candidate;
use crate::{Emelex, Result};

/// The models of one home. Only [`Self::search`], [`Self::inspect`] and [`Self::download`] use the network.
#[derive(Clone, Debug)]
pub struct Models {
    emelex: Emelex,
    store: Store,
    bandwidth: OnceLock<Option<f64>>,
}

/// How to download a model.
#[derive(Clone, Debug, Default)]
pub struct DownloadOptions {
    /// Fetches a model even if it does not fit this device, to quantize it or run it elsewhere.
    pub ignore_fit: bool,
}

impl Models {
    pub(crate) fn new(emelex: Emelex) -> Self {
        let store = Store::new(emelex.home().join("models"));
        Self {
            store: store.with_load_test(OnDevice(emelex.clone())),
            emelex,
            bandwidth: OnceLock::new(),
        }
    }

    /// Finds the newest install of a [`ModelRef`], or the one that a [`SnapshotId`] names.
    pub fn resolve(&self, model: impl Into<Selector>) -> Result<Snapshot> {
        Ok(self.store.resolve(&model.into())?)
    }

    /// Reads a model's weights onto the device.
    pub fn load(&self, snapshot: &Snapshot, options: &LoadOptions) -> Result<Model> {
        Model::load(&self.emelex, snapshot, &Sizing::for_use(options))
    }

    /// Lists what is installed.
    pub fn list(&self) -> Result<Listing> {
        Ok(self.store.list()?)
    }

    /// Whether a snapshot is installed, on its way, or neither.
    pub fn presence(&self, id: &SnapshotId) -> Presence {
        self.store.presence(id)
    }

    /// Says what an installed model is, without loading it.
    pub fn describe(&self, snapshot: &Snapshot) -> Result<Description> {
        Ok(Description::of_checkpoint(&snapshot.path())?)
    }

    /// The context that loading a model would give it now, or why it does not fit.
    pub fn fit(&self, description: &Description) -> Result<Fit> {
        Sizing::for_use(&LoadOptions::default()).fit(
            &self.emelex,
            &description.plan,
            description.declared_context,
        )
    }

    /// Describes a model on the Hub without fetching its weights. This needs a Tokio runtime.
    pub async fn inspect(&self, model: impl Into<Selector>) -> Result<RemoteModel> {
        Ok(Hub::new(self.emelex.hub_settings()?)?.inspect(&model.into(), drop).await?)
    }

    /// Installs a model from the Hub. This needs a Tokio runtime.
    ///
    /// Dropping the future pauses the transfer, and the same call resumes it.
    pub async fn download(
        &self,
        model: impl Into<Selector>,
        options: &DownloadOptions,
        report: impl Fn(Progress),
    ) -> Result<Snapshot> {
        let hub = Hub::new(self.emelex.hub_settings()?)?;
        let admit = |description: &Description| {
            if options.ignore_fit { Ok(()) } else { self.fit(description).map(drop) }
        };
        hub.download(&self.store, &model.into(), admit, report).await
    }

    /// Copies the model in a folder or GGUF file into the home as `local:NAME`, by default under its own name.
    pub fn import(&self, path: impl AsRef<Path>, name: Option<&str>) -> Result<Snapshot> {
        Ok(self.store.import(path.as_ref(), name)?)
    }

    /// Like [`Self::import`], and then deletes the source files that are unchanged. Gives those that stay.
    pub fn import_moving(
        &self,
        path: impl AsRef<Path>,
        name: Option<&str>,
    ) -> Result<(Snapshot, Vec<Leftover>)> {
        Ok(self.store.import_moving(path.as_ref(), name)?)
    }

    /// Like [`Self::import`], but the files stay where they are, and are hashed before each use.
    pub fn link(&self, path: impl AsRef<Path>, name: Option<&str>) -> Result<Snapshot> {
        Ok(self.store.link(path.as_ref(), name)?)
    }

    /// Installs a quantized copy of a model as `local:NAME`, in a form that `mlx-lm` loads too.
    pub fn quantize(
        &self,
        snapshot: &Snapshot,
        name: &str,
        bits: u8,
        group_size: usize,
    ) -> Result<Snapshot> {
        Ok(self.store.quantize(snapshot, name, bits, group_size)?)
    }
}
