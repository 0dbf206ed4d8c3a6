//! `emelex exec`, `loop`, `reproduce` and `research`

mod detach;
mod view;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, value_parser};
use emelex::Emelex;
use emelex::agent::Cancel;
use emelex::config::Provider;
use emelex::model::Selector;
use emelex::workflows::jobs::Profile;
use emelex::workflows::{Assistant, Error, Event, Kind, Source, Stage, Workflow};

use self::view::View;
use super::place::PlaceArgs;
use crate::answerer::KEY_VARIABLE;
use crate::interrupt::{self, Interrupted};
use crate::terminal::{Terminal, input};
use crate::{Usage, select};

#[derive(Args)]
pub struct Exec {
    /// What to do, or a text, Markdown, TeX or PDF file that says so [default: standard input]
    #[arg(value_name = "PROMPT|FILE")]
    prompt: Option<String>,
    /// A local model to use instead of the configured provider
    #[arg(short, long, value_name = "REF")]
    model: Option<Selector>,
    /// Send jobs to SLURM as this JSON file says [default: that of `emelex hpc set`]
    #[arg(long, value_name = "FILE")]
    hpc_profile: Option<PathBuf>,
    /// Run jobs on this machine, although there is a default HPC profile
    #[arg(long, conflicts_with = "hpc_profile")]
    local_jobs: bool,
    #[command(flatten)]
    place: PlaceArgs,
}

#[derive(Args)]
pub struct Loop {
    /// A command that must succeed before the work counts as done; may be repeated
    #[arg(long = "check", value_name = "COMMAND", value_parser = NonEmptyStringValueParser::new())]
    checks: Vec<String>,
    /// A script or folder that the agent may change although a check calls it; may be repeated
    #[arg(long, value_name = "PATH")]
    editable: Vec<PathBuf>,
    /// The most turns in one loop; waiting for jobs takes none
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = value_parser!(u32).range(1..))]
    max_iterations: u32,
    /// Take the next turn after this long, even if jobs still run [default: when they end]
    #[arg(long, value_name = "N")]
    max_wait_seconds: Option<u64>,
    /// Begin a new run although this request has one, which is kept
    #[arg(long)]
    restart: bool,
    /// Go on in the background, even after a logout
    #[arg(long)]
    detach: bool,
    /// The file that a detached run makes once it has started
    #[arg(long, hide = true)]
    detached: Option<PathBuf>,
    #[command(flatten)]
    exec: Exec,
}

#[derive(Args)]
pub struct Planned {
    /// Stop once there is a plan; edit it, and run the same request to carry it out
    #[arg(long)]
    plan_only: bool,
    /// Only write the report of this request's run
    #[arg(long, conflicts_with_all = ["plan_only", "restart"])]
    report_only: bool,
    /// The most loops for one task
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    task_max_runs: u32,
    #[command(flatten)]
    each: Loop,
}

impl Exec {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        self.start(self.workflow(Kind::Exec, emelex)?, emelex, terminal, None)
    }

    fn workflow(&self, kind: Kind, emelex: &Emelex) -> Result<Workflow> {
        let source = match self
            .prompt
            .as_deref()
            .filter(|prompt| *prompt != "-" && !prompt.trim().is_empty())
        {
            Some(argument) => Source::of_argument(argument).map_err(|error| match error {
                Error::NoSuchFile(_) => Usage(error.to_string()).into(),
                error => anyhow::Error::from(error),
            })?,
            None => Source::text(input::prompt(self.prompt.clone())?.trim()),
        };
        let mut workflow = emelex.workflow(kind, source)?;
        if self.hpc_profile.is_some() || self.local_jobs {
            workflow.profile = self.hpc_profile.as_deref().map(Profile::read).transpose()?;
        }
        if let Some(mirror) =
            std::env::var("EMELEX_ARXIV_URL").ok().filter(|mirror| !mirror.is_empty())
        {
            let mirror = format!("{}/", mirror.trim_end_matches('/')).parse();
            workflow.arxiv =
                Some(mirror.map_err(|_| Usage("EMELEX_ARXIV_URL is not a URL".into()))?);
        }
        workflow.confinement = emelex.confinement(self.place.sandbox);
        workflow.package.clone_from(&self.place.package);
        Ok(workflow)
    }

    fn start(
        &self,
        mut workflow: Workflow,
        emelex: &Emelex,
        terminal: Terminal,
        signal: Option<PathBuf>,
    ) -> Result<()> {
        workflow.init_git = self.place.may_init_git(emelex, terminal)?;
        let summary = with_assistant(emelex, terminal, self.model.as_ref(), signal, |assistant| {
            workflow.run(assistant)
        })?;
        if summary.live_jobs > 0 {
            terminal
                .warn(format!("{} jobs are still live; see `emelex jobs list`", summary.live_jobs));
        }
        if let Some(path) =
            summary.plan.filter(|_| workflow.stage == Stage::PlanOnly).or(summary.report)
            && !terminal.json
        {
            terminal.text(&format!("{}\n", path.display()))?;
        }
        ensure!(summary.failures.is_empty(), "{}", summary.failures.join("\n"));
        Ok(())
    }
}

impl Loop {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        self.run_as(Kind::Loop, emelex, terminal, |_| ())
    }

    fn run_as(
        self,
        kind: Kind,
        emelex: &Emelex,
        terminal: Terminal,
        adjust: impl FnOnce(&mut Workflow),
    ) -> Result<()> {
        let mut workflow = self.exec.workflow(kind, emelex)?;
        (workflow.checks, workflow.editable) = (self.checks, self.editable);
        (workflow.max_iterations, workflow.restart) = (self.max_iterations, self.restart);
        workflow.max_wait = self.max_wait_seconds.map(Duration::from_secs);
        adjust(&mut workflow);
        if self.detach {
            detach::start(&workflow, terminal)
        } else {
            self.exec.start(workflow, emelex, terminal, self.detached)
        }
    }
}

impl Planned {
    pub fn run(self, kind: Kind, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        self.each.run_as(kind, emelex, terminal, |workflow| {
            workflow.task_max_runs = self.task_max_runs;
            workflow.stage = match (self.plan_only, self.report_only) {
                (true, _) => Stage::PlanOnly,
                (_, true) => Stage::ReportOnly,
                _ => Stage::All,
            };
        })
    }
}

/// Does `work` with the configured provider, shows its events, and lets Ctrl-C stop it.
pub fn with_assistant<T>(
    emelex: &Emelex,
    terminal: Terminal,
    model: Option<&Selector>,
    signal: Option<PathBuf>,
    work: impl FnOnce(&mut Assistant) -> Result<T, Error>,
) -> Result<T> {
    let configured = &emelex.config().provider;
    let must_select =
        model.is_some() || configured.kind == Provider::Local && configured.model.is_none();
    let snapshot = must_select.then(|| select::model(emelex, terminal, model)).transpose()?;
    let provider = emelex.provider(snapshot, std::env::var(KEY_VARIABLE).ok().as_deref())?;

    let (cancel, interrupted) = (Cancel::new(), interrupt::next());
    let (view, stop) = (Arc::new(View::new(terminal, &cancel)), cancel.clone());
    std::thread::spawn(move || interrupted.blocking_recv().map(|()| stop.cancel()));
    let shown = view.clone();
    let observer = move |event| {
        if let (Event::RunStarted { .. }, Some(signal)) = (&event, &signal) {
            let _ = std::fs::write(signal, "");
        }
        shown.show(event);
    };
    let outcome = work(&mut Assistant::new(provider, cancel, Arc::new(observer))?);
    view.finish()?;
    if let Err(error @ Error::Cancelled) = &outcome {
        terminal.note(format!("{error}"));
        bail!(Interrupted);
    }
    Ok(outcome?)
}
