//! What the agent is told. It is short, since a processor pays seconds for every thousand tokens.

use crate::{Kind, Task, Workflow, memory};

/// The same for every turn of a run, so that a local model reads it once.
pub fn instructions(workflow: &Workflow, is_external: bool, package_note: Option<&str>) -> String {
    let start = if is_external { "the command `start_job NAME 'COMMAND'`" } else { "start_job" };
    let mut lines = vec![format!(
        "Nobody is there to answer questions. Start any command that takes over a few minutes with {start}, \
        then end your turn: you are told how it ended."
    )];
    if let Some(profile) = &workflow.profile {
        lines.push(format!(
            "Simulations must run as jobs, which go to SLURM: partition {}, defaults `{}`. sbatch works too. \
            On one node use mpirun, not srun. {}",
            profile.slurm_default_partition, profile.slurm_defaults, profile.slurm_resource_policy
        ));
    }
    lines.extend(package_note.map(Into::into));
    if workflow.kind != Kind::Exec {
        lines.push(format!(
            "Each turn starts afresh; keep notes for later turns in {}. When the task is complete, end your \
            answer with the line <promise>DONE</promise>. If it cannot be done, say why and end with the line \
            <promise>BLOCKED</promise>.",
            memory::FILE
        ));
    }
    lines.join("\n")
}

/// A task of a plan, whose run lives in `folder`.
pub fn planned_task(task: &Task, assumptions: &[String], folder: &str) -> String {
    let mut parts = vec![
        format!("# Task {}: {}", task.id, task.title),
        task.objective.clone(),
        task.prompt_markdown.clone(),
    ];
    parts.extend([
        list("Figures of the source", &task.figure_targets),
        list("Simulate", &task.simulation_requirements),
        list("Parameters", &task.parameter_constraints),
        list("Plot", &task.plot_requirements),
        list("It is accepted when", &task.acceptance_checks),
        list("The plan assumes", assumptions),
    ]);
    parts.push(format!(
        "The whole request is in {folder}/source.md. Use relative paths. Before you finish:\n\
        - Write summary.md in {folder}/summaries/{id}/, and there also run_postprocess.sh and run_plot.sh, which \
        redo your analysis and plots from the workspace's root. They will be run. If you simulated without a \
        job, write run_simulation.sh too.\n\
        - Add each result under `{heading}` in {file}, as `- id | metric | value | conditions | evidence file`.",
        id = task.id,
        heading = memory::KEY_RESULTS,
        file = memory::FILE,
    ));
    paragraphs(parts)
}

pub fn planner(kind: Kind, context: &str) -> String {
    let goal = match kind {
        Kind::Research => {
            "Plan the simulations that would test this idea: a baseline first, then the new work, then its convergence"
        }
        _ => {
            "Plan how to reproduce the results that the request asks for, with the source's own methods and parameters"
        }
    };
    format!(
        "{context}\n\n{goal}. Use as few tasks as will do; an agent with a shell carries out each. \
        `depends_on` lists the ids of the tasks whose files a task needs. `checks` are quick shell commands, run \
        from the workspace's root, that fail until the task's output files hold the right values; name those \
        files in the task. List what the source leaves open under `assumptions`. Answer with the plan as JSON."
    )
}

pub fn auditor(context: &str, plan: &str) -> String {
    format!(
        "{context}\n\n<plan>\n{plan}\n</plan>\n\nAudit this plan against the request. Mend missing results, \
        parameters that differ from the source, missing dependencies, and checks that would pass without the \
        work. Keep what is right. Answer with the whole corrected plan as JSON."
    )
}

pub fn confirmation(task: &str, last_answer: &str) -> String {
    format!(
        "Your task was:\n{task}\n\nYou then said:\n{last_answer}\n\nAll of the task's checks pass now. Is the task complete?"
    )
}

pub fn notes_on(part: &str) -> String {
    format!(
        "<part_of_a_paper>\n{part}\n</part_of_a_paper>\n\nNote briefly what someone needs from this part to \
        redo the work: models, methods, exact parameters, and what each figure shows."
    )
}

pub fn reporter(record: &str) -> String {
    format!(
        "<record>\n{record}\n</record>\n\nFrom this record alone, write the discussion for a scientific report \
        in Markdown: the methods, the findings, how they compare with what was asked, and their limits. Say \
        what failed or went unchecked. Answer with the text only."
    )
}

pub fn report_auditor(record: &str, draft: &str) -> String {
    format!(
        "<record>\n{record}\n</record>\n\n<draft>\n{draft}\n</draft>\n\nAudit the draft against the record. \
        Remove or correct every number and claim that the record does not support, and add any failure that it \
        leaves out. Answer with the whole corrected text only."
    )
}

pub fn list(title: &str, items: &[String]) -> String {
    let bullets: String = items.iter().map(|item| format!("\n- {item}")).collect();
    if items.is_empty() { bullets } else { format!("{title}:{bullets}") }
}

pub fn paragraphs(parts: impl IntoIterator<Item = String>) -> String {
    let parts: Vec<_> = parts.into_iter().filter(|part| !part.trim().is_empty()).collect();
    parts.iter().map(|part| part.trim()).collect::<Vec<_>>().join("\n\n")
}

/// At most the first `bytes` of a text.
pub fn head(text: &str, bytes: usize) -> String {
    let kept = &text[..text.floor_char_boundary(bytes)];
    if kept.len() < text.len() { format!("{kept} […]") } else { text.into() }
}

/// At most the last `bytes` of a text.
pub fn tail(text: &str, bytes: usize) -> String {
    let kept = &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..];
    if kept.len() < text.len() { format!("[…] {kept}") } else { text.into() }
}
