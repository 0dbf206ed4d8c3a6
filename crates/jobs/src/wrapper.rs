//! A job's files in the journal, and the scripts around it.
//!
//! The wrapper runs outside the sandbox and records the exit status. Everything that the agent chose,
//! the log's path included, and the profile's setup, which may load files of the agent's, run inside.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use emelex_sandbox::{Access, Folder, Lifetime, Mode, Sandbox};

use crate::{Job, JobId, Profile, Request, Result};

/// Where jobs' logs go in the workspace, unless they name their own.
pub const LOG_FOLDER: &str = "projects/jobs";
pub(crate) const EXIT_FOLDER: &str = "exits";
pub(crate) const WRAPPER: &str = "wrapper.sh";
const NO_SANDBOX: &str = "the job did not run: bubblewrap does not work on this node, and the HPC profile \
    does not set allow_unconfined_jobs";

/// Makes any text one word to a shell.
pub fn quote(text: impl AsRef<std::ffi::OsStr>) -> String {
    let mut bytes = text.as_ref().as_bytes().to_vec();
    bytes.retain(|byte| *byte != 0);
    String::from_utf8_lossy(&shlex::bytes::try_quote(&bytes).unwrap_or_default()).into()
}

pub(crate) struct Files<'a> {
    journal: &'a Folder,
    id: JobId,
}

impl<'a> Files<'a> {
    pub fn new(journal: &'a Folder, id: JobId) -> Self {
        Self { journal, id }
    }

    pub fn name(&self, file: &str) -> String {
        format!("{}/{file}", self.id)
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.journal.path().join(self.name(file))
    }

    pub fn exit_code(&self, index: Option<u32>) -> Option<i32> {
        let index = index.map(|index| format!("_{index}")).unwrap_or_default();
        self.journal.text(format!("{EXIT_FOLDER}/{}{index}", self.id)).ok()??.trim().parse().ok()
    }

    /// What the wrapper wrote when it began: the scheduler's id, if any.
    pub fn started(&self) -> Option<String> {
        Some(self.journal.text(self.name("started")).ok()??.trim().into())
    }

    pub fn write(
        &self,
        job: &Job,
        request: &Request,
        sandbox: &Sandbox,
        profile: Option<&Profile>,
    ) -> Result<()> {
        self.journal.dir().create_dir_all(EXIT_FOLDER)?;
        self.journal.write(self.name("script"), &request.script)?;
        self.journal.write(self.name("inner.sh"), self.inner(job, request, sandbox, profile))?;
        Ok(self.journal.write(self.name(WRAPPER), self.wrapper(job, sandbox, profile))?)
    }

    fn inner(
        &self,
        job: &Job,
        request: &Request,
        sandbox: &Sandbox,
        profile: Option<&Profile>,
    ) -> String {
        let id = format!("\"${{SLURM_ARRAY_JOB_ID:-${{SLURM_JOB_ID:-{}}}}}\"", job.id);
        let path = |pattern: String| {
            let piece = |piece: &str| {
                piece
                    .split("%a")
                    .map(quote)
                    .collect::<Vec<_>>()
                    .join("\"${SLURM_ARRAY_TASK_ID:-0}\"")
            };
            pattern.split("%A").map(piece).collect::<Vec<_>>().join(&id)
        };
        let mut lines = vec!["set -e".into(), format!("cd {}", quote(sandbox.workspace()))];
        let mut redirect = |stream, path| {
            lines.push(format!("mkdir -p -- \"$(dirname -- {path})\"\nexec {stream}>{path}"));
        };
        redirect("&", path(request.log_pattern(job.id)));
        request.error_pattern().into_iter().for_each(|pattern| redirect("2", path(pattern)));
        lines.push(format!("cd {}", quote(sandbox.workspace().join(&request.directory))));
        if job.is_batch() {
            lines.push("export SLURM_SUBMIT_DIR=$PWD".into());
        }
        lines.extend(request.exports().map(|export| format!("export -- {}", quote(export))));
        lines.extend(profile.into_iter().flat_map(|profile| profile.setup.iter().cloned()));
        // Naming the interpreter works where the home is mounted noexec.
        let interpreter =
            request.script.lines().next().unwrap_or_default().trim_start_matches("#!");
        let words = interpreter.split_whitespace().map(quote).chain([quote(self.path("script"))]);
        let words: Vec<_> = words.chain(request.arguments.iter().map(quote)).collect();
        lines.push(format!("exec {}\n", words.join(" ")));
        lines.join("\n")
    }

    fn wrapper(&self, job: &Job, sandbox: &Sandbox, profile: Option<&Profile>) -> String {
        let mut confined = if job.is_confined { sandbox.clone() } else { sandbox.unconfined() };
        confined.set(&self.path(""), Access::ReadOnly);
        // An agent that can write could make this folder a link, and the rule would follow it.
        if sandbox.mode() == Mode::ReadOnly {
            confined.set(&sandbox.workspace().join(LOG_FOLDER), Access::Writable);
        }
        let launcher = |sandbox: &Sandbox| {
            sandbox.launcher(Lifetime::Detached).iter().map(quote).collect::<Vec<_>>().join(" ")
        };
        let fallback = if profile.is_some_and(|profile| profile.allow_unconfined_jobs) {
            format!(
                "echo 'bubblewrap does not work on this node; running unconfined'; launcher=({})",
                launcher(&sandbox.unconfined())
            )
        } else {
            format!("echo {}; finish 125", quote(NO_SANDBOX))
        };
        let (gate, run) = if job.is_batch() {
            ("", format!("launch true || {{ {fallback}; }}\nlaunch bash inner.sh\nfinish $?"))
        } else {
            // The pipe stays open until the last process of the job has ended.
            (
                "read -r _ || exit\n",
                "launch bash inner.sh 3>&1 >&2 </dev/null | cat\nfinish \"${PIPESTATUS[0]}\""
                    .into(),
            )
        };
        let run = run.replace("inner.sh", &quote(self.path("inner.sh")));
        format!(
            r#"#!/bin/bash
{gate}search=$PATH
PATH={trusted}
exit_file={exit_file}${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
echo "${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}" >{started}
rm -f "$exit_file"
export {temporary}=$(mktemp -d)
trap 'rm -rf "${temporary}"' EXIT
launcher=({launcher})
launch() {{ PATH=$search "${{launcher[@]}}" "$@"; }}
finish() {{ echo "$1" >"$exit_file.new" && mv "$exit_file.new" "$exit_file"; exit "$1"; }}
{run}
"#,
            trusted = quote(sandbox.trusted_path()),
            exit_file = quote(self.journal.path().join(EXIT_FOLDER).join(job.id.to_string())),
            started = quote(self.path("started")),
            temporary = Sandbox::TEMPORARY_FOLDER_VARIABLE,
            launcher = launcher(&confined),
        )
    }
}
