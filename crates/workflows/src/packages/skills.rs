//! `skills/<topic>/SKILL.md`

use emelex_sandbox::Folder;
use serde::{Deserialize, Serialize};

/// One topic of a package.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skill {
    /// Its folder under `skills`.
    pub folder: String,
    /// What it is for, from its front matter.
    pub description: String,
}

/// A tree's skills, the index first.
pub fn read(tree: &Folder) -> Result<Vec<Skill>, String> {
    let mut skills = Vec::new();
    for folder in tree.names("skills") {
        let path = format!("skills/{folder}/SKILL.md");
        if tree.dir().exists(&path) {
            let text = tree.text(&path).map_err(|error| error.to_string())?.unwrap_or_default();
            let missing = || {
                format!(
                    "{path} must start with front matter, between `---` lines, that has a `description:`"
                )
            };
            skills.push(Skill { description: description(&text).ok_or_else(missing)?, folder });
        }
    }
    if skills.is_empty() {
        return Err(
            "it has no skills/<topic>/SKILL.md; `emelex packages compile ID PATH` writes them"
                .into(),
        );
    }
    skills.sort_by_key(|skill| !skill.folder.ends_with("index"));
    Ok(skills)
}

fn description(text: &str) -> Option<String> {
    let mut lines = text.trim_start_matches('\u{feff}').trim_start().lines().map(str::trim_end);
    lines.next().filter(|line| *line == "---")?;
    let mut lines = lines
        .take_while(|line| *line != "---")
        .skip_while(|line| !line.starts_with("description:"));
    let first =
        lines.next()?.strip_prefix("description:")?.trim().trim_start_matches(['>', '|', '-']);
    let rest = lines.take_while(|line| line.starts_with([' ', '\t']) || line.is_empty());
    let words: Vec<_> = [first].into_iter().chain(rest).flat_map(str::split_whitespace).collect();
    Some(words.join(" ").trim_matches(['"', '\'']).to_owned()).filter(|it| !it.is_empty())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_description_may_be_quoted_or_folded() {
        for value in ["Run: melts", "\"Run: melts\"", ">-\r\n  Run:\r\n  melts"] {
            let text = format!("\u{feff}---\r\ndescription: {value}\r\nname: a\r\n---\r\nBody");
            assert_eq!(super::description(&text).unwrap(), "Run: melts");
        }
        assert_eq!(super::description("---\nname: a\n---\ndescription: late"), None);
    }
}
