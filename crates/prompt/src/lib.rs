//! Turns messages into tokens and tokens into replies.
//!
//! A [`Codec`] holds a checkpoint's [`Tokenizer`] and [`Template`]. It encodes a [`Chat`], and gives
//! a [`ReplyParser`] that sorts the model's tokens into text, reasoning and tool calls.

mod codec;
mod defaults;
mod dialect;
mod error;
mod escape;
mod files;
mod grammar;
mod message;
mod reply;
mod schema;
mod template;
mod tokenizer;
mod tokenizer_file;

pub use codec::{Codec, Encoded};
pub use defaults::SamplingDefaults;
pub use error::{Error, Result};
pub use files::Files;
pub use grammar::{Constraints, ToolChoice};
pub use message::{Chat, Message, Role, Thinking, Tool, ToolCall};
pub use reply::{Part, ReplyParser};
pub use template::{Capabilities, Template};
pub use tokenizer::Tokenizer;
