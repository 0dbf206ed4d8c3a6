//! `emelex hub search` and `emelex hub capabilities`

use std::io::{self, IsTerminal};

use anyhow::Result;
use clap::{Args, Parser};
use console::Term;
use emelex::Emelex;
use emelex::hub::{HubSearch, Quantity, Requirement};
use serde_json::{Value, json};

use crate::browse::{self, Browser, Pick};
use crate::terminal::{Terminal, ask, cards, table};
use crate::{Cli, record};

#[derive(Args)]
pub struct Search {
    /// Words in the repository's name [default: the most downloaded models]
    query: Vec<String>,
    /// A filter that `hub capabilities` lists, such as 'context_tokens>=32768'; may be repeated
    #[arg(long, value_name = "FILTER", value_delimiter = ',')]
    require: Vec<Requirement>,
    /// Start at the page that an earlier search named
    #[arg(long, allow_hyphen_values = true)]
    cursor: Option<String>,
    /// Say why each repository was skipped
    #[arg(short, long)]
    verbose: bool,
}

impl Search {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        let models = emelex.models()?;
        let search =
            HubSearch { cursor: self.cursor, ..browse::search(self.query.join(" "), self.require) };
        if terminal.is_attended() && io::stdout().is_terminal() {
            let browser = Browser::new(&models, terminal, search, self.verbose);
            let snapshot = match browser.run(Term::stdout())? {
                Some(Pick::Installed(snapshot)) => snapshot,
                Some(Pick::Downloaded(snapshot)) => {
                    crate::commands::models::installed(terminal, &snapshot)?;
                    if !ask::confirm("Start a chat?")? {
                        return Ok(());
                    }
                    snapshot
                }
                None => return Ok(()),
            };
            let chat =
                Cli::try_parse_from(["emelex", "chat", "--model", &snapshot.id().to_string()])?;
            return chat.command.run(|| Ok(emelex.clone()), terminal);
        }

        let page = browse::fetch(&models, terminal, &search, self.verbose)?;
        if terminal.json {
            let fields = |found: &emelex::model::Candidate| {
                super::model_record(&models, &found.model, &found.fit, true)
            };
            let results: Vec<Value> = page.results.iter().map(fields).collect();
            let page = json!({"results": results, "skipped": page.skipped, "next_cursor": page.next_cursor});
            return terminal.record(&record("hub_search", [page]));
        }
        for found in &page.results {
            terminal.text(&(cards::lines(&models, found, usize::MAX).join("\n") + "\n\n"))?;
        }
        cards::summary(&page, self.verbose).into_iter().for_each(|line| terminal.note(line));
        if let Some(cursor) = &page.next_cursor {
            terminal.note(format!("For the next page, add --cursor {cursor}"));
        }
        Ok(())
    }
}

pub fn capabilities(terminal: Terminal) -> Result<()> {
    let named = Requirement::NAMED.map(|requirement| {
        let evidence = match requirement.tags() {
            [] => "its config and chat template".into(),
            tags => format!("only advertised, by the tag {}", tags.join(" or ")),
        };
        (requirement.to_string(), false, evidence)
    });
    let bounded = Quantity::ALL.map(|quantity| {
        let evidence = match quantity {
            Quantity::WeightsBytes => "the size of its weights",
            Quantity::ResidencyBytes => "the memory that it takes when loaded here",
            Quantity::ContextTokens => "the longest context that fits here",
        };
        (quantity.to_string(), true, evidence.to_owned())
    });
    let mut rows = vec![["FILTER", "EVIDENCE"].map(String::from)];
    for (name, is_bound, evidence) in named.into_iter().chain(bounded) {
        terminal.record(
            &json!({"type": "capability", "name": name, "bound": is_bound, "evidence": evidence}),
        )?;
        rows.push([if is_bound { format!("{name}<=N, >=N") } else { name }, evidence]);
    }
    if terminal.json { Ok(()) } else { terminal.text(&(table(&rows) + "\n")) }
}
