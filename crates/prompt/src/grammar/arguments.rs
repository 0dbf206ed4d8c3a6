//! A call's arguments: JSON, or the dialects in which strings stand verbatim between markers.

use llguidance::regex_to_lark;
use serde_json::Value;

use super::lark::{ANY, Lark, literal};
use crate::dialect::Calls;
use crate::schema::Schema;

const KEY: &str = r"/[\pL\pN_.$-]{1,64}/";
const QUOTE: &str = "<|\"|>";
/// References may form cycles, so nested values are followed only this far.
const MAX_DEPTH: usize = 6;
const MAX_RULES: usize = 20_000;
/// The lexer cannot count further while it watches for a closing tag that is spelled out.
const MAX_COUNTED: u64 = 8;

pub(super) fn rule(lark: &mut Lark<'_>, dialect: Option<Calls>, schema: Schema<'_>) -> String {
    match dialect {
        Some(Calls::QwenXml) => fields(lark, schema, "", &mut |lark, key, schema| {
            // The reader takes such a line for the next parameter.
            let excluded = format!(r#"& ~({ANY} "<parameter=" {ANY})"#);
            let value = tagged(lark, schema, &excluded, "\n", "</parameter>");
            format!(r#""<parameter=" {key} ">\n" {value} "\n""#)
        }),
        Some(Calls::Glm) => fields(lark, schema, "", &mut |lark, key, schema| {
            let [start, end, opener] =
                ["<arg_key>", "</arg_key>", "<arg_value>"].map(|marker| lark.marker(marker));
            let value = tagged(lark, schema, "", "", "</arg_value>");
            format!(r#"{start} {key} {end} "\n"? {opener} {value} "\n"?"#)
        }),
        Some(Calls::Gemma) => gemma_object(lark, schema, 0),
        _ => lark.json(&schema.standalone(), true),
    }
}

type Field<'a> = dyn FnMut(&mut Lark<'_>, &str, Schema<'_>) -> String + 'a;

/// An object's fields in any order, except that the required ones keep theirs.
fn fields(lark: &mut Lark<'_>, schema: Schema<'_>, comma: &str, field: &mut Field<'_>) -> String {
    let mut properties = schema.properties();
    if !comma.is_empty() {
        // Gemma's template sorts the keys, so the model has learnt that order.
        properties.sort_by_key(|(key, _)| key.to_lowercase());
    }
    let (mut required, mut optional) = (Vec::new(), Vec::new());
    for &(key, is_required) in &properties {
        let form = field(lark, &literal(key), schema.property(key));
        if is_required { &mut required } else { &mut optional }.push(lark.rule(&form));
    }
    if properties.is_empty() && schema.keyword("additionalProperties") != false {
        optional.push(field(lark, KEY, schema.property("")));
    }
    let optional = (!optional.is_empty()).then(|| lark.any_of(optional));
    let body = match (optional, required.is_empty()) {
        (None, true) => literal(""),
        (None, false) => required.join(&format!(" {comma} ")),
        (Some(any), true) => format!("({any} ({comma} {any})*)?"),
        (Some(any), false) => {
            let more = format!("({comma} {any})*");
            format!("({any} {comma})* {} {more}", required.join(&format!(" {more} {comma} ")))
        }
    };
    lark.rule(&body)
}

/// A value up to its closing tag: verbatim if it is read as a string, and otherwise JSON.
fn tagged(
    lark: &mut Lark<'_>,
    schema: Schema<'_>,
    excluded: &str,
    padding: &str,
    closer: &str,
) -> String {
    if schema.is_text() {
        let null = if schema.allows("null") { r#"| "null""# } else { "" };
        let text = format!("({} {null}) {excluded}", text(lark, schema, closer));
        return lark.verbatim(&text, padding, closer);
    }
    // Templates print these as Python does.
    let is_flag = schema.keyword("type") == "boolean" && schema.listed().is_none();
    let python = if is_flag { r#"| "True" | "False""# } else { "" };
    let json = lark.json(&schema.standalone(), true);
    format!("({json} {python}) {} {}", literal(padding), lark.marker(closer))
}

/// A terminal for the strings that a schema allows.
fn text(lark: &mut Lark<'_>, schema: Schema<'_>, closer: &str) -> String {
    let branches = schema.branches().into_iter().filter(|branch| branch.allows("string"));
    let forms: Vec<String> = branches.map(|branch| branch_text(lark, branch, closer)).collect();
    if forms.is_empty() { ANY.into() } else { format!("({})", forms.join(" | ")) }
}

fn branch_text(lark: &mut Lark<'_>, schema: Schema<'_>, closer: &str) -> String {
    if let Some(listed) = schema.listed() {
        return listed
            .iter()
            .filter_map(Value::as_str)
            .map(literal)
            .collect::<Vec<_>>()
            .join(" | ");
    }
    let [least, most] = ["minLength", "maxLength"].map(|keyword| {
        let mut length = schema.keyword(keyword).as_u64();
        let dropped = length.take_if(|length| *length > MAX_COUNTED && lark.is_spelled(closer));
        lark.relaxed.extend(dropped.map(|length| format!("a `{keyword}` of {length}")));
        length
    });
    let most = most.map(|most| most.to_string()).unwrap_or_default();
    let mut conditions = vec![format!("/(?s:.{{{},{most}}})/", least.unwrap_or(0))];
    if let Some(pattern) = schema.keyword("pattern").as_str() {
        let (before, rest) = pattern.strip_prefix('^').map_or((ANY, pattern), |rest| ("", rest));
        let (rest, after) = rest.strip_suffix('$').map_or((rest, ANY), |rest| (rest, ""));
        conditions.push(format!("({before} /{}/ {after})", regex_to_lark(rest, "dw")));
    }
    lark.relaxed
        .extend(schema.keyword("format").as_str().map(|name| format!("the format `{name}`")));
    format!("({})", conditions.join(" & "))
}

fn gemma_object(lark: &mut Lark<'_>, schema: Schema<'_>, depth: usize) -> String {
    let fields = fields(lark, schema, r#"",""#, &mut |lark, key, schema| {
        format!(r#"{key} ":" {}"#, gemma_value(lark, schema, depth + 1))
    });
    format!(r#""{{" {fields} "}}""#)
}

fn gemma_value(lark: &mut Lark<'_>, schema: Schema<'_>, depth: usize) -> String {
    let (quote, branches) = (lark.marker(QUOTE), schema.branches());
    if branches.is_empty() || depth > MAX_DEPTH || lark.size() > MAX_RULES {
        if !branches.is_empty() && lark.relaxed.is_empty() {
            lark.relaxed.push("its deepest values".into());
        }
        let text = lark.verbatim(ANY, "", QUOTE);
        let scalar = r"/-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,17})?|true|false|null/";
        return lark.recursive(|any| {
            let object = format!(r#""{{" ({KEY} ":" {any} ("," {KEY} ":" {any})*)? "}}""#);
            format!(r#"{quote} {text} | {scalar} | "[" ({any} ("," {any})*)? "]" | {object}"#)
        });
    }
    let mut forms = Vec::new();
    for branch in branches {
        if branch.allows("string") {
            let text = branch_text(lark, branch, QUOTE);
            forms.push(format!("{quote} {}", lark.verbatim(&text, "", QUOTE)));
        }
        if branch.allows("object") {
            forms.push(gemma_object(lark, branch, depth));
        }
        if branch.allows("array") {
            forms.push(gemma_array(lark, branch, depth));
        }
        if ["number", "boolean", "null"].into_iter().any(|kind| branch.allows(kind)) {
            let mut scalar = branch.standalone();
            scalar["allOf"] = serde_json::json!([{"type": ["number", "boolean", "null"]}]);
            forms.push(lark.json(&scalar, true));
        }
    }
    lark.any_of(forms)
}

fn gemma_array(lark: &mut Lark<'_>, schema: Schema<'_>, depth: usize) -> String {
    let item = gemma_value(lark, schema.item(), depth + 1);
    let [least, most] = ["minItems", "maxItems"].map(|keyword| schema.keyword(keyword).as_u64());
    let more = match most {
        Some(0) => return r#""[" "]""#.into(),
        Some(1) => String::new(),
        _ => {
            let most = most.map(|most| (most - 1).to_string()).unwrap_or_default();
            format!(r#"("," {item}){{{},{most}}}"#, least.unwrap_or(0).saturating_sub(1))
        }
    };
    let optional = if least.unwrap_or(0) == 0 { "?" } else { "" };
    format!(r#""[" ({item} {more}){optional} "]""#)
}
