//! Tools of Model Context Protocol servers, which run as child processes.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use rmcp::ServiceExt;
use rmcp::model::CallToolRequestParams;
use rmcp::service::{RoleClient, RunningService};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::process::Family;
use crate::{
    Action, Arguments, BoxError, Context, Error, Result, Tool, ToolResult, ToolSpec,
    drop_secret_variables,
};

const START_TIMEOUT: Duration = Duration::from_secs(30);
const CALL_TIMEOUT: Duration = Duration::from_secs(600);

/// How to start a server that speaks on its standard streams.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct McpServer {
    /// The program.
    pub command: String,
    /// Its arguments, in which `{workspace}` stands for the workspace's path.
    pub args: Vec<String>,
    /// Variables that it inherits although they look secret.
    pub pass_env: Vec<String>,
}

struct Connection {
    service: RunningService<RoleClient, ()>,
    _process: Family,
}

struct McpTool {
    connection: Arc<Connection>,
    server: String,
    /// The server's name for it.
    name: String,
    spec: ToolSpec,
}

impl McpServer {
    /// Starts the server, and gives its tools as `NAME__TOOL`. Each call needs approval.
    ///
    /// The server lives as long as they do, and needs the Tokio runtime that started it.
    pub async fn start(&self, name: &str, workspace: &Path) -> Result<Vec<Arc<dyn Tool>>> {
        let started = timeout(START_TIMEOUT, self.connect(name, workspace)).await;
        started.unwrap_or_else(|_| Err("it did not answer within 30 s".into())).map_err(|cause| {
            let cause = format!("{cause}; check that `{}` runs by itself", self.command);
            Error::Mcp { name: name.into(), cause }
        })
    }

    async fn connect(
        &self,
        server: &str,
        workspace: &Path,
    ) -> Result<Vec<Arc<dyn Tool>>, BoxError> {
        let passed = self.pass_env.iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
        let mut command = Command::new(&self.command);
        let path = workspace.to_string_lossy();
        command.args(self.args.iter().map(|argument| argument.replace("{workspace}", &path)));
        // Launchers such as `npx` look in their folder first, where a cloned project could plant code.
        command.current_dir("/").envs(passed.collect::<BTreeMap<_, _>>());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        drop_secret_variables(&mut command);
        let mut process = Family::spawn(command)?;
        let streams = process.child.stdout.take().zip(process.child.stdin.take());
        let service = ().serve(streams.ok_or("it has no standard streams")?).await?;
        let listed = service.list_all_tools().await?;
        let connection = Arc::new(Connection { service, _process: process });
        let tool = |tool: rmcp::model::Tool| {
            let is_allowed = |char: char| char.is_ascii_alphanumeric() || char == '-';
            let spec = ToolSpec {
                name: format!("{server}__{}", tool.name).replace(|char| !is_allowed(char), "_"),
                description: tool.description.unwrap_or_default().into(),
                parameters: (*tool.input_schema).clone().into(),
            };
            let (connection, name) = (connection.clone(), tool.name.into());
            Arc::new(McpTool { connection, server: server.into(), name, spec }) as Arc<dyn Tool>
        };
        Ok(listed.into_iter().map(tool).collect())
    }
}

impl Tool for McpTool {
    fn spec(&self) -> ToolSpec {
        self.spec.clone()
    }

    fn prepare(&self, arguments: Arguments, _: &Context) -> ToolResult<Action> {
        let connection = self.connection.clone();
        let request = CallToolRequestParams::new(self.name.clone()).with_arguments(arguments);
        let action = Action::new(async move {
            let result = timeout(CALL_TIMEOUT, connection.service.call_tool(request))
                .await
                .map_err(|_| "The server did not answer within 10 minutes.")?
                .map_err(|error| format!("The server failed: {error}"))?;
            let text = describe(&json!(result));
            if result.is_error == Some(true) { Err(text) } else { Ok(text) }
        });
        Ok(action.ask(format!("calls the MCP server `{}`", self.server)))
    }
}

fn describe(result: &Value) -> String {
    let blocks = result["content"].as_array().into_iter().flatten().map(|block| {
        let text = [&block["text"], &block["resource"]["text"], &block["uri"]];
        let text = text.into_iter().find_map(Value::as_str).map(String::from);
        text.unwrap_or_else(|| format!("[{} content is left out]", block["type"]))
    });
    match (blocks.collect::<Vec<_>>().join("\n"), &result["structuredContent"]) {
        (text, _) if !text.is_empty() => text,
        (_, Value::Null) => "Done.".into(),
        (_, structured) => structured.to_string(),
    }
}
