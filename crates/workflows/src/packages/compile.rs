//! Writes a package's skills: a draft from its documents, which an agent then improves.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use emelex_sandbox::{Access, Folder};
use walkdir::WalkDir;

use super::install::copy_tree;
use super::{Package, Packages, TREE, check_id, skills};
use crate::memory::{self, Memory};
use crate::{Assistant, Confinement, Error, Result, Site, prompts};

const TOPIC_FOLDERS: [&str; 7] =
    ["demo", "doc", "example", "guide", "manual", "sample", "tutorial"];
const MAX_TOPICS: usize = 40;
const MAX_FILES_PER_TOPIC: usize = 60;
const ATTEMPTS: usize = 2;
const INSTRUCTIONS: &str = "This workspace is a scientific code. You may change only its `skills` folder. Each \
    skills/<topic>/SKILL.md starts with front matter, between `---` lines, that has `name:` and `description:`.";
const IMPROVE: &str = "Improve the skills, so that an agent that has never seen this code can run it correctly. Read \
    the files that each skill lists, and add the steps, a minimal working input, the units and the usual mistakes. \
    Make each description name the methods and systems that the skill covers. State only what the files support.";

/// Makes and revises packages.
pub struct Compiler<'a> {
    /// Where they are kept.
    pub packages: &'a Packages,
    /// The sandbox for the agent.
    pub confinement: &'a Confinement,
    /// Who improves the skills. Without one, they stay lists of the code's documents.
    pub assistant: Option<&'a mut Assistant>,
}

impl Compiler<'_> {
    /// Installs a copy of the source tree at `path`, with skills. The tree itself is not changed.
    pub fn compile(&mut self, id: &str, path: &Path, may_replace: bool) -> Result<Package> {
        let (id, source) = (check_id(id)?, Folder::open(path)?);
        if !may_replace && self.packages.get(&id).is_ok() {
            return Err(Error::Package(format!(
                "the package `{id}` is installed already; recompile it, or pass --force to replace it"
            )));
        }
        self.revise(&id, source.path(), source.path().display().to_string(), None, IMPROVE)
    }

    /// Revises an installed package's skills: by the suggestions in a memory file, or else by its documents.
    pub fn recompile(&mut self, id: &str, memory: Option<&Path>) -> Result<Package> {
        let package = self.packages.get(id)?;
        let request = match memory {
            None => IMPROVE.into(),
            Some(path) => {
                let suggestions =
                    Memory::of(&crate::Source::read(path)?.text).section(memory::SKILL_UPDATES);
                if suggestions.is_empty() {
                    return Err(Error::Package(format!(
                        "{} has nothing under `{}`",
                        path.display(),
                        memory::SKILL_UPDATES
                    )));
                }
                format!(
                    "Work these lessons from real runs into the skills, where they concern this code:\n{suggestions}"
                )
            }
        };
        self.revise(&package.id, &package.tree, package.origin, package.commit, &request)
    }

    fn revise(
        &mut self,
        id: &str,
        source: &Path,
        origin: String,
        commit: Option<String>,
        request: &str,
    ) -> Result<Package> {
        let staging = self.packages.staging()?;
        copy_tree(source, &staging.path().join(TREE))?;
        let tree = Folder::open(&staging.path().join(TREE))?;
        if !tree
            .names("skills")
            .iter()
            .any(|topic| tree.dir().exists(format!("skills/{topic}/SKILL.md")))
        {
            draft(id, &tree)?;
        }
        if let Some(assistant) = &mut self.assistant {
            let mut site = Site::open(self.confinement, tree.path(), &self.packages.home)?;
            site.probe()?;
            site.sandbox.set(tree.path(), Access::ReadOnly);
            site.sandbox.set(&tree.path().join("skills"), Access::Writable);
            let mut prompt =
                format!("{request}\n\nThe skills are: {}.", tree.names("skills").join(", "));
            for _ in 0..ATTEMPTS {
                let mut failures = 0;
                while let Err(error) = assistant.turn(&site, (INSTRUCTIONS, &prompt), None, |_| ())
                {
                    assistant.back_off(error, failures)?;
                    failures += 1;
                }
                let Err(problem) = skills::read(&tree) else { break };
                prompt = format!("Mend this: {problem}");
            }
        }
        self.packages.publish(staging.path(), id, origin, commit)
    }
}

/// Writes a skill for each folder of documents or examples, and an index.
fn draft(id: &str, tree: &Folder) -> Result<()> {
    let mut topics = BTreeMap::<PathBuf, Vec<PathBuf>>::new();
    for entry in WalkDir::new(tree.path())
        .sort_by_file_name()
        .into_iter()
        .flatten()
        .filter(|it| it.file_type().is_file())
    {
        let path = entry.path().strip_prefix(tree.path()).unwrap_or(entry.path());
        let folder: PathBuf = path.parent().into_iter().flatten().take(2).collect();
        if TOPIC_FOLDERS
            .iter()
            .any(|topic| folder.to_string_lossy().to_lowercase().starts_with(topic))
        {
            let is_full = topics.len() >= MAX_TOPICS && !topics.contains_key(&folder);
            topics
                .entry(if is_full { folder.iter().take(1).collect() } else { folder })
                .or_default()
                .push(path.into());
        }
    }
    let write = |topic: &str, description: &str, body: String| {
        let description =
            serde_json::Value::from(prompts::head(description, 900).replace('"', "'"));
        tree.write(
            format!("skills/{id}-{topic}/SKILL.md"),
            format!("---\nname: {id}-{topic}\ndescription: {description}\n---\n\n{body}\n"),
        )
    };
    let mut index = Vec::new();
    for (folder, files) in topics {
        let titled: Vec<_> = files
            .iter()
            .filter_map(|path| Some((path, first_words(tree, path, 1)?)))
            .take(MAX_FILES_PER_TOPIC)
            .collect();
        if titled.is_empty() {
            continue;
        }
        let topic = folder
            .to_string_lossy()
            .to_lowercase()
            .replace(|char: char| !char.is_ascii_alphanumeric(), "-");
        let titles: Vec<_> = titled.iter().map(|(_, title)| &**title).collect();
        let lines: Vec<_> =
            titled.iter().map(|(path, title)| format!("`{}`: {title}", path.display())).collect();
        write(
            &topic,
            &format!("{}: {}", folder.display(), titles.join("; ")),
            prompts::list("Read the files that fit the task", &lines),
        )?;
        index.push(format!(
            "`skills/{id}-{topic}/SKILL.md`: {} ({} files)",
            folder.display(),
            files.len()
        ));
    }
    let readme = tree.names(".").into_iter().find(|name| name.to_lowercase().starts_with("readme"));
    let about =
        readme.as_ref().and_then(|name| first_words(tree, name.as_ref(), 5)).unwrap_or_default();
    index.extend(readme.map(|name| format!("`{name}`")));
    let body = format!(
        "{}\n\nSearch the source for whatever these leave open.",
        prompts::list("Start from", &index)
    );
    Ok(write("index", &format!("Where to start with {id}. {about}"), body)?)
}

/// The first lines of a text file that read as prose.
fn first_words(tree: &Folder, path: &Path, count: usize) -> Option<String> {
    let mut start = Vec::new();
    std::io::Read::read_to_end(&mut std::io::Read::take(tree.file(path).ok()?, 4096), &mut start)
        .ok()?;
    let text = String::from_utf8_lossy(&start);
    let lines = text
        .lines()
        .filter(|line| !line.starts_with("#!") && !line.starts_with(['<', '[', '.', '!']));
    let lines = lines
        .map(|line| line.trim_matches(|char: char| !char.is_alphanumeric()))
        .filter(|line| line.len() > 3);
    (!start.contains(&0)).then(|| {
        lines.take(count).map(|line| prompts::head(line, 160)).collect::<Vec<_>>().join(" ")
    })
}
