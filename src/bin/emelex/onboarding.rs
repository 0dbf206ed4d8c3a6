//! Helps a user who has no model to a first one.

use anyhow::Result;
use console::Term;
use emelex::model::{DownloadOptions, Models, Recommendation, Snapshot};

use crate::browse::{self, Browser, Pick};
use crate::select;
use crate::terminal::{Terminal, ask, cards, size};

const SEARCH: &str = "Search the Hub";

/// Asks until a model is installed. The recommendation stays on offer whatever fails.
pub fn run(models: &Models, terminal: Terminal) -> Result<Snapshot> {
    terminal.note("No model is installed yet.");
    let spinner = terminal.spinner("Looking at this machine");
    let recommended = models.recommend()?;
    drop(spinner);
    recommended.iter().for_each(|recommended| terminal.note(describe(recommended)));
    let download = recommended.iter().map(|recommended| format!("Download {}", recommended.model));
    let choices: Vec<_> = download.chain([SEARCH.into()]).collect();
    loop {
        let outcome = match (ask::choose("First model", &choices)?, &recommended) {
            (0, Some(Recommendation { model, .. })) => {
                let options = DownloadOptions::default();
                select::download(models, terminal, &model.into(), &options, Terminal::side_record)
                    .map(Some)
            }
            _ => search(models, terminal),
        };
        if let Some(snapshot) = terminal.unless_failed(outcome)?.flatten() {
            return Ok(snapshot);
        }
    }
}

fn search(models: &Models, terminal: Terminal) -> Result<Option<Snapshot>> {
    let search = browse::search(ask::line("Words in its name, if any")?, Vec::new());
    let pick = Browser::new(models, terminal, search, false).run(Term::stderr())?;
    Ok(pick.map(|(Pick::Installed(snapshot) | Pick::Downloaded(snapshot))| snapshot))
}

fn describe(recommended: &Recommendation) -> String {
    let speed = recommended.tokens_per_second.map(|speed| format!(", {}", cards::speed(speed)));
    let (model, weights) = (&recommended.model, size(recommended.weights_bytes));
    format!("Recommended here: {model} (about {weights} of weights{})", speed.unwrap_or_default())
}
