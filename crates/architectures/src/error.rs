/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be planned.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The model is of a family, or has a setting, that Emelex cannot run.
    #[error("{0}")]
    Unsupported(String),
    /// A setting is missing or makes no sense.
    #[error("the model's setting `{key}` {problem}; download or convert the model again")]
    Config {
        /// Its name.
        key: String,
        /// What is wrong with it.
        problem: String,
    },
    /// The text model has tensors that its family has no place for.
    #[error(
        "nothing uses tensor {first:?} ({count} unused in all), so the output would be wrong; \
         either the config does not match the weights, or this variant of the family is not supported"
    )]
    UnusedTensors {
        /// The first by name.
        first: String,
        /// How many there are.
        count: usize,
    },
    /// A tensor is missing, misshapen or unreadable.
    #[error(transparent)]
    Checkpoint(#[from] emelex_checkpoint::Error),
    /// The settings contradict each other.
    #[error(transparent)]
    Plan(#[from] emelex_plan::Error),
}

impl Error {
    pub(crate) fn config(key: &str, problem: impl Into<String>) -> Self {
        Self::Config { key: key.into(), problem: problem.into() }
    }

    pub(crate) fn unsupported_setting(key: &str, value: impl Into<serde_json::Value>) -> Self {
        Self::Unsupported(format!(
            "the setting `{key}` = {} is not supported; choose another model",
            value.into()
        ))
    }
}
