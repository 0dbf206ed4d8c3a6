//! `emelex doctor`

use anyhow::{Context, Result, ensure};
use clap::Args;
use emelex::Emelex;
use emelex::device::Hardware;
use emelex::generation::{GenerationRequest, Options};
use emelex::model::{LoadOptions, Snapshot};

use serde_json::json;

use crate::terminal::{Terminal, size, table};

#[derive(Args)]
pub struct Doctor {
    /// Also hash, load and run every installed model
    #[arg(long)]
    models: bool,
}

impl Doctor {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        show_system(emelex, terminal)?;
        let mut failures = 0;
        let home = check_home(emelex);
        for outcome in [home]
            .into_iter()
            .chain(emelex.every_backend().map(|hardware| check_backend(&hardware?, terminal)))
        {
            match outcome {
                Err(error) if error.is::<crate::terminal::ClosedPipe>() => return Err(error),
                Err(error) => {
                    terminal.error(&error);
                    failures += 1;
                }
                Ok(()) => {}
            }
        }
        if self.models {
            let answers = |snapshot: &Snapshot| {
                answer(emelex, snapshot).with_context(|| format!("{} does not run", snapshot.id()))
            };
            failures += super::models::verify(emelex, terminal, None, answers)?;
        }
        ensure!(failures == 0, "{failures} of the checks failed");
        Ok(())
    }
}

fn show_system(emelex: &Emelex, terminal: Terminal) -> Result<()> {
    let backend = emelex.hardware()?.backend();
    let (device, memory) = (backend.describe(), backend.available_memory()?);
    let listing = emelex.models()?.list()?;
    let stored = listing.snapshots.iter().map(Snapshot::bytes).sum();
    let (version, home) = (env!("CARGO_PKG_VERSION"), emelex.home().to_string_lossy());
    let project = emelex.project_file().map(|path| path.to_string_lossy());
    let rows = [
        ["Emelex", version],
        ["Device", &device],
        ["Free memory", &size(memory)],
        ["Home", &home],
        ["Project settings", project.as_deref().unwrap_or("none")],
        ["Snapshots", &format!("{} ({})", listing.snapshots.len(), size(stored))],
    ]
    .map(|row| row.map(String::from));
    let record = json!({
        "type": "system", "version": version, "device": device, "available_bytes": memory, "home": home,
        "project_file": project, "snapshots": listing.snapshots.len(), "stored_bytes": stored,
    });
    listing.problems.iter().for_each(|problem| terminal.warn(problem));
    terminal.result(&record, table(&rows))
}

fn check_home(emelex: &Emelex) -> Result<()> {
    let nearest = emelex.home().ancestors().find(|folder| folder.exists()).unwrap_or(emelex.home());
    tempfile::tempfile_in(nearest)
        .map(drop)
        .with_context(|| format!("no model can be installed in {}", emelex.home().display()))
}

fn check_backend(hardware: &Hardware, terminal: Terminal) -> Result<()> {
    let name = hardware.backend().describe();
    let spinner = terminal.spinner(&format!("Checking {name}"));
    let outcomes = hardware.check()?;
    drop(spinner);
    hardware.advice().into_iter().for_each(|advice| terminal.warn(advice));
    let failed: Vec<_> =
        outcomes.iter().filter(|outcome| !outcome.passed()).map(ToString::to_string).collect();
    let (cases, passed) = (outcomes.len(), outcomes.len() - failed.len());
    let record = json!({"type": "conformance", "backend": name, "cases": cases, "passed": passed, "failed": failed});
    terminal.result(&record, format!("{name}: {passed} of {cases} conformance cases pass"))?;
    ensure!(
        failed.is_empty(),
        "{name} computes wrongly; please report this, and avoid it meanwhile:\n{}",
        failed.join("\n")
    );
    Ok(())
}

fn answer(emelex: &Emelex, snapshot: &Snapshot) -> Result<()> {
    let model = emelex.models()?.load(snapshot, &LoadOptions::default())?;
    let request = GenerationRequest::text("Hello").thinking(Default::default());
    model
        .stream(request.options(Options { max_tokens: Some(2), ..Options::default() }))?
        .blocking_reply()?;
    Ok(())
}
