use std::io;
use std::path::PathBuf;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why Emelex could not do something. Each message names the cause and the next step.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the variants")]
pub enum Error {
    #[error("there is no home directory to keep models in; set EMELEX_HOME")]
    NoHome,
    #[error("cannot use the folder {}: {cause}", path.display())]
    Folder { path: PathBuf, cause: io::Error },
    #[error("{}: {problem}", path.display())]
    Config { path: PathBuf, problem: String },
    #[error("{0}")]
    Device(String),
    #[error(
        "the Hub is needed for this, but Emelex is set to stay offline; unset HF_HUB_OFFLINE or use an installed model"
    )]
    Offline,
    #[error(
        "a context of {asked} tokens is needed, but the model declares at most {declared}; ask for less"
    )]
    ContextTooLong { asked: usize, declared: usize },
    #[error(
        "the reply was cut after {tokens} tokens, before its JSON was whole; raise max_tokens or the context"
    )]
    ExtractionCut { tokens: usize },
    #[error("the reply does not fit the type: {0}; state the limit in the type's JSON Schema")]
    Extraction(serde_json::Error),
    #[error(
        "{id} is the model of {sessions} stored Session(s), which `emelex memory sessions list --all` shows; \
        delete those first, or add --force and leave them unable to go on"
    )]
    UsedBySessions { id: String, sessions: usize },
    #[error("other models have been promised the memory that this one needs; unload one")]
    MemoryPromised,
    #[error("the settings of Session {0} are of a kind that only a newer Emelex reads; upgrade it")]
    SessionSettings(String),
    #[error("{0}")]
    Bench(String),
    #[error("no model is set to answer; choose one with `emelex agent` or `emelex models default`")]
    NoProvider,
    #[error(transparent)]
    Agent(#[from] emelex_agent::Error),
    #[error(transparent)]
    Memory(#[from] emelex_memory::Error),
    #[error(transparent)]
    Models(#[from] emelex_models::Error),
    #[error(transparent)]
    Backend(#[from] emelex_plan::Error),
    #[error(transparent)]
    Text(#[from] emelex_prompt::Error),
    #[error(transparent)]
    Generation(#[from] emelex_engine::Error),
}
