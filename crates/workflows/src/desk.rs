//! Where the agent asks for jobs: the `start_job` tool, and the stand-ins on its `PATH`.
//!
//! A thread answers the stand-ins and watches the jobs, during turns and between them.

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use emelex_agent::{Action, Arguments, Context, Tool, ToolResult, ToolSpec, parse};
use emelex_jobs::{Jobs, Notice, Owner, Request, Started, TICK};
use emelex_sandbox::{Folder, Sandbox};
use serde::Deserialize;
use serde_json::json;

use crate::{Event, Observer, Result, Site};

const STAND_INS: [&str; 4] = ["start_job", "sbatch", "scancel", "squeue"];

#[derive(Clone)]
pub struct Desk(Arc<Shared>);

struct Shared {
    jobs: Mutex<Jobs>,
    /// Whose turn it is. Between turns, nobody may ask.
    owner: Mutex<Option<Owner>>,
    has_cluster: bool,
    sandbox: Sandbox,
    requests: Folder,
    observer: Observer,
}

/// Stops the thread when it is dropped.
pub struct Clerk(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

enum Answer {
    Done { out: String, err: String },
    NeedsInput,
}

impl Desk {
    pub fn open(
        jobs: Jobs,
        has_cluster: bool,
        site: &Site,
        observer: Observer,
    ) -> Result<(Self, Clerk)> {
        let programs = Folder::open(&site.programs())?;
        for name in STAND_INS {
            programs.write_script(name, include_str!("stand_in.sh"))?;
        }
        let (requests, sandbox) = (Folder::open(&site.requests())?, site.sandbox.clone());
        let (jobs, owner) = (Mutex::new(jobs), Mutex::default());
        let desk = Self(Arc::new(Shared { jobs, owner, has_cluster, sandbox, requests, observer }));
        let (clerk, (stop, stopped)) = (desk.clone(), mpsc::channel());
        let thread = thread::spawn(move || {
            let mut last_problem = None;
            loop {
                let problem = clerk.attend().err().map(|error| error.to_string());
                if let Some(problem) = problem.as_ref().filter(|_| problem != last_problem) {
                    (clerk.0.observer)(Event::warning(format!(
                        "cannot follow the jobs: {problem}"
                    )));
                }
                last_problem = problem;
                if stopped.recv_timeout(TICK) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
            }
        });
        Ok((desk, Clerk(Some((stop, thread)))))
    }

    pub fn jobs(&self) -> MutexGuard<'_, Jobs> {
        self.0.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for a request in hand, so that no job appears after its turn has ended.
    pub fn serve(&self, owner: Option<Owner>) {
        *self.owner() = owner;
    }

    fn owner(&self) -> MutexGuard<'_, Option<Owner>> {
        self.0.owner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn attend(&self) -> Result<()> {
        let requests = &self.0.requests;
        for name in requests.names(".").iter().filter_map(|name| name.strip_suffix(".ask")) {
            let words = requests.read(format!("{name}.ask")).unwrap_or_default();
            // Whatever else the agent has left under such a name gets no answer.
            if requests.dir().remove_file(format!("{name}.ask")).is_err() {
                continue;
            }
            let words = String::from_utf8_lossy(&words);
            let words: Vec<_> = words.split_terminator('\0').map(String::from).collect();
            let environment = requests.read(format!("{name}.env")).unwrap_or_default();
            let environment = environment.split(|byte| *byte == 0);
            let environment: Vec<_> =
                environment.filter_map(|it| str::from_utf8(it).ok()).collect();
            let input = requests.text(format!("{name}.in")).ok().flatten();
            let (status, out, err) = match self.answer(&words, &environment, input) {
                Ok(Answer::Done { out, err }) => ("0", out, err),
                Ok(Answer::NeedsInput) => ("input", String::new(), String::new()),
                Err(problem) => ("1", String::new(), problem + "\n"),
            };
            for (part, text) in [("out", &*out), ("err", &err), ("status", status)] {
                requests.write(format!("{name}.{part}"), text)?;
            }
        }
        // The lock is held until the events are out, so they come before whatever follows from them.
        let mut jobs = self.jobs();
        for notice in jobs.poll()? {
            (self.0.observer)(match notice {
                Notice::Changed(job) => Event::from(&*job),
                Notice::Outage(problem) => {
                    Event::warning(format!("{problem}; the jobs are still being waited for"))
                }
            });
        }
        Ok(())
    }

    fn answer(
        &self,
        words: &[String],
        environment: &[&str],
        input: Option<String>,
    ) -> Result<Answer, String> {
        let text = |out| Ok(Answer::Done { out, err: String::new() });
        match words {
            [program, directory, arguments @ ..] if program == "sbatch" => {
                let mut needs_input = false;
                let input = || {
                    needs_input = input.is_none();
                    input
                };
                let request =
                    Request::sbatch(&self.0.sandbox, Path::new(directory), arguments, input);
                if needs_input {
                    return Ok(Answer::NeedsInput);
                }
                let started = self.start(request.map(|it| it.inheriting(environment)))?;
                let id =
                    started.job.slurm_id().map_or(started.job.id.to_string(), |id| id.to_string());
                let is_parsable = arguments.iter().any(|word| word == "--parsable");
                let out = if is_parsable {
                    format!("{id}\n")
                } else {
                    format!("Submitted batch job {id}\n")
                };
                Ok(Answer::Done { out, err: describe(&started) + "\n" })
            }
            [program, directory, name, command, options @ ..] if program == "start_job" => {
                let options =
                    shlex::try_join(options.iter().map(String::as_str)).unwrap_or_default();
                let mut request = Request::command(name, command, &options);
                if let (Ok(request), Ok(inside)) =
                    (&mut request, Path::new(directory).strip_prefix(self.0.sandbox.workspace()))
                {
                    request.directory = inside.join(&request.directory);
                }
                text(describe(&self.start(request.map(|it| it.inheriting(environment)))?) + "\n")
            }
            [program, _, names @ ..] if program == "scancel" => {
                let (run, mut jobs) = (self.run(), self.jobs());
                for name in names {
                    let job = jobs
                        .find(name)
                        .ok()
                        .filter(|job| job.owner.run == run && job.request.is_some());
                    let id = job.ok_or(format!("`{name}` is not a job that this run started"))?.id;
                    jobs.cancel(id).map_err(|error| error.to_string())?;
                }
                text(String::new())
            }
            [program, ..] if program == "squeue" => {
                let (run, jobs) = (self.run(), self.jobs());
                let live = jobs.all().iter().filter(|job| job.owner.run == run && job.is_live());
                text(live.map(|job| format!("{job}\n")).collect())
            }
            _ => Err("usage: start_job NAME 'COMMAND' [SBATCH OPTIONS]".into()),
        }
    }

    fn run(&self) -> String {
        self.owner().as_ref().map(|owner| owner.run.clone()).unwrap_or_default()
    }

    fn start(&self, request: emelex_jobs::Result<Request>) -> Result<Started, String> {
        let owner = self.owner();
        let (owner, mut jobs) =
            (owner.as_ref().ok_or("jobs start only during a turn")?, self.jobs());
        let started = request
            .and_then(|request| jobs.start(owner, request))
            .map_err(|error| error.to_string())?;
        if !started.is_repeat {
            (self.0.observer)(Event::from(&started.job));
        }
        Ok(started)
    }
}

fn describe(Started { job, is_repeat }: &Started) -> String {
    let repeat =
        if *is_repeat { "This was started already, and is not started again. " } else { "" };
    let log = job.log().unwrap_or_default();
    format!(
        "{repeat}{job}. Its log is {log}. End your turn to wait for it; you will be told how it ended."
    )
}

impl Tool for Desk {
    fn spec(&self) -> ToolSpec {
        let mut properties = json!({"command": {"type": "string"}, "name": {"type": "string"}});
        if self.0.has_cluster {
            properties["sbatch_options"] = json!({"type": "string"});
        }
        ToolSpec {
            name: "start_job".into(),
            description: "Start a long shell command as a background job.".into(),
            parameters: json!({"type": "object", "properties": properties, "required": ["command"]}),
        }
    }

    fn prepare(&self, arguments: Arguments, _: &Context) -> ToolResult<Action> {
        #[derive(Deserialize)]
        struct Call {
            command: String,
            #[serde(default)]
            name: String,
            #[serde(default)]
            sbatch_options: String,
        }
        let (Call { command, name, sbatch_options }, desk) = (parse(arguments)?, self.clone());
        if command.split_whitespace().next() == Some("sbatch") {
            return Err("A job cannot submit jobs. Run sbatch with the shell tool.".into());
        }
        Ok(Action::new(async move {
            Ok(describe(&desk.start(Request::command(&name, &command, &sbatch_options))?))
        }))
    }
}

impl Drop for Clerk {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
