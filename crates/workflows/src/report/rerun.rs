//! The scripts that redo a run without Emelex.

use emelex_jobs::{Job, State, quote};
use emelex_sandbox::Folder;

use crate::run::{FINAL_TASK, Run};
use crate::state::RunState;
use crate::{Result, Status, Task};

const MARK: &str = "# Written by Emelex, which writes it again with each report.";

#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    Simulation,
    Postprocess,
    Plot,
}

impl Step {
    pub const ALL: [Self; 3] = [Self::Simulation, Self::Postprocess, Self::Plot];

    /// The step's script for a task, from the workspace.
    pub fn path(self, run: &RunState, task: &str) -> String {
        let name = ["run_simulation.sh", "run_postprocess.sh", "run_plot.sh"][self as usize];
        format!("{}/summaries/{task}/{name}", run.folder())
    }
}

/// Whether the agent has written the script at `path`.
pub fn is_agents(workspace: &Folder, path: &str) -> bool {
    workspace.text(path).is_ok_and(|text| text.is_some_and(|text| !text.contains(MARK)))
}

/// Writes the scripts, and gives what the report must say about them.
pub fn write(run: &Run) -> Result<Vec<String>> {
    let tasks = run.tasks();
    let done: Vec<_> = tasks
        .iter()
        .filter(|it| it.id != FINAL_TASK && run.state.status(&it.id) == Status::Done)
        .collect();
    let mut caveats = Vec::new();
    for task in &done {
        let jobs = successful_jobs(run, task);
        let mut texts: Vec<_> =
            jobs.iter().filter_map(|job| Some(job.request.as_ref()?.script.clone())).collect();
        for step in Step::ALL {
            let path = step.path(&run.state, &task.id);
            if is_agents(&run.files, &path) {
                let text = run.files.text(&path)?.unwrap_or_default();
                run.files.write_script(&path, &text)?;
                texts.push(text);
                caveats.extend((step == Step::Simulation).then(|| {
                    format!(
                        "The agent wrote the simulation script of {}, which has not been run.",
                        task.id
                    )
                }));
            } else if step == Step::Simulation && !jobs.is_empty() {
                run.files.write_script(&path, script(5, &simulation(run, task, &jobs)?))?;
            } else {
                run.files
                    .write_script(&path, script(5, "# The task recorded nothing for this step."))?;
            }
        }
        if texts.is_empty() {
            caveats
                .push(format!("Task {} left no job and no script, so it is not redone.", task.id));
        } else if texts.iter().any(|text| text.contains(&*run.files.path().to_string_lossy())) {
            caveats.push(format!("The scripts of {} name this workspace by its absolute path; change that in a copy.", task.id));
        }
    }
    let uncommitted: Vec<_> = run.state.users_files.iter().flatten().map(String::as_str).collect();
    if !uncommitted.is_empty() {
        let names = crate::prompts::head(&uncommitted.join(", "), 500);
        caveats.push(format!(
            "A clone lacks your uncommitted work, which the scripts may need: {names}."
        ));
    }
    let stages: [(_, &[Step]); 4] = [
        ("00_run_all.sh", &Step::ALL),
        ("01_run_simulations.sh", &[Step::Simulation]),
        ("02_run_postprocess.sh", &[Step::Postprocess]),
        ("03_run_plots.sh", &[Step::Plot]),
    ];
    for (name, steps) in stages {
        let paths =
            done.iter().flat_map(|task| steps.iter().map(|step| step.path(&run.state, &task.id)));
        let lines: Vec<_> = paths.map(|path| format!("bash -e {}", quote(path))).collect();
        run.files
            .write_script(format!("{}/{name}", run.state.folder()), script(3, &lines.join("\n")))?;
    }
    Ok(caveats)
}

/// Of jobs that asked for the same, the last.
fn successful_jobs(run: &Run, task: &Task) -> Vec<Job> {
    let jobs = run.jobs(|job| {
        job.owner.task == task.id && job.request.is_some() && job.outcome.state == State::Completed
    });
    let is_last =
        |job: &&Job| !jobs.iter().any(|later| later.id > job.id && later.request == job.request);
    jobs.iter().filter(is_last).cloned().collect()
}

fn simulation(run: &Run, task: &Task, jobs: &[Job]) -> Result<String> {
    let mut lines = vec!["root=$PWD".to_owned()];
    if jobs.iter().any(Job::is_batch) {
        let setup = run
            .workflow
            .profile
            .iter()
            .flat_map(|profile| &profile.setup)
            .map(|line| format!("{line}\n"));
        lines.push(format!(
            "use_slurm=\nif [ -z \"${{EMELEX_LOCAL-}}\" ] && command -v sbatch >/dev/null; then\nuse_slurm=yes\n{}fi",
            setup.collect::<String>()
        ));
    }
    for (job, request) in jobs.iter().filter_map(|job| Some((job, job.request.as_ref()?))) {
        let path = format!(
            "{}/summaries/{}/jobs/{}-{}.sh",
            run.state.folder(),
            task.id,
            job.id,
            request.name
        );
        run.files.write_script(&path, &request.script)?;
        lines.extend(job.rerun(&path));
    }
    Ok(lines.join("\n\n"))
}

/// A script that lies `depth` folders beneath the workspace, and works from there.
fn script(depth: usize, body: &str) -> String {
    format!(
        "#!/usr/bin/env bash\n{MARK}\nset -e\ncd \"$(dirname \"$0\"){}\"\n\n{body}\n",
        "/..".repeat(depth)
    )
}
