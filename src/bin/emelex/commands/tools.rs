//! The flags that decide an agent's tools, and what comes of them.

use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::Args;
use emelex::Emelex;
use emelex::agent::{
    AgentBuilder, AgentSettings, ApproveAll, DUCKDUCKGO, LanguageModel, ModelSource, Overrides,
    Tool, Toolbox, Workspace,
};

use emelex::workflows::{ChatPolicy, Mode};

use crate::Usage;
use crate::answerer::Answerer;
use crate::interrupt::{Interrupted, Runner};
use crate::terminal::Terminal;
use crate::terminal::approval::Person;

#[derive(Args, Default)]
#[command(next_help_heading = "Tools")]
pub struct ToolArgs {
    /// Run every call without asking, including commands and reads outside the workspace
    #[arg(long)]
    pub approve_all: bool,
    /// Give the model no tools
    #[arg(long)]
    no_tools: bool,
    /// Leave out the web tools
    #[arg(long)]
    no_web: bool,
    /// Add web_search, which sends each approved query to DuckDuckGo
    #[arg(long, conflicts_with_all = ["no_tools", "no_web"])]
    with_web_search: bool,
}

/// The tools of this process, and the runtime that they need.
pub struct Kit {
    pub workspace: Arc<Workspace>,
    pub tools: Vec<Arc<dyn Tool>>,
    pub runner: Runner,
    approves_all: bool,
    max_steps: usize,
}

impl ToolArgs {
    /// Whether any flag asks for what a Session settles when it begins.
    pub fn has_settings(&self) -> bool {
        self.no_tools || self.no_web || self.with_web_search
    }

    /// The tools of a new agent.
    pub fn kit(
        &self,
        emelex: &Emelex,
        terminal: Terminal,
        answerer: &mut Answerer,
        mode: Option<Mode>,
    ) -> Result<Kit> {
        if let ModelSource::External(external) = &mut answerer.source {
            external.is_read_only = self.no_tools;
            answerer.put_to_work(emelex, mode)?;
            return Kit::open(emelex, terminal, None, None, false, |_| false);
        }
        let mut toolbox = emelex.config().agent.toolbox();
        ensure!(
            toolbox.web || !self.with_web_search,
            Usage("--with-web-search needs the web tools, which `agent.web` turns off".into())
        );
        toolbox.web &= !self.no_web;
        toolbox.web_search = self.with_web_search.then(|| DUCKDUCKGO.parse()).transpose()?;
        let toolbox = (!self.no_tools).then_some(toolbox);
        Kit::open(emelex, terminal, toolbox, mode, self.approve_all, |_| !self.no_tools)
    }
}

impl Kit {
    /// What the configuration allows of the tools that a Session began with.
    pub fn reopen(
        emelex: &Emelex,
        terminal: Terminal,
        settings: &AgentSettings,
        mode: Option<Mode>,
        approves_all: bool,
    ) -> Result<Self> {
        let mode = mode.filter(|_| !matches!(settings.source, ModelSource::External(_)));
        let toolbox =
            Toolbox { web_search: Some(DUCKDUCKGO.parse()?), ..emelex.config().agent.toolbox() };
        let had = |server: &str| settings.tools.iter().any(|tool| tool.name.starts_with(server));
        Self::open(emelex, terminal, Some(toolbox), mode, approves_all, had)
    }

    /// The settings of a new agent. A model with no room for the tools goes without them.
    pub fn settings(
        &self,
        emelex: &Emelex,
        terminal: Terminal,
        answerer: &Answerer,
        overrides: Overrides,
    ) -> Result<AgentSettings> {
        let specs: Vec<_> = self.tools.iter().map(|tool| tool.spec()).collect();
        let needed = answerer.model.count_tokens(&serde_json::to_string(&specs)?);
        let context = answerer.model.context_tokens();
        let has_room = specs.is_empty() || needed <= context / 2;
        if !has_room {
            terminal.warn(format!(
                "the tools would take {needed} of the context's {context} tokens, and are left out"
            ));
        }
        let tools = if has_room { &self.tools[..] } else { &[] };
        Ok(emelex.agent_settings(answerer.source.clone(), &self.workspace, tools, overrides)?)
    }

    pub fn agent(
        &self,
        settings: &AgentSettings,
        model: Arc<dyn LanguageModel>,
        terminal: Terminal,
    ) -> AgentBuilder {
        let agent = settings.agent(model, &self.tools).max_steps(self.max_steps);
        if self.approves_all {
            agent.approver(ApproveAll)
        } else {
            agent.approver(Person(terminal))
        }
    }

    fn open(
        emelex: &Emelex,
        terminal: Terminal,
        toolbox: Option<Toolbox>,
        mode: Option<Mode>,
        approves_all: bool,
        wants_server: impl Fn(&str) -> bool,
    ) -> Result<Self> {
        let workspace = emelex.workspace()?.policy(Arc::new(ChatPolicy::new(emelex, mode)?));
        let (workspace, runner) = (Arc::new(workspace), Runner::new()?);
        let mut tools = toolbox.map(|toolbox| toolbox.build(&workspace)).unwrap_or_default();
        for (name, server) in emelex.config().mcp.iter().filter(|(name, _)| wants_server(name)) {
            let spinner = terminal.spinner(&format!("Starting the MCP server {name}"));
            let started = runner.run(async |cancel| {
                let started = cancel.run_until_cancelled(server.start(name, workspace.path()));
                Ok(started.await.ok_or(Interrupted)?)
            })?;
            drop(spinner);
            match started {
                Ok(more) => tools.extend(more),
                Err(error) => terminal.warn(error),
            }
        }
        Ok(Self {
            workspace,
            tools,
            runner,
            approves_all,
            max_steps: emelex.config().agent.max_turns,
        })
    }
}
