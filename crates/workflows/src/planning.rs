//! The planner, its auditor, and later edits to their plan.

use std::path::PathBuf;

use emelex_agent::{Message, pieces};
use emelex_jobs::json;

use crate::run::Run;
use crate::{Error, Event, Plan, Result, Status, Task, digest, prompts, source};

const SOURCE_FILE: &str = "source.md";
const ATTEMPTS: usize = 3;
const MAX_LISTED_FILES: usize = 40;

impl Run<'_> {
    pub(crate) fn plan_file(&self) -> String {
        format!("{}/plan.json", self.state.folder())
    }

    /// Makes a plan if there is none, and puts the user's edits in force.
    pub(crate) fn ensure_plan(&mut self) -> Result<()> {
        if self.state.plan.is_none() {
            let context = self.planning_context()?;
            let draft =
                self.ask_for_plan("planning", &prompts::planner(self.workflow.kind, &context))?;
            let audit = prompts::auditor(
                &context,
                &serde_json::json!({"assumptions": draft.assumptions, "tasks": draft.tasks})
                    .to_string(),
            );
            let mut plan = match self.ask_for_plan("auditing the plan", &audit) {
                Err(
                    error @ (Error::NoPlan(_)
                    | Error::Agent(emelex_agent::Error::ContextOverflow { .. })),
                ) => {
                    self.remark(format!("The plan was not audited: {error}."));
                    draft
                }
                audited => audited?,
            };
            plan.paper_source = self.workflow.source.title();
            self.state.model_checks.extend(plan.tasks.iter().flat_map(|task| task.checks.clone()));
            self.state.plan_digest = digest::of(json::text(&plan)?);
            self.state.plan = Some(plan);
            self.save()?;
        }
        if self.files.text(self.plan_file())?.is_none() {
            self.files.write(self.plan_file(), json::text(&self.state.plan)?)?;
        }
        if !self.adopt_edits()? {
            self.announce_plan();
        }
        Ok(())
    }

    /// Puts an edited `plan.json` in force, and says whether there was one. A bad file is left as it is.
    pub(crate) fn adopt_edits(&mut self) -> Result<bool> {
        let (Some(old), file) = (self.state.plan.clone(), self.plan_file()) else {
            return Ok(false);
        };
        // An editor may have moved the file aside for a moment.
        let Some(text) = self.files.text(&file)? else { return Ok(false) };
        let digest = digest::of(&text);
        if [&self.state.plan_digest, &self.state.ignored_plan_digest].contains(&&digest) {
            return Ok(false);
        }
        let new = Plan::parse(&self.files.path().join(&file), &text)?;
        let mut redone: Vec<&String> = Vec::new();
        for task in new.in_order() {
            let is_same = |old: &Task| *task == Task { title: task.title.clone(), ..old.clone() };
            if !old.tasks.iter().any(is_same)
                || task.depends_on.iter().any(|id| redone.contains(&id))
            {
                self.state.task(&task.id).reopen(Status::Pending);
                redone.push(&task.id);
            }
        }
        if !redone.is_empty() {
            let skipped = self.state.tasks.iter_mut().filter(|(id, task)| {
                task.status == Status::Skipped || *id == crate::run::FINAL_TASK
            });
            skipped.for_each(|(_, task)| task.reopen(Status::Pending));
            self.state.is_finished = false;
        }
        (self.state.plan, self.state.plan_digest) = (Some(new), digest);
        self.save()?;
        self.announce_plan();
        Ok(true)
    }

    /// After a turn of an agent that could reach `plan.json`, takes a change to it for the agent's.
    pub(crate) fn distrust_edits(&mut self) {
        let Some(text) = self.files.text(self.plan_file()).ok().flatten() else { return };
        let digest = digest::of(&text);
        if ![&self.state.plan_digest, &self.state.ignored_plan_digest].contains(&&digest) {
            self.state.ignored_plan_digest = digest;
            let tasks = Plan::parse("".as_ref(), &text).into_iter().flat_map(|plan| plan.tasks);
            let in_force: Vec<_> = self
                .state
                .plan
                .iter()
                .flat_map(|plan| &plan.tasks)
                .flat_map(|it| it.checks.clone())
                .collect();
            self.state
                .model_checks
                .extend(tasks.flat_map(|task| task.checks).filter(|it| !in_force.contains(it)));
            self.remark("plan.json changed during a turn, perhaps by the agent, so that version was not used; an edit at a pause is.");
        }
    }

    fn announce_plan(&self) {
        let tasks =
            self.state.plan.iter().flat_map(Plan::in_order).map(|task| task.id.clone()).collect();
        self.assistant
            .report(Event::PlanReady { path: self.files.path().join(self.plan_file()), tasks });
    }

    fn ask_for_plan(&mut self, stage: &str, prompt: &str) -> Result<Plan> {
        let mut objection = String::new();
        for _ in 0..ATTEMPTS {
            let answer = self.ask(stage, &format!("{prompt}{objection}"), Some(Plan::schema()))?;
            // A model that cannot be held to the schema may wrap the plan in words or a fence.
            let fenced = answer.split_once("```json").map_or(&*answer, |(_, rest)| rest);
            let braces = fenced
                .find('{')
                .zip(fenced.rfind('}'))
                .and_then(|(start, end)| fenced.get(start..=end));
            let whole = || Plan::parse("answer".as_ref(), &answer);
            match whole().or_else(|_| Plan::parse("answer".as_ref(), braces.unwrap_or(&answer))) {
                Ok(plan) => return Ok(plan),
                Err(error) => objection = format!("\n\nYour last answer was refused: {error}"),
            }
        }
        Err(Error::NoPlan(objection.rsplit("refused: ").next().unwrap_or_default().into()))
    }

    fn planning_context(&mut self) -> Result<String> {
        let mut text = self.workflow.source.text.clone();
        for id in self.workflow.source.arxiv_ids() {
            let offline = "Emelex is set to stay offline; name the paper's file instead".into();
            let server = self
                .workflow
                .arxiv
                .as_ref()
                .ok_or(Error::Source { name: format!("arXiv:{id}"), problem: offline })?;
            self.assistant.report(Event::Stage { name: format!("fetching arXiv:{id}") });
            text += &format!(
                "\n\n# arXiv:{id}\n\n{}",
                self.assistant.block_on(source::fetch_arxiv(server, &id))??
            );
        }
        self.files.write(format!("{}/{SOURCE_FILE}", self.state.folder()), format!("{text}\n"))?;
        let is_users = |path: &&PathBuf| !path.starts_with("projects") && *path != "AGENTS.md";
        let files = self.repository.files(false)?;
        let files: Vec<_> = files
            .iter()
            .filter(is_users)
            .take(MAX_LISTED_FILES)
            .map(|it| it.to_string_lossy())
            .collect();
        Ok(prompts::paragraphs([
            format!("<request>\n{}\n</request>", self.condense(text)?),
            if files.is_empty() {
                String::new()
            } else {
                format!("The workspace has: {}", files.join(", "))
            },
            self.package.iter().map(|package| package.overview()).collect(),
            self.workflow
                .profile
                .iter()
                .map(|it| format!("Jobs run on SLURM. {}", it.slurm_resource_policy))
                .collect(),
        ]))
    }

    /// Reads a text that is too long for the model in parts, and gives its notes on them.
    fn condense(&mut self, mut text: String) -> Result<String> {
        let model = self.assistant.model(&self.site)?;
        let room = model.context_tokens() * 2 / 5;
        let opening = prompts::head(&text, 500);
        while model.count_tokens(&text) > room {
            let mut notes = vec![opening.clone()];
            for part in pieces(&*model, &[Message::user(&text)], room) {
                notes.push(self.ask("reading the source", &prompts::notes_on(&part), None)?);
            }
            // Notes that are no shorter than the text are cut, so that this ends.
            text = prompts::head(&prompts::paragraphs(notes), text.len() * 2 / 3);
        }
        Ok(text)
    }
}
