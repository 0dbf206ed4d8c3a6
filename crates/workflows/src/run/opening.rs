//! Takes the workspace, and finds or begins the run.

use std::collections::BTreeSet;

use emelex_jobs::{Jobs, LOG_FOLDER};
use emelex_sandbox::{Access, Folder, Mode};

use super::Run;
use crate::desk::Desk;
use crate::lease::Lease;
use crate::memory::{self, Memory};
use crate::packages::{Packages, Routing};
use crate::{
    Assistant, Error, Event, Kind, Repository, Result, Site, Stage, Workflow, digest, prompts,
};

impl<'a> Run<'a> {
    pub fn open(workflow: &'a Workflow, assistant: &'a mut Assistant) -> Result<Self> {
        let (workspace, kind) = (&workflow.workspace, workflow.kind);
        let mut site = Site::open(&workflow.confinement, &workspace.path, &workspace.home)?;
        site.probe()?;
        let repository = Repository::open(&site.sandbox, workflow.init_git)?;
        let lease = Lease::take(repository.git_folder())?;
        repository.vouch(&workspace.records()?)?;
        repository.show_in(&mut site.sandbox);

        let request_digest = digest::of(&workflow.source.text);
        let earlier = workspace.find_run(kind, &request_digest)?;
        let earlier =
            earlier.filter(|run| !workflow.restart && (kind.has_plan() || !run.is_finished));
        if workflow.stage == Stage::ReportOnly
            && earlier.as_ref().is_none_or(|run| run.plan.is_none())
        {
            return Err(Error::NothingToReport);
        }
        let is_resumed = earlier.is_some();
        let mut state = earlier.unwrap_or_else(|| workspace.new_run(kind, request_digest));
        assistant.has_answered |= state.has_answered;

        let packages = Packages::new(&workspace.home);
        let kept = state.package.as_deref().filter(|id| packages.get(id).is_ok());
        let routing = Routing { pinned: workflow.package.as_deref().or(kept), current: None };
        let mut choice = packages.route(&workflow.source.text, &routing)?;
        if workflow.second_opinion && routing.pinned.is_none() {
            let model = assistant.model(&site)?;
            choice = assistant.block_on(packages.review(
                choice,
                &workflow.source.text,
                &*model,
                &assistant.cancel,
            ))??;
        }
        state.package = choice.as_ref().map(|choice| choice.package.id.clone());
        packages.show_in(&mut site);

        let files = Folder::open(&workspace.path)?;
        let folder = workspace.path.join(state.folder());
        if kind.has_plan() {
            files.dir().create_dir_all(format!("{}/summaries", state.folder()))?;
            site.sandbox.set(&folder, Access::ReadOnly);
            site.sandbox.set(&folder.join("summaries"), site.sandbox.access(&workspace.path));
        }
        let jobs = Jobs::own(&workspace.journal(), site.sandbox.clone(), workflow.profile.clone())?;
        let others =
            jobs.all().iter().filter(|job| job.is_live() && job.owner.run != state.name()).count();
        let store = Folder::create(&workspace.records()?.path().join(state.name()))?;
        let folder = if kind.has_plan() { folder } else { store.path().into() };
        assistant.report(Event::RunStarted { kind, id: state.id.clone(), folder, is_resumed });
        if others > 0 {
            assistant.report(Event::warning(format!(
                "{others} jobs of earlier runs may still be live; see `emelex jobs list`"
            )));
        }
        if let Some(choice) = &choice {
            assistant.report(Event::PackageChosen {
                package: choice.package.id.clone(),
                reason: choice.reason.clone(),
            });
        }

        let (desk, clerk) =
            Desk::open(jobs, workflow.profile.is_some(), &site, assistant.observer.clone())?;
        let package = choice.map(|choice| choice.package);
        let (left_out, package_note) = (BTreeSet::new(), None);
        let mut run = Self {
            workflow,
            assistant,
            state,
            repository,
            package,
            files,
            store,
            package_note,
            left_out,
            desk,
            _clerk: clerk,
            site,
            _lease: lease,
        };
        run.prepare_workspace()?;
        Ok(run)
    }

    fn prepare_workspace(&mut self) -> Result<()> {
        if self.site.sandbox.mode() == Mode::ReadOnly {
            self.package_note = self.package.as_ref().map(|package| package.note(&package.tree));
            return self.save();
        }
        self.save_users_work()?;
        self.save()?;
        self.package_note =
            self.package.as_ref().map(|package| package.overlay(&self.files)).transpose()?;
        memory::sync_instructions(&self.files, self.package_note.as_deref())?;
        let mut memory = Memory::read(&self.files)?;
        if !self.state.is_prepared {
            if self.workflow.kind.has_plan() {
                if self.files.text(memory::FILE)?.is_some() {
                    self.files.write(
                        format!("{}/logs/memory_before.md", self.state.folder()),
                        memory.text(),
                    )?;
                }
                memory.reset_short_term();
            }
            if self.workflow.kind != Kind::Exec || memory.section(memory::PROGRESS).is_empty() {
                memory.set_request(&prompts::head(&self.workflow.source.text, 1500));
            }
            self.state.earlier_results = memory.bullets(memory::KEY_RESULTS);
        }
        memory.write(&self.files)?;
        self.state.is_prepared = true;
        self.save()
    }

    fn save_users_work(&mut self) -> Result<()> {
        let reference = format!(
            "refs/emelex/{}/{}",
            self.state.name(),
            jiff::Timestamp::now().as_millisecond()
        );
        let (mut changed, saved) = self.repository.save_work(&reference)?;
        self.left_out.extend(saved.left_out.iter().cloned());
        if saved.commit.is_some() || !saved.left_out.is_empty() {
            self.assistant.report(Event::WorkSaved {
                reference: saved.commit.map(|_| reference),
                left_out: saved.left_out,
            });
        }
        let ours = [memory::FILE, LOG_FOLDER, &self.state.folder()]
            .map(|path| self.repository.name_of(path));
        changed
            .retain(|path| !ours.iter().any(|ours| std::path::Path::new(path).starts_with(ours)));
        self.state.users_files.get_or_insert(changed);
        Ok(())
    }
}
