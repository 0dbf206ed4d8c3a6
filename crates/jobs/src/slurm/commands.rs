//! Calls to the scheduler's own programs.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use emelex_sandbox::{Sandbox, process};

use super::status::{ACCOUNT_FORMAT, Listing, QUEUE_FORMAT};
use crate::{Error, Result};

const TIMEOUT: Duration = Duration::from_secs(120);
/// Variables that say which cluster to use and who pays. The others describe the allocation that we
/// run in, or would change what the programs print.
const KEPT_VARIABLES: [&str; 8] = [
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_JWT",
    "SLURM_CLUSTERS",
    "SLURM_ROOT",
    "SBATCH_ACCOUNT",
    "SBATCH_QOS",
    "SBATCH_RESERVATION",
];
const DROPPED_PREFIXES: [&str; 10] = [
    "SLURM_",
    "SLURMD_",
    "SBATCH_",
    "SRUN_",
    "SQUEUE_",
    "SACCT_",
    "SCANCEL_",
    "PMI_",
    "PMIX_",
    "OMPI_COMM_",
];

pub fn drop_job_variables(command: &mut Command) -> &mut Command {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names.filter(|name| !KEPT_VARIABLES.contains(&name.as_str())) {
        if DROPPED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

pub struct Scheduler<'a>(pub &'a Sandbox);

impl Scheduler<'_> {
    /// All of the user's jobs that the controller remembers. Asking by id fails once it forgets one.
    pub fn queue(&self) -> Result<Listing> {
        let flags =
            ["--noheader", "--all", "--array", "--me", "--states=all", "--Format", QUEUE_FORMAT];
        Ok(Listing::of_queue(&self.output("squeue", &flags)?))
    }

    pub fn accounts(&self, ids: &[u64]) -> Result<Listing> {
        let ids: Vec<_> = ids.iter().map(u64::to_string).collect();
        let flags =
            ["--noheader", "--parsable2", "--format", ACCOUNT_FORMAT, "--jobs", &ids.join(",")];
        Ok(Listing::of_accounts(&self.output("sacct", &flags)?))
    }

    pub fn cancel(&self, selection: &str) -> Result<()> {
        self.output("scancel", &[selection]).map(drop)
    }

    /// Runs `sbatch`, which writes all that it says to `receipt`, and is not stopped if we are.
    pub fn submit(&self, arguments: &[String], script: &Path, receipt: File) -> Result<()> {
        let mut command = self.command("sbatch")?;
        command.args(arguments).arg(script).stderr(receipt.try_clone()?).stdout(receipt);
        run(&mut command).map(drop)
    }

    fn output(&self, program: &'static str, arguments: &[&str]) -> Result<String> {
        let (output, errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
        let mut command = self.command(program)?;
        command.args(arguments).stdout(output.try_clone()?).stderr(errors.try_clone()?);
        let read = |mut file: File| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
            Ok::<_, Error>(String::from_utf8_lossy(&bytes).into_owned())
        };
        if run(&mut command)? {
            read(output)
        } else {
            Err(Error::Scheduler(read(errors)?.trim().into()))
        }
    }

    fn command(&self, program: &'static str) -> Result<Command> {
        let mut command =
            Command::new(self.0.find_program(program).ok_or(Error::NoSlurm(program))?);
        process::detach(drop_job_variables(&mut command)).current_dir("/").stdin(Stdio::null());
        Ok(command)
    }
}

fn run(command: &mut Command) -> Result<bool> {
    let start = Instant::now();
    let status = process::wait(&mut command.spawn()?, || start.elapsed() > TIMEOUT)?;
    Ok(status.ok_or(Error::Scheduler("it took over two minutes".into()))?.success())
}
