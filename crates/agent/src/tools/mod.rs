//! The built-in tools. Their words are few and plain, so that small models can follow them.

mod datetime;
mod edit;
mod paths;
mod read;
mod search;
mod shell;
pub(crate) mod text;
mod web;

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, json};

use crate::{Tool, ToolSpec, Url, Workspace};

/// The search page that needs no JavaScript.
pub const DUCKDUCKGO: &str = "https://html.duckduckgo.com/html/";

/// Which built-in tools an agent gets. `datetime` is always among them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Toolbox {
    /// `read_file`, `write_file`, `edit_file`, `list_directory`, `find_files` and `grep`.
    pub files: bool,
    /// `shell`.
    pub shell: bool,
    /// `web_fetch`.
    pub web: bool,
    /// `web_search`, through a page that answers as [`DUCKDUCKGO`] does. It needs `web`.
    pub web_search: Option<Url>,
    /// How long a command may run.
    pub shell_timeout: Duration,
    /// Whether processes that a command puts in the background outlive it.
    pub keep_background: bool,
}

impl Default for Toolbox {
    fn default() -> Self {
        Self {
            files: true,
            shell: true,
            web: true,
            web_search: None,
            shell_timeout: Duration::from_secs(300),
            keep_background: false,
        }
    }
}

impl Toolbox {
    /// The tools, which obey the workspace's policy.
    pub fn build(&self, workspace: &Arc<Workspace>) -> Vec<Arc<dyn Tool>> {
        let mut tools: Vec<Arc<dyn Tool>> = Vec::new();
        if self.files {
            tools.push(Arc::new(read::ReadFile(workspace.clone())));
            tools.push(Arc::new(edit::WriteFile(workspace.clone())));
            tools.push(Arc::new(edit::EditFile(workspace.clone())));
            tools.push(Arc::new(read::ListDirectory(workspace.clone())));
            tools.push(Arc::new(search::FindFiles(workspace.clone())));
            tools.push(Arc::new(search::Grep(workspace.clone())));
        }
        if self.shell {
            tools.push(Arc::new(shell::Shell {
                workspace: workspace.clone(),
                timeout: self.shell_timeout,
                keep_background: self.keep_background,
            }));
        }
        if self.web {
            tools.push(Arc::new(web::WebFetch(workspace.clone())));
            if let Some(page) = self.web_search.clone() {
                tools.push(Arc::new(web::WebSearch { workspace: workspace.clone(), page }));
            }
        }
        tools.push(Arc::new(datetime::Datetime));
        tools
    }
}

/// Arguments are strings, but for line numbers.
fn spec(name: &str, description: &str, required: &[&str], optional: &[&str]) -> ToolSpec {
    let property = |name: &&str| {
        let kind = if name.ends_with("_line") { "integer" } else { "string" };
        (name.to_string(), json!({"type": kind}))
    };
    let properties: Map<_, _> = required.iter().chain(optional).map(property).collect();
    let mut parameters = json!({"type": "object", "properties": properties});
    if !required.is_empty() {
        parameters["required"] = required.into();
    }
    ToolSpec { name: name.into(), description: description.into(), parameters }
}
