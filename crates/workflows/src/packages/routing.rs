//! Chooses the package for a request.

use std::collections::BTreeSet;

use emelex_agent::{Cancel, Chat, LanguageModel, Message, Options, ask};
use serde_json::{Value, json};

use super::{Package, Packages};
use crate::{Error, Result, prompts};

/// One word in common is chance.
const LEAST_SHARED_WORDS: usize = 2;
const NO_PACKAGE: &str = "none";
const COMMON_WORDS: &str = "about and any are ask build can code data doc documentation each example file for from \
    guide has have how index input install into its make need new not one output package project result run running \
    set setup should simulation skill source start test that the their them then these thi through tool topic two \
    use used user using what when where which with work workflow write you your";

/// What is known beside the request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Routing<'a> {
    /// The package that the user named.
    pub pinned: Option<&'a str>,
    /// The package of the conversation so far, which stays unless another fits better.
    pub current: Option<&'a str>,
}

/// A package, and why it was chosen.
#[derive(Clone, Debug)]
pub struct Choice {
    /// The package.
    pub package: Package,
    /// A few words.
    pub reason: String,
}

impl Packages {
    /// The package that a request names, else the one whose skills share its words, else the active one.
    pub fn route(&self, request: &str, routing: &Routing) -> Result<Option<Choice>> {
        let choose =
            |id: &str, reason: &str| Ok(Choice { package: self.get(id)?, reason: reason.into() });
        if let Some(id) = routing.pinned {
            return choose(id, "as chosen").map(Some);
        }
        let packages = self.list()?;
        if packages.is_empty() {
            return Ok(None);
        }
        let (asked, lowercase) = (keywords(request), request.to_lowercase());
        let text = |package: &Package| {
            package
                .skills
                .iter()
                .map(|it| format!("{} {} ", it.folder, it.description))
                .collect::<String>()
        };
        let vocabularies: Vec<_> =
            packages.iter().map(|package| keywords(&text(package))).collect();
        let scored = packages.iter().zip(&vocabularies).filter_map(|(package, vocabulary)| {
            let is_whole = |&(at, id): &(usize, &str)| {
                !lowercase[..at].ends_with(char::is_alphanumeric)
                    && !lowercase[at + id.len()..].starts_with(char::is_alphanumeric)
            };
            let mentions = lowercase.match_indices(&*package.id).filter(is_whole).count();
            let shared: Vec<_> = vocabulary.intersection(&asked).map(String::as_str).collect();
            // A word counts for less the more packages have it.
            let weight: usize = shared
                .iter()
                .map(|word| 1000 / vocabularies.iter().filter(|it| it.contains(*word)).count())
                .sum();
            let reason = if mentions > 0 {
                "the request names it".into()
            } else {
                format!("it covers {}", shared[..shared.len().min(5)].join(", "))
            };
            let score = (mentions, weight, routing.current == Some(&package.id));
            (mentions > 0 || shared.len() >= LEAST_SHARED_WORDS).then_some((
                score,
                &package.id,
                reason,
            ))
        });
        match (scored.max(), routing.current.filter(|id| self.get(id).is_ok()), self.active()) {
            (Some((_, id, reason)), ..) => choose(id, &reason).map(Some),
            (None, Some(id), _) => choose(id, "it is in use").map(Some),
            (None, None, active) => {
                active.map(|id| choose(&id, "it is the active package")).transpose()
            }
        }
    }

    /// Lets the model confirm or change a choice. An answer that cannot be used changes nothing.
    pub async fn review(
        &self,
        choice: Option<Choice>,
        request: &str,
        model: &dyn LanguageModel,
        cancel: &Cancel,
    ) -> Result<Option<Choice>> {
        let packages = self.list()?;
        if packages.is_empty() {
            return Ok(choice);
        }
        let describe = |package: &Package| {
            format!(
                "{}: {}",
                package.id,
                package
                    .skills
                    .first()
                    .map(|it| prompts::head(&it.description, 300))
                    .unwrap_or_default()
            )
        };
        let prompt = format!(
            "<request>\n{}\n</request>\n\n{}\n\nKeywords point to {}. Which package suits the request best? Answer `{NO_PACKAGE}` if none does.",
            prompts::head(request, 3000),
            prompts::list("Packages", &packages.iter().map(describe).collect::<Vec<_>>()),
            choice.as_ref().map_or(NO_PACKAGE, |choice| &choice.package.id),
        );
        let ids: Vec<_> = packages.iter().map(|package| &*package.id).chain([NO_PACKAGE]).collect();
        let schema = json!({"type": "object", "properties": {"package": {"enum": ids}}, "required": ["package"], "additionalProperties": false});
        let mut chat = Chat::new(vec![Message::user(prompt)]);
        chat.show_schema(&schema);
        let answer =
            match ask(model, chat, Options { schema: Some(schema), ..Options::default() }, cancel)
                .await
            {
                Err(emelex_agent::Error::Cancelled) => return Err(Error::Cancelled),
                reply => reply.map(|reply| reply.message.content).unwrap_or_default(),
            };
        let answer: Value = serde_json::from_str(
            answer.trim().trim_start_matches("```json").trim_end_matches("```"),
        )
        .unwrap_or_default();
        Ok(match packages.into_iter().find(|package| answer["package"] == package.id) {
            Some(package) => Some(Choice { package, reason: "the model chose it".into() }),
            None => choice.filter(|_| answer["package"] != NO_PACKAGE),
        })
    }
}

fn keywords(text: &str) -> BTreeSet<String> {
    let common: BTreeSet<_> = COMMON_WORDS.split_whitespace().collect();
    let words = text.split(|char: char| !char.is_alphanumeric()).map(str::to_lowercase);
    let singular = words.map(|word| word.strip_suffix('s').map_or(word.clone(), Into::into));
    singular
        .filter(|word| {
            word.len() > 2 && word.contains(char::is_alphabetic) && !common.contains(&**word)
        })
        .collect()
}
