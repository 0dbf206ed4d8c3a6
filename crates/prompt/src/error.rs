/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model's text files could not be loaded, or a prompt could not be encoded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The checkpoint has no tokenizer in the one format that is read.
    #[error(
        "the model has no tokenizer.json; download it again, or save its tokenizer with a recent transformers"
    )]
    NoTokenizer,
    /// One of the checkpoint's files is unreadable or malformed.
    #[error("the model's {name} cannot be used: {cause}; download or import the model again")]
    File {
        /// The file's name.
        name: &'static str,
        /// What is wrong with it.
        cause: String,
    },
    /// Messages were given to a model that has no chat template.
    #[error(
        "the model has no chat template; give it plain text, or use its instruction-tuned variant"
    )]
    NoTemplate,
    /// The chat template does not compile, or refused the conversation.
    #[error("the model's chat template failed: {0}")]
    Template(String),
    /// Tools were given to a model whose template has no known way to call them.
    #[error(
        "the model's chat template has no tool calls in a known dialect; leave the tools out or choose another model"
    )]
    NoTools,
    /// Thinking was demanded of a model that does not think.
    #[error("the model's chat template has no thinking mode; set thinking to auto or off")]
    NoThinking,
    /// The conversation is empty.
    #[error("the conversation has no messages")]
    NoMessages,
    /// The tokenizer refused the text.
    #[error("the text cannot be tokenized: {0}")]
    Encode(String),
}

impl Error {
    pub(crate) fn file(name: &'static str, cause: impl ToString) -> Self {
        Self::File { name, cause: cause.to_string() }
    }
}
