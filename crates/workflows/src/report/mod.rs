//! The report. The supervisor writes what is known; the model's discussion follows, marked as its own.

mod evidence;
mod html;
mod pdf;
mod rerun;

use std::fmt::Write;
use std::path::Path;

use pulldown_cmark::{Options, Parser};

pub use self::evidence::key_results;
pub use self::rerun::{Step, is_agents};
use crate::run::{FINAL_TASK, Run};
use crate::{Author, Check, Error, Result, Status, Task, prompts};

const MAX_FIGURES: usize = 60;
const MAX_JOBS: usize = 200;
/// From a run's folder to the workspace.
const TO_WORKSPACE: &str = "../../../";

impl Run<'_> {
    pub(crate) fn write_report(&mut self) -> Result<()> {
        let (tasks, folder) = (self.tasks(), self.state.folder());
        let mut summaries = Vec::new();
        for task in tasks.iter().filter(|task| task.id != FINAL_TASK) {
            let (path, answer) = (
                format!("{folder}/summaries/{}/summary.md", task.id),
                self.state.task(&task.id).last_answer.clone(),
            );
            if self.files.read(&path).is_err() && !answer.is_empty() {
                self.files.write(&path, answer + "\n")?;
            }
            summaries.push(format!(
                "Summary of {}:\n{}",
                task.id,
                self.files.text(&path).ok().flatten().unwrap_or_default()
            ));
        }
        let caveats = rerun::write(self)?;
        self.save()?;
        self.checkpoint("results");

        let title = format!("# Report: {}", plain(&self.workflow.source.title()));
        let findings =
            prompts::paragraphs([self.outcome(&tasks), self.results(), self.checks(&tasks)]);
        let (discussion, stopped) = match self.discuss(&findings, &summaries) {
            Ok(text) => (text, None),
            Err(Error::Cancelled) => return Err(Error::Cancelled),
            Err(error) => {
                (format!("The model wrote none: {}", plain(&error.to_string())), Some(error))
            }
        };
        let assumptions = self.state.plan.iter().flat_map(|plan| &plan.assumptions);
        let text = prompts::paragraphs([
            title,
            findings,
            self.figures()?,
            format!(
                "## Discussion\n\n*The model wrote this section. Emelex itself recorded all the others.*\n\n{discussion}"
            ),
            section("Assumptions of the plan", assumptions.map(|it| plain(it))),
            self.job_list(),
            format!(
                "## Running it again\n\n`{folder}/00_run_all.sh` redoes the finished tasks without Emelex, outside the \
                sandbox: each job that succeeded, then the analysis and the plots.\n\n{}",
                bullets(caveats.iter().map(|it| plain(it)))
            ),
        ]) + "\n";
        self.files.write(format!("{folder}/report.md"), &text)?;
        self.files.write(
            format!("{folder}/report.html"),
            html::render(&text, &self.workflow.source.title()),
        )?;
        if let Err(error) = pdf::write(self, &text) {
            self.check_stop(error, "report.pdf was not made")?;
        }
        stopped.map_or(Ok(()), |error| self.check_stop(error, "the report has no discussion"))
    }

    fn check_stop(&self, error: Error, consequence: &str) -> Result<()> {
        match error {
            Error::Cancelled => return Err(error),
            _ => self.assistant.report(crate::Event::warning(format!("{consequence}: {error}"))),
        }
        Ok(())
    }

    fn discuss(&mut self, findings: &str, summaries: &[String]) -> Result<String> {
        // About a third of the context, in bytes, for each of the two.
        let room = self.assistant.model(&self.site)?.context_tokens();
        let summaries =
            summaries.iter().map(|summary| prompts::head(summary, room / 2 / summaries.len()));
        let request = format!("Request:\n{}", prompts::head(&self.workflow.source.text, room / 8));
        let record = prompts::paragraphs(
            [request, prompts::head(findings, room / 2)].into_iter().chain(summaries),
        );
        let draft = self.ask("writing the report", &prompts::reporter(&record), None)?;
        let audited = self.ask(
            "auditing the report",
            &prompts::report_auditor(&record, &prompts::head(&draft, room)),
            None,
        )?;
        Ok(subordinate(if audited.trim().is_empty() { &draft } else { &audited }))
    }

    fn outcome(&self, tasks: &[Task]) -> String {
        let state = |task: &Task| self.state.tasks.get(&task.id).cloned().unwrap_or_default();
        let is_checked = |task: &Task| state(task).checks.iter().any(|check| !check.passed_before);
        let named = |is_wanted: &dyn Fn(&Task) -> bool| {
            tasks.iter().filter(|it| is_wanted(it)).map(|it| plain(&it.id)).collect::<Vec<_>>()
        };
        let undone = named(&|task| state(task).status != Status::Done);
        let unchecked = named(&|task| state(task).status == Status::Done && !is_checked(task));
        let mut text = format!(
            "## Outcome\n\n{} of {} tasks are done.",
            tasks.len() - undone.len(),
            tasks.len()
        );
        for (label, ids) in [
            ("Not done", undone),
            ("Done on the agent's word alone, with no check that tests the work", unchecked),
        ] {
            if !ids.is_empty() {
                let _ = write!(text, " **{label}: {}.**", ids.join(", "));
            }
        }
        text += "\n\n| Task | Title | Status | Turns | Reason |\n|---|---|---|---|---|";
        for task in tasks {
            let (state, id, title) = (state(task), plain(&task.id), plain(&task.title));
            let note =
                if state.status == Status::Done && !is_checked(task) { ", unchecked" } else { "" };
            let _ = write!(
                text,
                "\n| {id} | {title} | {}{note} | {} | {} |",
                state.status,
                state.turns,
                plain(&state.reason)
            );
        }
        prompts::paragraphs([text, bullets(self.state.remarks.iter().map(|it| plain(it)))])
    }

    fn results(&self) -> String {
        let describe = |result: evidence::KeyResult| {
            let claim = format!(
                "**{}**: {} = {} ({}).",
                plain(&result.id),
                plain(&result.metric),
                plain(&result.value),
                plain(&result.conditions)
            );
            let Some(evidence) = evidence::examine(self, &result) else {
                return format!(
                    "**Unsupported, its evidence file does not exist:** {}",
                    plain(&result.line)
                );
            };
            let commit = evidence
                .commit
                .map_or("**not committed**".into(), |commit| format!("commit `{commit}`"));
            let value = match evidence.has_value {
                Some(true) => " The value appears in it.",
                Some(false) => " **The value does not appear in it.**",
                None => "",
            };
            format!(
                "{claim} Evidence: {}, SHA-256 `{}`, {commit}.{value}",
                link(&result.evidence),
                evidence.sha256
            )
        };
        let results: Vec<_> = key_results(self).into_iter().map(describe).collect();
        if results.is_empty() {
            "## Key results\n\nThe agent recorded none.".into()
        } else {
            section("Key results", results)
        }
    }

    fn checks(&self, tasks: &[Task]) -> String {
        let describe = |id: &str, check: &Check| {
            let author = if check.author == Author::User { "the user" } else { "the model" };
            let verdict = check
                .passed
                .map_or("**not run**", |passed| if passed { "passed" } else { "**failed**" });
            let mut text = format!(
                "{}: {} was written by {author}, and {verdict}.",
                plain(id),
                code(&check.command)
            );
            if check.passed_before {
                text += " **It passed before any work.**";
            }
            for script in &check.open_scripts {
                let _ = write!(
                    text,
                    " It calls {}, which the agent could write.",
                    code(&script.to_string_lossy())
                );
            }
            text
        };
        let states = tasks.iter().filter_map(|task| self.state.tasks.get_key_value(&task.id));
        section(
            "Checks",
            states.flat_map(|(id, state)| state.checks.iter().map(|check| describe(id, check))),
        )
    }

    fn figures(&self) -> Result<String> {
        let figures = evidence::figures(self)?;
        let shown = figures.iter().take(MAX_FIGURES).map(|path| format!("!{0}\n\n{0}", link(path)));
        let more = figures
            .len()
            .checked_sub(MAX_FIGURES + 1)
            .map(|more| format!("And {} more.", more + 1));
        let title = figures.first().map(|_| "## Figures".to_owned());
        Ok(prompts::paragraphs(title.into_iter().chain(shown).chain(more)))
    }

    fn job_list(&self) -> String {
        let jobs = self.jobs(|_| true);
        let describe = |job: &emelex_jobs::Job| {
            let confinement = if job.is_confined { "" } else { " It ran outside the sandbox." };
            plain(&format!("{}: {job}.{confinement}", job.owner.task))
        };
        let more = (jobs.len() > MAX_JOBS).then(|| "`emelex jobs list` shows the rest.".into());
        section("Jobs", jobs.iter().take(MAX_JOBS).map(describe).chain(more))
    }
}

fn parse(markdown: &str) -> Parser<'_> {
    Parser::new_ext(markdown, Options::ENABLE_TABLES)
}

fn section(title: &str, items: impl IntoIterator<Item = String>) -> String {
    Some(bullets(items))
        .filter(|it| !it.is_empty())
        .map(|it| format!("## {title}\n\n{it}"))
        .unwrap_or_default()
}

fn bullets(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().map(|item| format!("- {item}\n")).collect()
}

/// Keeps the model's text beneath its heading, unable to pose as a section of ours or to swallow one.
fn subordinate(text: &str) -> String {
    let line = |(line, is_code): (&str, bool)| match line.trim_start().trim_start_matches('#') {
        _ if is_code => line.to_owned(),
        rest if rest.len() < line.trim_start().len() && rest.starts_with(' ') => {
            format!("###{rest}")
        }
        _ if line.trim_start().starts_with('<') => line.replacen('<', "\\<", 1),
        _ => line.to_owned(),
    };
    let text = crate::tags::lines(text).map(line).collect::<Vec<_>>().join("\n");
    let is_left_open =
        crate::tags::lines(&format!("{text}\nend")).last().is_some_and(|(_, is_code)| is_code);
    if is_left_open { text.replace("```", "").replace("~~~", "") } else { text }
}

/// Any text as one line that Markdown reads as just that text.
fn plain(text: &str) -> String {
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let is_inside_word = |at: usize| {
        line[..at].ends_with(char::is_alphanumeric)
            && line[at + 1..].starts_with(char::is_alphanumeric)
    };
    let escape = |(at, char): (usize, char)| {
        let is_special = "\\`*[]<>|#&~".contains(char) || char == '_' && !is_inside_word(at);
        is_special.then_some('\\').into_iter().chain([char])
    };
    line.char_indices().flat_map(escape).collect()
}

fn code(text: &str) -> String {
    let fence = "`".repeat(1 + text.split(|char| char != '`').map(str::len).max().unwrap_or(0));
    let pad = if fence.len() > 1 { " " } else { "" };
    format!("{fence}{pad}{}{pad}{fence}", text.replace(['\n', '\r'], " "))
}

fn link(path: &Path) -> String {
    let encode = |byte: &u8| match byte {
        b'/' | b'.' | b'-' | b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => {
            char::from(*byte).to_string()
        }
        _ => format!("%{byte:02X}"),
    };
    let address: String = path.as_os_str().as_encoded_bytes().iter().map(encode).collect();
    let start = if path.is_absolute() { "" } else { TO_WORKSPACE };
    format!("[{}]({start}{address})", plain(&path.to_string_lossy()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use pulldown_cmark::Event;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn plain_text_reads_as_itself(text in "[!-~é]{1,12}") {
            let read: String = parse(&format!("a {}", plain(&text))).filter_map(|event| match event {
                Event::Text(text) => Some(text.to_string()),
                _ => None,
            }).collect();
            prop_assert_eq!(read, format!("a {text}"));
        }
    }

    #[test]
    fn the_models_text_stays_in_its_section() {
        assert_eq!(subordinate("## Outcome\n<!--\n```\nopen"), "### Outcome\n\\<!--\n\nopen");
    }
}
