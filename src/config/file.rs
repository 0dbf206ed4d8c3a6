//! One TOML file of settings. No error here quotes a line, which might hold the token.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use emelex_models::HubCredentials;
use tempfile::NamedTempFile;
use toml_edit::{DocumentMut, Item, TableLike};

use super::Config;
use crate::{Error, Result};

const MAX_BYTES: u64 = 1 << 20;
pub(super) const TOKEN: &str = "hub.token";
const CACHE_FOLDER: &str = "inference.prompt_cache_dir";
const CACHE_BYTES: &str = "inference.prompt_cache_disk_bytes";

/// What a key's value must be, in words and as a test.
type Rule = (&'static str, fn(&Item) -> bool);

const COUNT: Rule =
    ("a whole number above 0", |item| item.as_integer().is_some_and(|number| number > 0));
const NATURAL: Rule =
    ("a whole number, 0 or more", |item| item.as_integer().is_some_and(|number| number >= 0));
const SHARE: Rule = ("a number from 0 to 1", |item| is_number_up_to(item, 1.0));
const FLAG: Rule = ("true or false", Item::is_bool);
const TABLE: Rule = ("a table", Item::is_table_like);
const TEXT: Rule = ("text in quotes", Item::is_str);
const TEXTS: Rule = ("a list of texts in quotes", |item| {
    item.as_array().is_some_and(|list| list.iter().all(toml_edit::Value::is_str))
});

/// What is not one project's to decide.
const GLOBAL_KEYS: &[&str] = &[
    TOKEN,
    "hub.stall_seconds",
    CACHE_FOLDER,
    CACHE_BYTES,
    "agent.system_prompt",
    "provider",
    "memory.model",
    "memory.retention_days",
    "mcp",
    "sandbox.writable_roots",
    "packages",
];

const KEYS: &[(&str, Rule)] = &[
    ("default_model", ("a model reference in quotes", Item::is_str)),
    ("inference", TABLE),
    ("inference.max_tokens", COUNT),
    ("inference.context_tokens", COUNT),
    ("inference.temperature", ("a number from 0 to 100", |item| is_number_up_to(item, 100.0))),
    ("inference.top_p", SHARE),
    ("inference.top_k", NATURAL),
    ("inference.min_p", SHARE),
    ("inference.seed", NATURAL),
    (
        "inference.thinking",
        (r#""auto", "on" or "off""#, |item| matches!(item.as_str(), Some("auto" | "on" | "off"))),
    ),
    ("inference.speculation", FLAG),
    ("inference.prompt_cache", FLAG),
    (
        CACHE_FOLDER,
        ("a path in quotes, with no leading `~`", |item| {
            item.as_str().is_some_and(|path| !path.is_empty() && !path.starts_with('~'))
        }),
    ),
    (CACHE_BYTES, NATURAL),
    ("hub", TABLE),
    (TOKEN, ("a token in quotes", Item::is_str)),
    (
        "hub.retries",
        ("a whole number from 0 to 100", |item| {
            item.as_integer().is_some_and(|number| (0..=100).contains(&number))
        }),
    ),
    ("hub.stall_seconds", COUNT),
    (
        "hub.results",
        ("a whole number from 1 to 100", |item| {
            item.as_integer().is_some_and(|number| (1..=100).contains(&number))
        }),
    ),
    ("agent", TABLE),
    ("agent.system_prompt", TEXT),
    ("agent.max_turns", COUNT),
    ("agent.files", FLAG),
    ("agent.shell", FLAG),
    ("agent.web", FLAG),
    ("agent.shell_timeout_seconds", COUNT),
    ("provider", TABLE),
    ("provider.kind", TEXT),
    ("provider.url", TEXT),
    ("provider.model", TEXT),
    ("provider.reasoning_effort", TEXT),
    ("provider.context_tokens", COUNT),
    ("memory", TABLE),
    ("memory.model", ("a model reference in quotes", Item::is_str)),
    ("memory.recall_entries", NATURAL),
    ("memory.retention_days", COUNT),
    ("sandbox", TABLE),
    (
        "sandbox.mode",
        (r#""read-only", "workspace-write" or "danger-full-access""#, |item| {
            item.as_str().is_some_and(|mode| mode.parse::<crate::workflows::Mode>().is_ok())
        }),
    ),
    (
        "sandbox.writable_roots",
        ("a list of absolute paths in quotes", |item| {
            item.as_array().is_some_and(|list| {
                list.iter().all(|path| path.as_str().is_some_and(|it| it.starts_with('/')))
            })
        }),
    ),
    ("sandbox.network", FLAG),
    ("packages", TABLE),
    ("packages.channel", TEXT),
    ("packages.second_opinion", FLAG),
    ("mcp", TABLE),
    ("mcp.NAME", ("a table with a `command`", |item| item.get("command").is_some())),
    ("mcp.NAME.command", TEXT),
    ("mcp.NAME.args", TEXTS),
    ("mcp.NAME.pass_env", TEXTS),
];

pub(super) struct ConfigFile {
    path: PathBuf,
    document: DocumentMut,
}

impl ConfigFile {
    /// Reads and checks a file. A missing one is empty.
    pub fn read(path: PathBuf) -> Result<Self> {
        let document =
            read_text(&path).map_err(|error| error.to_string()).and_then(|text| parse(&text));
        match document {
            Ok(document) => Ok(Self { path, document }),
            Err(problem) => Err(Error::Config { path, problem }),
        }
    }

    pub fn take_credentials(&mut self) -> HubCredentials {
        let token = self
            .document
            .get_mut("hub")
            .and_then(Item::as_table_like_mut)
            .and_then(|hub| hub.remove("token"));
        HubCredentials::token(token.as_ref().and_then(Item::as_str).unwrap_or_default())
    }

    pub fn sets(&self, key: &str) -> bool {
        key.split('.').try_fold(self.document.as_item(), Item::get).is_some()
    }

    pub fn refuse_global_keys(&self) -> Result<()> {
        match GLOBAL_KEYS.iter().find(|key| self.sets(key)) {
            Some(key) => Err(self.error(format!(
                "a project file cannot hold `{key}`; move it to config.toml in the Emelex home"
            ))),
            None => Ok(()),
        }
    }

    pub fn settings(&self) -> Result<Config> {
        toml_edit::de::from_document(self.document.clone())
            .map_err(|error| self.error(error.message().into()))
    }

    /// Sets or removes `name` or `table.name`.
    pub fn set(&mut self, key: &str, value: Option<impl Into<toml_edit::Value>>) {
        let (table, name) = match key.split_once('.') {
            Some((table, name)) => (self.document[table].or_insert(toml_edit::table()), name),
            None => (self.document.as_item_mut(), key),
        };
        match value {
            Some(value) => table[name] = toml_edit::value(value),
            None => drop(table.as_table_like_mut().and_then(|table| table.remove(name))),
        }
    }

    /// Replaces the file in one step, readable by its owner alone. A link to it stays a link.
    pub fn write(&self) -> Result<()> {
        let path = fs::canonicalize(&self.path).unwrap_or_else(|_| self.path.clone());
        let folder = path.parent().unwrap_or(&path);
        emelex_models::create_private_folder(folder)?;
        let write = || -> io::Result<()> {
            let mut file = NamedTempFile::new_in(folder)?;
            file.write_all(self.document.to_string().as_bytes())?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            Ok(())
        };
        write().map_err(|error| self.error(error.to_string()))
    }

    fn error(&self, problem: String) -> Error {
        Error::Config { path: self.path.clone(), problem }
    }
}

fn read_text(path: &Path) -> io::Result<String> {
    match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        Ok(found) if !found.is_file() || found.len() > MAX_BYTES => {
            Err(io::Error::other("it must be a plain file of at most 1 MiB"))
        }
        _ => fs::read_to_string(path),
    }
}

fn parse(text: &str) -> Result<DocumentMut, String> {
    let document: DocumentMut = text.parse().map_err(|error: toml_edit::TomlError| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        format!("line {}: {}", 1 + before.filter(|&byte| byte == b'\n').count(), error.message())
    })?;
    check(document.as_table(), "")?;
    Ok(document)
}

fn check(table: &dyn TableLike, prefix: &str) -> Result<(), String> {
    for (name, item) in table.iter() {
        let key = format!("{prefix}{}", toml_edit::Key::new(name));
        let server = key.strip_prefix("mcp.").and_then(|rest| rest.split('.').next());
        let is_key = |known: &str| known.replace("NAME", server.unwrap_or("NAME")) == key;
        let Some((_, (expected, is_valid))) = KEYS.iter().find(|(known, _)| is_key(known)) else {
            return Err(format!("unknown key `{key}`; {}", suggestion(name)));
        };
        if !is_valid(item) {
            return Err(format!("`{key}` must be {expected}"));
        }
        if let Some(table) = item.as_table_like() {
            check(table, &format!("{key}."))?;
        }
    }
    Ok(())
}

/// Compares last names only, so that a key in the wrong table finds its place.
fn suggestion(name: &str) -> String {
    let keys = KEYS.iter().map(|(key, _)| *key).collect::<Vec<_>>();
    let likeness =
        |key: &str| strsim::jaro(&name.to_ascii_lowercase(), key.rsplit('.').next().unwrap_or(key));
    match keys
        .iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
        .filter(|key| likeness(key) > 0.75)
    {
        Some(key) => format!("did you mean `{key}`?"),
        None => format!("the keys are {}", keys.join(", ")),
    }
}

fn is_number_up_to(item: &Item, most: f64) -> bool {
    let number = item.as_float().or_else(|| item.as_integer().map(|number| number as f64));
    number.is_some_and(|number| (0.0..=most).contains(&number))
}
