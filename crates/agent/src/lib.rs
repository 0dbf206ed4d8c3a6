//! The turn loop, its tools and their approvals.
//!
//! An [`Agent`] takes a message, lets a [`LanguageModel`] call [`Tool`]s until it has an answer, and
//! reports each step as an [`Event`]. A [`Policy`] says what the built-in tools may do, an
//! [`Approver`] answers where the policy asks, and a [`Journal`] keeps the conversation.

mod agent;
mod approval;
mod error;
mod event;
mod examples;
mod http;
mod instructions;
mod journal;
mod mcp;
mod model;
mod output;
mod policy;
mod process;
mod repetition;
mod secrets;
mod summary;
mod tool;
mod tools;
mod transcript;
mod workspace;

pub use agent::{Agent, AgentBuilder, DEFAULT_MAX_STEPS, Turn};
pub use approval::{ApprovalRequest, ApproveAll, Approver, Decision, DenyAll};
/// Lets [`LanguageModel`] and [`Approver`] be implemented with `async fn`.
pub use async_trait::async_trait;
pub use emelex_engine::{FinishReason, Options, Usage};
pub use emelex_prompt::{Chat, Message, Role, Thinking, Tool as ToolSpec, ToolCall};
pub use error::{BoxError, Error, Result};
pub use event::{Event, Progress};
pub use http::client as http_client;
pub use instructions::system_prompt;
pub use journal::Journal;
pub use mcp::McpServer;
pub use model::{Delta, Endpoint, LanguageModel, OnDelta, Reply, Request, ask};
pub use policy::{Access, Attended, Policy, Verdict};
pub use reqwest::Url;
pub use secrets::{drop_secret_variables, is_likely_secret};
pub use summary::{ask_briefly, pieces, summarize};
/// Stops a turn or a reply, from any thread.
pub use tokio_util::sync::CancellationToken as Cancel;
pub use tool::{Action, Arguments, Context, Tool, ToolResult, parse};
pub use tools::{DUCKDUCKGO, Toolbox};
pub use transcript::{Summary, Transcript};
pub use workspace::{Place, Undone, Workspace};
