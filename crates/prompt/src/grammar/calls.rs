//! What each dialect writes around a call's arguments.

use serde_json::Value;

use super::arguments;
use super::lark::{Lark, literal};
use crate::Tool;
use crate::dialect::Calls;
use crate::schema::Schema;

/// What a reply may call.
#[derive(Clone, Copy)]
pub(super) struct Offer<'a> {
    pub tools: &'a [Tool],
    pub single_call: bool,
    pub is_required: bool,
}

impl Offer<'_> {
    /// Any one tool, as `form` writes it from its name and the rule of its arguments.
    fn any(
        self,
        lark: &mut Lark<'_>,
        dialect: Calls,
        form: impl Fn(&str, &str) -> String,
    ) -> String {
        let forms = self.tools.iter().map(|tool| {
            form(&tool.name, &arguments::rule(lark, Some(dialect), Schema::new(&tool.parameters)))
        });
        let forms: Vec<String> = forms.collect();
        lark.any_of(forms)
    }

    fn object(self, lark: &mut Lark<'_>, dialect: Calls) -> String {
        let key = if dialect == Calls::Llama { "parameters" } else { "arguments" };
        let (name_key, key) = (literal("\"name\":"), literal(&format!("\"{key}\":")));
        let rest = self.any(lark, dialect, |name, arguments| {
            format!(r#"{} "," SPACE? {key} " "? {arguments}"#, literal(&literal(name)))
        });
        // Older Mistral models give each call an id, after its arguments.
        let id = match dialect {
            Calls::Mistral => r#"(", \"id\": \"" /[a-zA-Z0-9]{9}/ "\"")?"#,
            _ => "",
        };
        lark.rule(&format!(r#""{{" SPACE? {name_key} " "? {rest} {id} SPACE? "}}""#))
    }

    fn list(self, lark: &mut Lark<'_>, dialect: Calls) -> String {
        let call = self.object(lark, dialect);
        let more =
            if self.single_call { String::new() } else { format!(r#"("," SPACE? {call})*"#) };
        // Models that were taught the generic dialect say "no call" with an empty list.
        let optional = if dialect == Calls::Generic && !self.is_required { "?" } else { "" };
        format!(r#""[" SPACE? ({call} {more} SPACE?){optional} "]""#)
    }
}

/// One call or list of calls, from its opener to its closer.
pub(super) fn call(lark: &mut Lark<'_>, dialect: Calls, offer: Offer<'_>) -> String {
    let markers = dialect.markers();
    let [opener, closer] = [markers.openers.first(), markers.closers.last()]
        .map(|marker| marker.map(|marker| lark.marker(marker)).unwrap_or_default());
    let body = match dialect {
        Calls::Hermes => format!("{opener} SPACE? {} SPACE? {closer}", offer.object(lark, dialect)),
        Calls::Nemotron | Calls::Generic => {
            format!("{opener} SPACE? {} SPACE? {closer}", offer.list(lark, dialect))
        }
        Calls::Llama => format!("{opener}? {}", offer.object(lark, dialect)),
        Calls::Mistral => {
            let [id, start] = ["[CALL_ID]", "[ARGS]"].map(|marker| lark.marker(marker));
            let named = offer.any(lark, dialect, |name, arguments| {
                format!("{} ({id} /[a-zA-Z0-9]{{9}}/)? {start} {arguments}", literal(name))
            });
            format!("{opener} (SPACE? {} | {named})", offer.list(lark, dialect))
        }
        Calls::QwenXml => {
            let [start, end] = ["<function=", "</function>"].map(|marker| lark.marker(marker));
            let named = offer.any(lark, dialect, |name, arguments| {
                format!("{} {arguments}", literal(&format!("{name}>\n")))
            });
            format!("({opener} SPACE?)? {start} {named} {end} SPACE? {closer}")
        }
        Calls::Glm => {
            let named = offer.any(lark, dialect, |name, arguments| {
                format!(r#"{} "\n"? {arguments}"#, literal(name))
            });
            format!("{opener} {named} {closer}")
        }
        Calls::Gemma => {
            let named = offer
                .any(lark, dialect, |name, arguments| format!("{} {arguments}", literal(name)));
            format!(r#"{opener} "call:" {named} {closer}"#)
        }
        Calls::Harmony => {
            let [channel, constrain, message] =
                ["<|channel|>", "<|constrain|>", "<|message|>"].map(|marker| lark.marker(marker));
            let format = lark.rule(&format!(r#"(" "? {constrain} "json" | " json")? {message}"#));
            offer.any(lark, dialect, |name, arguments| {
                let (to, on) = (literal(&format!(" to=functions.{name}")), literal("commentary"));
                format!("({channel} {on} {to} | {to} {channel} {on}) {format} {arguments}")
            })
        }
    };
    lark.rule(&body)
}

/// A Harmony header, and the rest of its message if that is a call or must match `schema`.
pub(super) fn harmony(lark: &mut Lark<'_>, offer: Offer<'_>, schema: Option<&Value>) -> String {
    let [start, channel, message] =
        ["<|start|>", "<|channel|>", "<|message|>"].map(|marker| lark.marker(marker));
    let header = |name: &str| format!("{channel} {} {message}", literal(name));
    let mut forms = vec![header("analysis")];
    match schema {
        Some(schema) => forms.push(format!("{} {}", header("final"), lark.json(schema, false))),
        None if offer.is_required => {}
        None => forms.extend(["final", "commentary"].map(header)),
    }
    forms.extend((!offer.tools.is_empty()).then(|| call(lark, Calls::Harmony, offer)));
    format!(r#"({start} "assistant")? {}"#, lark.any_of(forms))
}
