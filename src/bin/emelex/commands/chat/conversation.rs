//! A Session, with the model and the tools that it has in this process.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use emelex::Emelex;
use emelex::agent::{AgentSettings, Session};
use emelex::workflows::Router;
use serde_json::json;

use crate::answerer::Answerer;
use crate::commands::place::PlaceArgs;
use crate::commands::request::RequestArgs;
use crate::commands::tools::{Kit, ToolArgs};
use crate::terminal::Terminal;
use crate::terminal::turn::TurnView;

pub struct Conversation {
    pub session: Session,
    pub settings: AgentSettings,
    pub answerer: Answerer,
    pub kit: Kit,
    router: Router,
    pub emelex: Emelex,
    pub terminal: Terminal,
}

impl Conversation {
    pub fn begin(
        emelex: &Emelex,
        terminal: Terminal,
        request: &RequestArgs,
        tools: &ToolArgs,
        place: &PlaceArgs,
    ) -> Result<Self> {
        let router = place.open_chat(emelex)?;
        let (mut answerer, overrides) = request.begin(emelex, terminal)?;
        let kit = tools.kit(emelex, terminal, &mut answerer, place.sandbox)?;
        let settings = kit.settings(emelex, terminal, &answerer, overrides)?;
        let agent = kit.agent(&settings, answerer.model.clone(), terminal);
        let session = Session::begin(emelex, &settings, agent)?;
        announce(terminal, session.id(), &settings, false)?;
        Ok(Self { session, settings, answerer, kit, router, emelex: emelex.clone(), terminal })
    }

    pub fn resume(
        emelex: &Emelex,
        terminal: Terminal,
        id: Option<String>,
        approves_all: bool,
        context: Option<NonZeroUsize>,
        place: &PlaceArgs,
    ) -> Result<Self> {
        let router = place.open_chat(emelex)?;
        let memory = emelex.memory()?;
        let latest = || {
            let latest = memory.latest_session(emelex.directory())?.map(|latest| latest.id);
            latest.context("this workspace has no Session to resume; begin one with `emelex chat`")
        };
        let stored = memory.own_session(&id.map_or_else(latest, Ok)?)?;
        let record = stored.record()?;
        ensure!(
            record.info.workspace == emelex.directory(),
            "Session {} belongs to {}; resume it there, or name that folder with -C",
            stored.id(),
            record.info.workspace.display()
        );
        let settings = AgentSettings::of(&record)?;
        announce(terminal, stored.id(), &settings, true)?;
        let closed = stored.recover(false)?;
        if !closed.is_empty() {
            terminal.record(&json!({"type": "recovery", "calls": closed}))?;
            terminal.note("The last turn broke off. The calls that it had not begun were not run.");
        }

        let mut answerer = Answerer::reopen(emelex, terminal, &settings.source, context)?;
        answerer.put_to_work(emelex, place.sandbox)?;
        let kit = Kit::reopen(emelex, terminal, &settings, place.sandbox, approves_all)?;
        for spec in &settings.tools {
            if kit.tools.iter().all(|tool| tool.spec().name != spec.name) {
                terminal.warn(format!("the Session's tool {} is no longer available", spec.name));
            }
        }
        let agent = kit.agent(&settings, answerer.model.clone(), terminal);
        let session = Session::resume(emelex, stored, agent)?;
        Ok(Self { session, settings, answerer, kit, router, emelex: emelex.clone(), terminal })
    }

    pub fn turn(&mut self, message: String) -> Result<()> {
        self.kit.runner.run(async |cancel| {
            if let Some(choice) =
                self.router.prepare(&message, self.session.agent(), cancel).await?
            {
                let (package, reason) = (choice.package.id, choice.reason);
                self.terminal.record(
                    &json!({"type": "package_chosen", "package": package, "reason": reason}),
                )?;
                self.terminal.note(format!("Using the package {package} ({reason})."));
            }
            let mut view =
                TurnView::new(self.terminal, cancel).with_footer(self.terminal.is_attended());
            let outcome = self.session.turn(message, cancel, |event| view.show(&event)).await;
            view.finish()?;
            Ok(outcome.map(drop)?)
        })
    }

    /// Whether there was anything to summarize.
    pub fn compact(&mut self) -> Result<bool> {
        self.kit.runner.run(async |cancel| {
            let mut view = TurnView::new(self.terminal, cancel);
            let outcome = self.session.compact(cancel, |event| view.show(&event)).await;
            view.finish()?;
            Ok(outcome?)
        })
    }

    /// Moves to a new Session with the same settings. Tools that were turned off stay off.
    pub fn restart(&mut self) -> Result<()> {
        let agent = self.kit.agent(&self.settings, self.answerer.model.clone(), self.terminal);
        let mut session = Session::begin(&self.emelex, &self.settings, agent)?;
        for (spec, is_enabled) in self.session.agent().tools() {
            session.agent().enable_tool(&spec.name, is_enabled);
        }
        close(std::mem::replace(&mut self.session, session), self.terminal);
        Ok(())
    }

    pub fn close(self) {
        close(self.session, self.terminal);
    }
}

/// A program has been told the Session's id, and may come back to it even if it is empty.
fn close(session: Session, terminal: Terminal) {
    if let Err(error) = if terminal.json { session.close() } else { session.close_or_discard() } {
        terminal.warn(format!("no Knowledge will be drawn from this chat: {error}"));
    }
}

fn announce(terminal: Terminal, id: &str, settings: &AgentSettings, resumed: bool) -> Result<()> {
    let model = settings.source.to_string();
    terminal.record(
        &json!({"type": "session", "session_id": id, "model_snapshot": model, "resumed": resumed}),
    )
}
