use std::io;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;

use crate::{Fit, HubError, ModelRef, Selector, SnapshotId};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be named, found, fetched, kept or fitted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the variants")]
pub enum Error {
    #[error(
        "`{0}` is not a model reference; write NAMESPACE/REPO, NAMESPACE/REPO:QUANT or local:NAME, \
        and install a folder or file first with `emelex model import PATH`"
    )]
    InvalidReference(String),
    #[error(
        "`{0}` cannot name a model; choose a --name of up to 96 letters, digits, `.`, `_` and `-` that starts and ends with a letter or digit"
    )]
    InvalidName(String),
    #[error("`{0}` is not a snapshot id; use a whole one as `emelex models list` prints it")]
    InvalidSnapshotId(String),
    #[error("a search cannot require `{0}`; `emelex hub capabilities` lists what it can")]
    InvalidRequirement(String),
    #[error("{0} is not installed; `emelex models list` shows what is, and {command} installs it", command = install_command(.0.model()))]
    NotInstalled(Selector),
    #[error("{0} is not a Hub model; install it with `emelex model import PATH`")]
    NotOnHub(ModelRef),
    #[error("{id} is damaged: {problem}; run `emelex models remove {id}` and install it again")]
    Damaged { id: SnapshotId, problem: String },
    #[error("{0} was installed by a newer Emelex and is left untouched; upgrade to use it")]
    NewerSnapshot(SnapshotId),
    #[error("{0} is loaded by a running program; stop that and try again")]
    InUse(SnapshotId),
    #[error("another process is installing or removing {0}; try again when it has finished")]
    Busy(ModelRef),
    #[error("{0} depends on these files, so they cannot be moved or linked; import a copy instead")]
    SourceInUse(String),
    #[error("the model failed its load test, and was not installed: {0}")]
    LoadTest(String),
    #[error("the repository has no GGUF model; leave out the `:QUANT`")]
    NoGguf,
    #[error("the repository holds several GGUF models; choose one with REPO:QUANT, where QUANT is one of {}", available.join(", "))]
    ChooseQuant { available: Vec<String> },
    #[error(
        "{0} is not sound: its description passes any real model's size, or is cut short; choose another copy of the model"
    )]
    UnsoundDescription(String),
    #[error("the model needs {} more disk, but {} has {} free; remove a model or choose another --home", size(*needed), store.display(), size(*free))]
    DiskFull { needed: u64, free: u64, store: PathBuf },
    #[error(
        "the model needs {} ({} for weights and working memory, {} for a context of {} tokens), but {device} has {} free; {}",
        size(fit.needed_bytes()), size(fit.residency_bytes), size(fit.state_bytes), fit.context_tokens, size(fit.available_bytes), ways_to_fit(fit)
    )]
    DoesNotFit { fit: Fit, device: String },
    #[error("{}: {cause}{}", path.display(), way_on(cause))]
    Io { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Hub(#[from] HubError),
    #[error(transparent)]
    Checkpoint(#[from] emelex_checkpoint::Error),
    #[error(transparent)]
    Architecture(#[from] emelex_architectures::Error),
    #[error(transparent)]
    Text(#[from] emelex_prompt::Error),
    #[error(transparent)]
    Backend(#[from] emelex_plan::Error),
}

/// Says which path an I/O error is about.
pub(crate) trait AtPath<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> AtPath<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io { path: path.into(), cause })
    }
}

fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

fn way_on(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            "; free some room and run the command again, which resumes a download"
        }
        _ => "",
    }
}

fn install_command(model: &ModelRef) -> &'static str {
    if model.repo().is_some() { "`emelex hub download`" } else { "`emelex model import PATH`" }
}

fn ways_to_fit(fit: &Fit) -> &'static str {
    if fit.residency_bytes < fit.available_bytes {
        "use a shorter context, free some memory, or choose a smaller model"
    } else {
        "choose a smaller model or a copy with fewer bits (`emelex models quantize` makes one; \
        `emelex hub download --ignore-fit` fetches a model that does not fit), or free some memory"
    }
}
