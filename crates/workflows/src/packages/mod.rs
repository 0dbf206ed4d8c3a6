//! Packages: the source trees of scientific codes, with skills that tell an agent how to use them.

mod compile;
mod install;
mod routing;
mod skills;

use std::fs;
use std::path::{Path, PathBuf};

use emelex_jobs::json;
use emelex_sandbox::{Access, Folder};
use serde::{Deserialize, Serialize};

pub use self::compile::Compiler;
pub use self::install::DEFAULT_CHANNEL;
pub use self::routing::{Choice, Routing};
pub use self::skills::Skill;
use crate::memory::{self, Memory};
use crate::{Error, Result, Site};

/// Where the package in use appears in a workspace.
pub(crate) const LINK: &str = "projects/package";
const VERSION: u32 = 1;
const MANIFEST: &str = "package.json";
const TREE: &str = "tree";
const ACTIVE: &str = ".active";

/// The packages of one home. There may be none.
#[derive(Clone, Debug)]
pub struct Packages {
    home: PathBuf,
    folder: PathBuf,
}

/// An installed package.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Package {
    version: u32,
    /// Its name.
    pub id: String,
    /// Where it came from.
    pub origin: String,
    /// The commit, if it came from a repository.
    pub commit: Option<String>,
    /// Its skills, the index first.
    pub skills: Vec<Skill>,
    /// Where its files are.
    #[serde(skip)]
    pub tree: PathBuf,
}

impl Packages {
    /// The packages in `home`.
    pub fn new(home: &Path) -> Self {
        Self { home: home.into(), folder: home.join("packages") }
    }

    /// All of them, by name.
    pub fn list(&self) -> Result<Vec<Package>> {
        let names = Folder::open(&self.folder).map(|folder| folder.names(".")).unwrap_or_default();
        names
            .iter()
            .filter(|name| self.folder.join(name).join(MANIFEST).exists() && check_id(name).is_ok())
            .map(|id| self.get(id))
            .collect()
    }

    /// The one with this name.
    pub fn get(&self, id: &str) -> Result<Package> {
        let missing = || {
            Error::Package(format!(
                "the package `{id}` is not installed; `emelex packages list` shows what is"
            ))
        };
        let folder = Folder::open(&self.folder.join(check_id(id)?)).map_err(|_| missing())?;
        let package: Package = json::load(&folder, MANIFEST, VERSION)?.ok_or_else(missing)?;
        Ok(Package { tree: folder.path().join(TREE), ..package })
    }

    /// The package for requests that point to no other.
    pub fn active(&self) -> Option<String> {
        fs::read_to_string(self.folder.join(ACTIVE)).ok().filter(|id| self.get(id).is_ok())
    }

    /// Sets or clears [`Self::active`].
    pub fn activate(&self, id: Option<&str>) -> Result<()> {
        let id = id.map(|id| self.get(id)).transpose()?.map(|package| package.id);
        Ok(Folder::create(&self.folder)?.write(ACTIVE, id.unwrap_or_default())?)
    }

    /// Deletes a package.
    pub fn remove(&self, id: &str) -> Result<()> {
        let id = self.get(id)?.id;
        Ok(fs::rename(self.folder.join(id), self.staging()?.path().join("old"))?)
    }

    /// Lets the agent at `site` read them.
    pub fn show_in(&self, site: &mut Site) {
        site.sandbox.set(&self.folder, Access::ReadOnly);
    }

    /// Whether a path without links lies in one of them.
    pub fn hold(&self, path: &Path) -> bool {
        self.folder.canonicalize().is_ok_and(|folder| path.starts_with(folder))
    }

    fn staging(&self) -> Result<tempfile::TempDir> {
        Ok(tempfile::TempDir::with_prefix_in(".staging-", Folder::create(&self.folder)?.path())?)
    }

    /// Makes the tree in `staging` the package `id`, in place of any other.
    fn publish(
        &self,
        staging: &Path,
        id: &str,
        origin: String,
        commit: Option<String>,
    ) -> Result<Package> {
        let (tree, new) = (staging.join(TREE), staging.join("new"));
        let skills = skills::read(&Folder::open(&tree)?)
            .map_err(|problem| Error::Package(format!("{origin}: {problem}")))?;
        install::make_read_only(&tree)?;
        let package = Package {
            version: VERSION,
            id: id.into(),
            origin,
            commit,
            skills,
            tree: PathBuf::new(),
        };
        Folder::create(&new)?.write(MANIFEST, json::text(&package)?)?;
        fs::rename(tree, new.join(TREE))?;
        let (place, old) = (self.folder.join(id), staging.join("old"));
        if place.exists() {
            fs::rename(&place, &old)?;
        }
        fs::rename(new, &place).inspect_err(|_| drop(fs::rename(old, &place)))?;
        self.get(id)
    }
}

impl Package {
    /// Brings the package and the project's memory into a chat's workspace, if that may be changed.
    /// Gives what to tell the agent.
    pub fn bring_into(&self, workspace: Option<&Path>) -> Result<String> {
        let Some(workspace) = workspace else { return Ok(self.note(&self.tree)) };
        let workspace = Folder::open(workspace)?;
        Memory::read(&workspace)?.write(&workspace)?;
        Ok(format!("{} Keep lasting notes in {}.", self.overlay(&workspace)?, memory::FILE))
    }

    /// Links the package into the workspace, unless something of the user's has that name.
    pub(crate) fn overlay(&self, workspace: &Folder) -> Result<String> {
        let dir = workspace.dir();
        let is_ours = |target: PathBuf| {
            target.ends_with(TREE)
                && target.ancestors().nth(2).is_some_and(|it| it.ends_with("packages"))
        };
        if dir.read_link_contents(LINK).is_ok_and(is_ours) {
            dir.remove_file(LINK)?;
        }
        dir.create_dir_all("projects")?;
        Ok(self.note(if dir.symlink_contents(&self.tree, LINK).is_ok() {
            LINK.as_ref()
        } else {
            &self.tree
        }))
    }

    pub(crate) fn note(&self, place: &Path) -> String {
        let (index, place) =
            (self.skills.first().map_or("", |skill| &skill.folder), place.display());
        format!(
            "Use the package {}, which is in {place} and read-only. Read {place}/skills/{index}/SKILL.md first; \
            its paths start at {place}.",
            self.id
        )
    }

    /// Its skills in a few lines.
    pub(crate) fn overview(&self) -> String {
        let skills: Vec<_> = self
            .skills
            .iter()
            .take(20)
            .map(|it| crate::prompts::head(&it.description, 200))
            .collect();
        crate::prompts::list(&format!("The package {} is to be used", self.id), &skills)
    }
}

/// Adds the headings that a project's memory lacks, if it has one. Gives what to tell the agent.
pub fn upgrade_memory(workspace: &Path) -> Result<Option<String>> {
    let workspace = Folder::open(workspace)?;
    // Another project may use this name for something else.
    let is_ours = workspace
        .text(memory::FILE)
        .is_ok_and(|text| text.is_some_and(|it| it.contains("-Term Memory")));
    if is_ours {
        Memory::read(&workspace)?.write(&workspace)?;
    }
    Ok(is_ours.then(|| format!("Notes from earlier work are in {}.", memory::FILE)))
}

/// The lowercase form of an id, if it can name a folder.
fn check_id(id: &str) -> Result<String> {
    let is_plain = |char: char| char.is_ascii_alphanumeric() || "._-".contains(char);
    if id.len() <= 64
        && id.starts_with(|char: char| char.is_ascii_alphanumeric())
        && id.chars().all(is_plain)
    {
        return Ok(id.to_ascii_lowercase());
    }
    Err(Error::Package(format!(
        "`{id}` cannot name a package; choose an id of up to 64 letters, digits, `.`, `_` and `-`"
    )))
}
