//! `plan.json`, which a model writes and a person may edit.

use std::collections::HashSet;
use std::path::Path;

use emelex_jobs::{Error, json};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const VERSION: u32 = 1;
const MAX_TASKS: usize = 500;
const ID_PATTERN: &str = "^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$";

/// The tasks of a `reproduce` or `research` run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    /// The format's version.
    #[serde(default = "version")]
    pub version: u32,
    /// What was planned from.
    #[serde(default)]
    pub paper_source: String,
    /// What the source left open, and how the plan fills it in.
    #[serde(default)]
    pub assumptions: Vec<String>,
    /// The tasks.
    pub tasks: Vec<Task>,
}

/// One piece of work, which the agent takes in turns until it is done.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Task {
    /// Letters, digits, `-` and `_`.
    pub id: String,
    /// A few words.
    pub title: String,
    /// What is to be achieved.
    pub objective: String,
    /// The source's figures that it concerns.
    pub figure_targets: Vec<String>,
    /// What is to be simulated.
    pub simulation_requirements: Vec<String>,
    /// The values to keep to.
    pub parameter_constraints: Vec<String>,
    /// What is to be plotted.
    pub plot_requirements: Vec<String>,
    /// How to tell success, in prose.
    pub acceptance_checks: Vec<String>,
    /// Further instructions.
    pub prompt_markdown: String,
    /// The tasks that must be done first.
    pub depends_on: Vec<String>,
    /// Commands that must succeed.
    pub checks: Vec<String>,
}

fn version() -> u32 {
    VERSION
}

impl Plan {
    /// Reads the text of the file at `path`. An error names its line and field.
    pub fn parse(path: &Path, text: &str) -> Result<Self, Error> {
        let plan: Self = json::parse(path, text)?;
        match plan.fault() {
            _ if plan.version > VERSION => Err(Error::Newer(path.into())),
            None => Ok(plan),
            Some((field, problem)) => {
                let task = field.split('.').next().unwrap_or_default();
                let line = json::line_of(text, &field).or(json::line_of(text, task)).unwrap_or(1);
                Err(Error::BadFile { path: path.into(), line, field, problem })
            }
        }
    }

    /// The tasks, each after those that it depends on. Those in a cycle are missing.
    pub fn in_order(&self) -> Vec<&Task> {
        let (mut ordered, mut placed) = (Vec::new(), HashSet::new());
        while let Some(next) = self.tasks.iter().find(|task| {
            !placed.contains(&task.id) && task.depends_on.iter().all(|id| placed.contains(id))
        }) {
            placed.insert(&next.id);
            ordered.push(next);
        }
        ordered
    }

    /// The JSON Schema that holds a model's answer.
    pub(crate) fn schema() -> Value {
        let object = |properties: Value| {
            let required: Vec<_> =
                properties.as_object().into_iter().flat_map(|it| it.keys().cloned()).collect();
            json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
        };
        let (text, id) =
            (json!({"type": "string"}), json!({"type": "string", "pattern": ID_PATTERN}));
        let list = |items: &Value| json!({"type": "array", "items": items, "maxItems": 20});
        let task = object(json!({
            "id": id, "title": text, "objective": text, "figure_targets": list(&text),
            "simulation_requirements": list(&text), "parameter_constraints": list(&text),
            "plot_requirements": list(&text), "acceptance_checks": list(&text), "prompt_markdown": text,
            "depends_on": list(&id), "checks": list(&text),
        }));
        object(
            json!({"assumptions": list(&text), "tasks": {"type": "array", "items": task, "minItems": 1, "maxItems": 40}}),
        )
    }

    fn fault(&self) -> Option<(String, String)> {
        if !(1..=MAX_TASKS).contains(&self.tasks.len()) {
            return Some(("tasks".into(), format!("a plan has from 1 to {MAX_TASKS} tasks")));
        }
        let is_id = regex::Regex::new(ID_PATTERN).ok()?;
        let each = self.tasks.iter().enumerate().find_map(|(at, task)| {
            let is_known = |id: &&String| self.tasks.iter().any(|other| other.id == **id);
            let (field, problem) = if !is_id.is_match(&task.id) {
                ("id", "an id is 1 to 64 letters, digits, `_` and `-`".into())
            } else if self.tasks[..at].iter().any(|other| other.id.eq_ignore_ascii_case(&task.id)) {
                ("id", format!("`{}` is the id of an earlier task too", task.id))
            } else if task.objective.trim().is_empty() && task.prompt_markdown.trim().is_empty() {
                ("objective", "a task needs an objective or a prompt_markdown".into())
            } else if task
                .checks
                .iter()
                .any(|check| check.trim().is_empty() || check.contains('\0'))
            {
                ("checks", "a check is a shell command, and cannot be empty".into())
            } else {
                (
                    "depends_on",
                    format!(
                        "no task has the id `{}`",
                        task.depends_on.iter().find(|id| !is_known(id))?
                    ),
                )
            };
            Some((format!("tasks[{at}].{field}"), problem))
        });
        each.or_else(|| {
            let ordered = self.in_order();
            let at = self.tasks.iter().position(|task| !ordered.contains(&task))?;
            Some((format!("tasks[{at}].depends_on"), "these dependencies lead into a cycle".into()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(second: &str) -> Result<Plan, String> {
        let text = format!(
            "\u{feff}{{\"tasks\": [\r\n{{\"id\": \"a\", \"objective\": \"x\", \"depends_on\": [\"b\"]}},\r\n\
            {{\"objective\": \"y\",\r\n{second}\r\n}}]}}"
        );
        Plan::parse("plan.json".as_ref(), &text).map_err(|error| error.to_string())
    }

    #[test]
    fn tasks_follow_their_dependencies() {
        let plan = parse(r#""id": "b""#).unwrap();
        assert_eq!(plan.in_order().iter().map(|task| &*task.id).collect::<Vec<_>>(), ["b", "a"]);
    }

    #[test]
    fn an_error_names_the_file_the_line_and_the_field() {
        for (second, expected) in [
            (r#""id": "../b""#, "plan.json:2: `tasks[0].depends_on`: no task has the id `b`"),
            (r#""id": "b", "checks": "true""#, "plan.json:4: `tasks[1].checks`: invalid type"),
            (r#""id": "b", "check": []"#, "plan.json:4: `tasks[1].check`: unknown field"),
            (r#""id": "b"}, {"id": "$(x)""#, "plan.json:4: `tasks[2].id`: an id is"),
            (
                r#""id": "b"}, {"id": "B""#,
                "plan.json:4: `tasks[2].id`: `B` is the id of an earlier",
            ),
            (
                r#""id": "b", "depends_on": ["a"]"#,
                "plan.json:2: `tasks[0].depends_on`: these dependencies lead",
            ),
        ] {
            let error = parse(second).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
