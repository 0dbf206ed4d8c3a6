//! What an agent asks to have run.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use emelex_sandbox::Sandbox;
use serde::{Deserialize, Serialize};

use crate::slurm::{Options, Source};
use crate::{Error, JobId, LOG_FOLDER, Result};

/// A failure anywhere in a command line is the job's failure.
const COMMAND_PREAMBLE: &str = "#!/bin/bash\nset -eo pipefail\n";
const MAX_SCRIPT_BYTES: usize = 1 << 20;
const MAX_NAME_CHARS: usize = 40;
/// These describe the caller's shell and sandbox. A job has its own.
const UNINHERITED: [&str; 7] = ["_", "HOME", "OLDPWD", "PATH", "PWD", "SHLVL", "TMPDIR"];

/// A script with its arguments and resources.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// Letters, digits, `-` and `_`.
    pub name: String,
    /// The script's text, from its `#!` line on.
    pub script: String,
    /// The script's arguments.
    pub arguments: Vec<String>,
    /// Where it starts, as a path from the workspace.
    pub directory: PathBuf,
    pub(crate) options: Options,
    /// What it takes from its caller's environment, each as `NAME=VALUE`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    variables: Vec<String>,
}

impl Request {
    /// A shell command that starts in the workspace. `options` are `sbatch`'s.
    pub fn command(name: &str, command: &str, options: &str) -> Result<Self> {
        let options = Options::parse_line(options, Source::Agent).map_err(Error::Refused)?;
        if command.trim().is_empty() {
            return Err(Error::Refused("the command is empty".into()));
        }
        Self::new(name, format!("{COMMAND_PREAMBLE}{command}\n"), vec![], Path::new(""), options)
    }

    /// What `sbatch ARGUMENTS` means in `directory`. `input` gives its standard input.
    pub fn sbatch(
        sandbox: &Sandbox,
        directory: &Path,
        arguments: &[String],
        input: impl FnOnce() -> Option<String>,
    ) -> Result<Self> {
        let (mut given, rest) = Options::parse(arguments, Source::Agent).map_err(Error::Refused)?;
        let (name, script) = match (given.take("wrap"), rest.first()) {
            (Some(command), _) => ("wrap", format!("#!/bin/sh\n{command}\n")),
            (None, Some(path)) => {
                let (folder, name) = sandbox.locate(&directory.join(path))?;
                let script = String::from_utf8_lossy(&folder.read(name)?).into_owned();
                (Path::new(path).file_stem().and_then(|it| it.to_str()).unwrap_or(path), script)
            }
            (None, None) => {
                let script = input().filter(|script| !script.trim().is_empty());
                ("job", script.ok_or(Error::Refused("name a script, or use --wrap".into()))?)
            }
        };
        let script = script.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let options = Options::of_script(&script).map_err(Error::Refused)?.overridden_by(given);
        let directory = directory.strip_prefix(sandbox.workspace()).unwrap_or(directory);
        Self::new(name, script, rest.iter().skip(1).cloned().collect(), directory, options)
    }

    /// Takes over the variables that the caller has set, each as `NAME=VALUE`, if the script or
    /// `--export` names them. Others could hold secrets, or make a repeated request look new.
    pub fn inheriting(mut self, environment: &[&str]) -> Self {
        let names: HashSet<_> = [&*self.script, self.options.get("export").unwrap_or_default()]
            .into_iter()
            .flat_map(|text| text.split(|char: char| !char.is_ascii_alphanumeric() && char != '_'))
            .filter(|word| !word.is_empty() && !UNINHERITED.contains(word))
            .collect();
        let is_wanted = |(name, value): (&str, &str)| {
            names.contains(name) && std::env::var_os(name).is_none_or(|ours| ours != value)
        };
        let wanted = environment.iter().filter(|it| it.split_once('=').is_some_and(is_wanted));
        self.variables = wanted.map(|it| (*it).to_owned()).collect();
        self.variables.sort();
        self
    }

    /// The `sbatch` options that run this again by itself.
    pub(crate) fn rerun_options(&self) -> Vec<String> {
        let mut options = self.options.clone();
        options.take("dependency");
        options.arguments()
    }

    /// The variables that it inherits or `--export` sets, each as `NAME=VALUE`.
    pub(crate) fn exports(&self) -> impl Iterator<Item = &str> {
        let exports = self.options.get("export").unwrap_or_default().split(',');
        self.variables
            .iter()
            .map(String::as_str)
            .chain(exports.filter(|export| export.contains('=')))
    }

    fn new(
        name: &str,
        script: String,
        arguments: Vec<String>,
        directory: &Path,
        mut options: Options,
    ) -> Result<Self> {
        if script.len() > MAX_SCRIPT_BYTES {
            return Err(Error::Refused("the script is longer than 1 MiB".into()));
        }
        options.check().map_err(Error::Refused)?;
        let script =
            if script.starts_with("#!") { script } else { format!("#!/bin/bash\n{script}") };
        let name = options.take("job-name").unwrap_or(name.into());
        let tidy =
            |char: char| if char.is_ascii_alphanumeric() || char == '_' { char } else { '-' };
        let name: String = name.chars().take(MAX_NAME_CHARS).map(tidy).collect();
        let name = Some(name.trim_matches('-')).filter(|it| !it.is_empty()).unwrap_or("job").into();
        let directory = options.take("chdir").map_or(directory.into(), |it| directory.join(it));
        Ok(Self { name, script, arguments, directory, options, variables: Vec::new() })
    }

    /// The log's path from the workspace, in which `%A` is the job's id and `%a` an array index.
    pub(crate) fn log_pattern(&self, id: JobId) -> String {
        let index = if self.options.get("array").is_some() { "_%a" } else { "" };
        self.pattern("output").unwrap_or_else(|| format!("{LOG_FOLDER}/{id}{index}.log"))
    }

    pub(crate) fn error_pattern(&self) -> Option<String> {
        self.pattern("error").filter(|error| Some(error) != self.pattern("output").as_ref())
    }

    fn pattern(&self, option: &str) -> Option<String> {
        let job = if self.options.get("array").is_some() { "%A_%a" } else { "%A" };
        let pattern = self.options.get(option)?.replace("%x", &self.name).replace("%j", job);
        Some(self.directory.join(pattern).to_string_lossy().into())
    }
}
