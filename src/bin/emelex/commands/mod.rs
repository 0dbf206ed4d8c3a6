//! One file for each command.

mod agent;
mod bench;
mod chat;
mod doctor;
mod generate;
mod hub;
mod jobs;
mod memory;
mod models;
mod packages;
mod place;
mod reply;
mod request;
mod serve;
mod tools;
mod workflow;

use anyhow::Result;
use clap::{CommandFactory, Subcommand};
use clap_complete::Shell;
use emelex::Emelex;
use emelex::workflows::Kind;

use crate::Cli;
use crate::terminal::Terminal;

#[derive(Subcommand)]
pub enum Command {
    /// Work with the coding agent
    Chat(chat::Chat),
    /// Go on with a Session
    Resume(chat::Resume),
    /// Answer one prompt
    Generate(generate::Generate),
    /// Let the agent carry out one request unattended, in a sandbox
    Exec(workflow::Exec),
    /// Let it work in turns, waiting for its jobs, until the checks pass
    Loop(workflow::Loop),
    /// Plan, carry out and report the reproduction of a paper
    Reproduce(workflow::Planned),
    /// Plan, carry out and report a study of an idea
    Research(workflow::Planned),
    /// Show, follow and cancel the jobs of those runs
    #[command(subcommand)]
    Jobs(jobs::Jobs),
    /// Show or set the default HPC profile
    #[command(subcommand)]
    Hpc(jobs::Hpc),
    /// Manage scientific packages
    #[command(subcommand)]
    Packages(packages::Packages),
    /// Answer the OpenAI and Anthropic APIs with the installed models
    Serve(serve::Serve),
    /// Find and download models on the Hugging Face Hub
    #[command(subcommand)]
    Hub(hub::Hub),
    /// Bring in a model from this machine
    #[command(subcommand)]
    Model(models::Model),
    /// Manage installed models
    #[command(subcommand)]
    Models(models::Models),
    /// Show or choose what answers in chats and unattended runs
    Agent(agent::Agent),
    /// Manage Sessions and Knowledge
    #[command(subcommand)]
    Memory(memory::Memory),
    /// Measure speed or perplexity
    Bench(bench::Bench),
    /// Check the hardware, the home and every backend's arithmetic
    Doctor(doctor::Doctor),
    /// Print a completion script for a shell
    Completions {
        /// The shell that will read the script
        shell: Shell,
    },
}

impl Command {
    pub fn run(self, open: impl FnOnce() -> Result<Emelex>, terminal: Terminal) -> Result<()> {
        match self {
            Self::Chat(command) => command.run(&open()?, terminal),
            Self::Resume(command) => command.run(&open()?, terminal),
            Self::Agent(command) => command.run(&open()?, terminal),
            Self::Memory(command) => command.run(&open()?, terminal),
            Self::Generate(command) => command.run(&open()?, terminal),
            Self::Exec(command) => command.run(&open()?, terminal),
            Self::Loop(command) => command.run(&open()?, terminal),
            Self::Reproduce(command) => command.run(Kind::Reproduce, &open()?, terminal),
            Self::Research(command) => command.run(Kind::Research, &open()?, terminal),
            Self::Jobs(command) => command.run(&open()?, terminal),
            Self::Hpc(command) => command.run(&open()?, terminal),
            Self::Packages(command) => command.run(&open()?, terminal),
            Self::Serve(command) => command.run(&open()?, terminal),
            Self::Hub(command) => command.run(&open()?, terminal),
            Self::Model(command) => command.run(&open()?, terminal),
            Self::Models(command) => command.run(&open()?, terminal),
            Self::Bench(command) => command.run(&open()?, terminal),
            Self::Doctor(command) => command.run(&open()?, terminal),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "emelex", &mut script);
                terminal.text(&String::from_utf8(script)?)
            }
        }
    }
}
