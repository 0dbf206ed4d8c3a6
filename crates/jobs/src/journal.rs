//! The jobs of one workspace.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Child;
use std::time::Duration;

use emelex_sandbox::process::Identity;
use emelex_sandbox::{Folder, Sandbox};
use jiff::Timestamp;

use crate::job::{Batch, Runner, VERSION};
use crate::slurm::{self, Scheduler, Watch};
use crate::wrapper::Files;
use crate::{Error, Job, JobId, LOG_FOLDER, Outcome, Owner, Profile, Request, Result, State};
use crate::{json, limits, local};

/// How often to call [`Jobs::poll`]. It asks the scheduler far less often.
pub const TICK: Duration = Duration::from_millis(50);
const POLLS_PER_SEARCH: u64 = 10;
const RECORD: &str = "job.json";
/// Left by whoever cancels a job, who may not own the journal.
const CANCELLED: &str = "cancelled";

/// A journal of jobs.
#[derive(Debug)]
pub struct Jobs {
    folder: Folder,
    sandbox: Sandbox,
    profile: Option<Profile>,
    is_owner: bool,
    jobs: Vec<Job>,
    /// Jobs from before this was opened, each of which answers one repetition of its request.
    inherited: BTreeSet<JobId>,
    children: Vec<Child>,
    watch: Watch,
    is_in_outage: bool,
    polls: u64,
}

/// The answer to a request.
#[derive(Clone, Debug)]
pub struct Started {
    /// The job.
    pub job: Job,
    /// Whether the same request had started it already.
    pub is_repeat: bool,
}

/// What a poll found.
#[derive(Clone, Debug)]
pub enum Notice {
    /// A job's state changed.
    Changed(Box<Job>),
    /// The scheduler stopped answering. Jobs keep their states meanwhile.
    Outage(String),
}

impl Jobs {
    /// Opens a journal to start and follow jobs. The caller makes sure that nobody else does.
    pub fn own(folder: &Path, sandbox: Sandbox, profile: Option<Profile>) -> Result<Self> {
        if profile.is_some() && sandbox.find_program("sbatch").is_none() {
            return Err(Error::NoSlurm("sbatch"));
        }
        Ok(Self { profile, is_owner: true, ..Self::observe(folder, sandbox)? })
    }

    /// Opens a journal to look at and cancel jobs. It records nothing, and starts nothing.
    pub fn observe(folder: &Path, sandbox: Sandbox) -> Result<Self> {
        let folder = Folder::create(folder)?;
        let mut jobs: Vec<Job> = Vec::new();
        for name in folder.names(".").iter().filter(|name| name.starts_with('j')) {
            jobs.extend(json::load(&folder, &format!("{name}/{RECORD}"), VERSION)?);
        }
        jobs.sort_by_key(|job| job.id);
        let inherited = jobs.iter().map(|job| job.id).collect();
        let (profile, children, watch) = (None, Vec::new(), Watch::default());
        Ok(Self {
            folder,
            sandbox,
            profile,
            is_owner: false,
            jobs,
            inherited,
            children,
            watch,
            is_in_outage: false,
            polls: 0,
        })
    }

    /// Every job, oldest first.
    pub fn all(&self) -> &[Job] {
        &self.jobs
    }

    /// The newest job with this id, SLURM id or pid.
    pub fn find(&self, name: &str) -> Result<&Job> {
        let number = name.parse::<u64>().ok();
        let is_named = |job: &&Job| {
            job.id.to_string() == name
                || number.is_some() && number == job.slurm_id().or(job.pid().map(Into::into))
        };
        self.jobs.iter().rfind(is_named).ok_or_else(|| Error::Unknown(name.into()))
    }

    /// Journals a job and starts it. A request that repeats a live job's, or that of a job which the
    /// same turn started before an interruption, gets that job instead.
    pub fn start(&mut self, owner: &Owner, mut request: Request) -> Result<Started> {
        let is_confined = limits::apply(&mut request, self.profile.as_ref(), &self.sandbox)?;
        let is_same = |job: &&Job| {
            let is_replay = job.owner == *owner && self.inherited.contains(&job.id);
            (job.owner.run == owner.run && job.owner.task == owner.task)
                && job.request.as_ref() == Some(&request)
                && (job.is_live() || is_replay && job.outcome.state != State::Rejected)
        };
        if let Some(job) = self.jobs.iter().find(is_same).cloned() {
            self.inherited.remove(&job.id);
            return Ok(Started { job, is_repeat: true });
        }
        let runner = match self.profile {
            None => Runner::Local { processes: Vec::new() },
            Some(_) => Runner::Slurm(Batch {
                tag: format!("{}.{:012x}", request.name, fastrand::u64(..1 << 48)),
                indices: request.options.indices(),
                ..Batch::default()
            }),
        };
        let mut job =
            Job { request: Some(request.clone()), is_confined, ..self.new_job(owner, runner) };
        limits::admit(&job, &self.jobs, self.profile.as_ref()).map_err(Error::Refused)?;
        Folder::open(self.sandbox.workspace())?.dir().create_dir_all(LOG_FOLDER)?;
        Files::new(&self.folder, job.id).write(
            &job,
            &request,
            &self.sandbox,
            self.profile.as_ref(),
        )?;
        save(&self.folder, &job)?;
        self.launch(&mut job);
        self.record(job.clone())?;
        if job.outcome.state == State::Rejected {
            return Err(Error::Refused(job.outcome.detail));
        }
        Ok(Started { job, is_repeat: false })
    }

    /// Says that a turn broke off and is about to be taken again, as after reopening the journal.
    pub fn expect_replay(&mut self) {
        self.inherited = self.jobs.iter().map(|job| job.id).collect();
    }

    /// Follows a SLURM job, or one task of an array, that something else submitted.
    pub fn follow_batch(&mut self, owner: &Owner, id: u64, index: Option<u32>) -> Result<Job> {
        self.sandbox.find_program("squeue").ok_or(Error::NoSlurm("squeue"))?;
        let batch =
            Batch { id: Some(id), indices: index.into_iter().collect(), ..Batch::default() };
        self.watch.hurry();
        self.follow(owner, Runner::Slurm(batch), State::Queued)
    }

    /// Follows a process that something else started, with all that it starts.
    pub fn follow_process(&mut self, owner: &Owner, pid: u32) -> Result<Job> {
        let tree = Identity::tree(Identity::of(pid).as_slice());
        if tree.is_empty() || tree.iter().any(|process| process.pid == std::process::id()) {
            return Err(Error::Unknown(pid.to_string()));
        }
        self.follow(owner, Runner::Local { processes: tree }, State::Running)
    }

    /// Looks at the live jobs.
    pub fn poll(&mut self) -> Result<Vec<Notice>> {
        self.children.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
        let live = || self.jobs.iter().filter(|job| job.is_live());
        let tasks = live().filter(|job| job.is_batch()).map(limits::slots).sum();
        let is_due = tasks > 0 && self.watch.is_due(&self.folder, tasks);
        let (mut batches, mut locals): (Vec<_>, Vec<_>) =
            live().filter(|job| is_due || !job.is_batch()).cloned().partition(Job::is_batch);
        let mut notices = Vec::new();
        let may_search = self.polls.is_multiple_of(POLLS_PER_SEARCH);
        self.polls += 1;
        let never_ran =
            |job: &mut Job| local::poll(job, &self.folder, may_search).then_some(job.id);
        let mut unsent: Vec<_> = locals.iter_mut().filter_map(never_ran).collect();
        if is_due {
            let answer = self.watch.poll(&mut batches, &Scheduler(&self.sandbox), &self.folder);
            let was_in_outage = std::mem::replace(&mut self.is_in_outage, answer.is_err());
            match answer {
                Ok(more) => unsent.extend(more),
                Err(error) if !was_in_outage => notices.push(Notice::Outage(error.to_string())),
                Err(_) => {}
            }
        }
        for mut job in locals.into_iter().chain(batches) {
            let is_unsent = unsent.contains(&job.id);
            let has_failed = !job.is_live() && job.outcome.state != State::Completed;
            if (is_unsent || has_failed)
                && Files::new(&self.folder, job.id).path(CANCELLED).exists()
            {
                job.outcome = State::Cancelled.into();
            } else if is_unsent && self.is_owner {
                self.launch(&mut job);
            }
            notices.extend(self.record(job)?.map(|job| Notice::Changed(Box::new(job))));
        }
        Ok(notices)
    }

    /// Stops a job. The next polls record its end.
    pub fn cancel(&mut self, id: JobId) -> Result<()> {
        let job = self.find(&id.to_string())?;
        let mark = || self.folder.write(Files::new(&self.folder, id).name(CANCELLED), "");
        match &job.runner {
            _ if !job.is_live() => {}
            Runner::Local { processes } => {
                if let Some(away) = processes.iter().find(|process| process.is_alive().is_none()) {
                    return Err(Error::OtherHost(away.host.clone()));
                }
                mark()?;
                processes.iter().for_each(Identity::end);
            }
            Runner::Slurm(batch) => {
                Scheduler(&self.sandbox).cancel(&match (batch.id, &batch.indices[..]) {
                    (Some(id), [index]) => format!("{id}_{index}"),
                    (Some(id), _) => id.to_string(),
                    (None, _) => format!("--name={}", batch.tag),
                })?;
                mark()?;
            }
        }
        self.watch.hurry();
        Ok(())
    }

    /// The end of a job's log, then of its errors, then of what the scheduler and the sandbox said.
    pub fn log_tail(&self, job: &Job, lines: usize, bytes: u64) -> String {
        let logs = job.log().into_iter().chain(job.error_log());
        let logs = logs.filter_map(|path| self.sandbox.locate(path.as_ref()).ok());
        let index = job.telling_index().map(|index| format!("_{index}")).unwrap_or_default();
        let ours = Files::new(&self.folder, job.id).name(&format!("wrapper{index}.log"));
        let tails = logs.chain([(self.folder.clone(), ours.into())]);
        let tails = tails.map(|(folder, name)| folder.tail(name, lines, bytes));
        tails.filter(|tail| !tail.is_empty()).collect::<Vec<_>>().join("\n")
    }

    /// A job's log, once it has one.
    pub fn open_log(&self, job: &Job) -> Option<std::fs::File> {
        let (folder, name) = self.sandbox.locate(job.log()?.as_ref()).ok()?;
        folder.file(name).ok()
    }

    fn new_job(&self, owner: &Owner, runner: Runner) -> Job {
        Job {
            version: VERSION,
            id: JobId(self.jobs.last().map_or(1, |last| last.id.0 + 1)),
            owner: owner.clone(),
            request: None,
            outcome: State::Starting.into(),
            created: Timestamp::now(),
            ended: None,
            is_confined: false,
            runner,
        }
    }

    fn follow(&mut self, owner: &Owner, runner: Runner, state: State) -> Result<Job> {
        let job = Job { outcome: state.into(), ..self.new_job(owner, runner) };
        self.record(job.clone())?;
        Ok(job)
    }

    fn launch(&mut self, job: &mut Job) {
        let launched = if job.is_batch() {
            self.watch.hurry();
            slurm::submit(job, &Scheduler(&self.sandbox), &self.folder)
        } else {
            let child =
                local::start(job, &self.sandbox, &self.folder, |job| save(&self.folder, job));
            child.map(|child| self.children.push(child))
        };
        if let Err(error) = launched {
            job.outcome = Outcome::from(State::Rejected).with_detail(error.to_string());
        }
    }

    /// Keeps a job's new record, and gives it back if its state has changed.
    fn record(&mut self, mut job: Job) -> Result<Option<Job>> {
        let place = self.jobs.binary_search_by_key(&job.id, |job| job.id);
        let old = place.ok().map(|at| &self.jobs[at]);
        if old == Some(&job) {
            return Ok(None);
        }
        job.ended = (!job.is_live()).then(Timestamp::now);
        let changed =
            old.is_none_or(|old| old.outcome.state != job.outcome.state).then(|| job.clone());
        // Why a job is still queued changes often, and is not worth a write to the disk.
        let is_news = changed.is_some() || old.is_some_and(|old| old.runner != job.runner);
        if self.is_owner && is_news {
            save(&self.folder, &job)?;
        }
        match place {
            Ok(at) => self.jobs[at] = job,
            Err(at) => self.jobs.insert(at, job),
        }
        Ok(changed)
    }
}

fn save(journal: &Folder, job: &Job) -> Result<()> {
    Ok(journal.write(Files::new(journal, job.id).name(RECORD), json::text(job)?)?)
}
