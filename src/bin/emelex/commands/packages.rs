//! `emelex packages`

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use emelex::Emelex;
use emelex::workflows::Assistant;
use emelex::workflows::packages::{Compiler, Package};
use serde_json::{Value, json};

use super::workflow::with_assistant;
use crate::terminal::{Terminal, table};

#[derive(Subcommand)]
pub enum Packages {
    /// Install a package that has skills
    Install {
        /// An id in the channel, a folder, a zip file or a Git URL
        #[arg(value_name = "ID|PATH|URL")]
        source: String,
        /// The id to give it [default: the source's name]
        #[arg(long)]
        id: Option<String>,
        /// Replace an installed package of that id
        #[arg(long)]
        force: bool,
    },
    /// Show the installed packages
    List,
    /// Choose the package for requests that point to no other
    Activate {
        /// The package
        #[arg(required_unless_present = "clear")]
        id: Option<String>,
        /// Have none
        #[arg(long, conflicts_with = "id")]
        clear: bool,
    },
    /// Delete a package
    Remove {
        /// The package
        id: String,
    },
    /// Make a package of a source tree, which is not changed, by writing skills for it
    Compile {
        /// The id to give it
        id: String,
        /// The source tree
        path: PathBuf,
        /// Only list its documents and examples; use no model
        #[arg(long)]
        no_model: bool,
        /// Replace an installed package of that id
        #[arg(long)]
        force: bool,
    },
    /// Have the agent revise a package's skills
    Recompile {
        /// The package
        id: String,
        /// Work in what runs have suggested [default: the workspace's projects/memory.md]
        #[arg(long, value_name = "FILE", num_args = 0..=1, require_equals = true)]
        memory: Option<Option<PathBuf>>,
    },
}

impl Packages {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        let (packages, confinement) = (&emelex.packages(), &emelex.confinement(None));
        let package = match self {
            Self::List => return list(emelex, terminal),
            Self::Activate { id, .. } => {
                packages.activate(id.as_deref())?;
                let line = packages
                    .active()
                    .map_or("No package is active".into(), |id| format!("Activated {id}"));
                return terminal
                    .result(&json!({"type": "active_package", "id": packages.active()}), line);
            }
            Self::Remove { id } => {
                packages.remove(&id)?;
                return terminal.result(
                    &json!({"type": "package_removed", "id": id}),
                    format!("Removed {id}"),
                );
            }
            Self::Install { source, id, force } => {
                let _spinner = terminal.spinner("Installing");
                packages.install(&source, id.as_deref(), emelex.package_channel(), force)?
            }
            Self::Compile { id, path, no_model, force } => {
                let compile = |assistant: Option<&mut Assistant>| {
                    Compiler { packages, confinement, assistant }.compile(&id, &path, force)
                };
                if no_model {
                    compile(None)?
                } else {
                    with_assistant(emelex, terminal, None, None, |it| compile(Some(it)))?
                }
            }
            Self::Recompile { id, memory } => {
                let memory = memory
                    .map(|file| file.unwrap_or(emelex.directory().join("projects/memory.md")));
                with_assistant(emelex, terminal, None, None, |assistant| {
                    Compiler { packages, confinement, assistant: Some(assistant) }
                        .recompile(&id, memory.as_deref())
                })?
            }
        };
        terminal.result(
            &describe(&package, packages.active()),
            format!("Installed {}, with {} skills", package.id, package.skills.len()),
        )
    }
}

fn list(emelex: &Emelex, terminal: Terminal) -> Result<()> {
    let (packages, active) = (emelex.packages().list()?, emelex.packages().active());
    if terminal.json || packages.is_empty() {
        terminal.note("No package is installed. Workflows run without one.");
        return packages
            .iter()
            .try_for_each(|package| terminal.record(&describe(package, active.clone())));
    }
    let row = |package: &Package| {
        let mark = if active.as_ref() == Some(&package.id) { " (active)" } else { "" };
        let commit = format!("{:.10}", package.commit.as_deref().unwrap_or("-"));
        [
            format!("{}{mark}", package.id),
            package.skills.len().to_string(),
            commit,
            package.origin.clone(),
        ]
    };
    let heading = ["ID", "SKILLS", "COMMIT", "ORIGIN"].map(String::from);
    terminal.text(
        &(table(&[heading].into_iter().chain(packages.iter().map(row)).collect::<Vec<_>>()) + "\n"),
    )
}

fn describe(package: &Package, active: Option<String>) -> Value {
    json!({
        "type": "package", "id": package.id, "origin": package.origin, "commit": package.commit, "skills": package.skills,
        "path": package.tree.to_string_lossy(), "active": active.as_ref() == Some(&package.id),
    })
}
