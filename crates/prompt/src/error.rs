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
    /// A call was demanded of a tool that the request does not have.
    #[error(
        "the reply must call {0}, but the request has no such tool; add it or let the model choose"
    )]
    NoSuchTool(String),
    /// No grammar can hold the reply to the JSON Schema.
    #[error("the JSON Schema cannot be enforced: {0}")]
    Schema(String),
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
    /// The library's messages go on to quote the whole grammar.
    pub(crate) fn schema(cause: impl ToString) -> Self {
        let cause = cause.to_string();
        let line = cause.lines().next().unwrap_or_default();
        let line = line.split_once("compile JSON schema: ").map_or(line, |(_, cause)| cause);
        Self::Schema(line.chars().take(300).collect())
    }

    pub(crate) fn file(name: &'static str, cause: impl ToString) -> Self {
        Self::File { name, cause: cause.to_string() }
    }
}
