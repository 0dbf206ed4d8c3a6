//! Brings a `tokenizer.json` into the form that the library reads.
//!
//! The vocabulary and the merges are nearly all of the file, and a tree of them would take longer to
//! build than the tokenizer does. So they pass through as text where they can.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use crate::escape::BREAK;
use crate::tokenizer::is_tag;

#[derive(Deserialize, Serialize)]
struct File<'a> {
    #[serde(borrow)]
    model: Model<'a>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Deserialize, Serialize)]
struct Model<'a> {
    #[serde(borrow)]
    vocab: &'a RawValue,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    merges: Option<&'a RawValue>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

pub(crate) fn canonical(text: &str, config: &Value) -> tokenizers::Result<String> {
    let File { model: Model { vocab, merges, rest: model }, rest } = serde_json::from_str(text)?;
    let mut json = Value::Object(rest);
    json["model"] = Value::Object(model);
    // The library looks at the vocabulary to tell a model's kind, and to rewrite a split at digits.
    if merges.is_none() || json["pre_tokenizer"].to_string().contains("Digits") {
        json["model"]["vocab"] = serde_json::from_str(vocab.get())?;
    }
    if merges.is_some() {
        json["model"]["merges"] = json!([]);
    }
    add_configured_tokens(&mut json, config);
    delete_breaks_after_matching(&mut json);
    tokenizers::canonicalize_value(&mut json)?;

    let mut rest = into_fields(json);
    let mut model = into_fields(rest.remove("model").unwrap_or_default());
    model.retain(|key, _| key != "vocab" && key != "merges");
    let pairs = merges.map(as_pairs).transpose()?;
    let model = Model { vocab, merges: pairs.as_deref(), rest: model };
    Ok(serde_json::to_string(&File { model, rest })?)
}

fn into_fields(object: Value) -> Map<String, Value> {
    if let Value::Object(fields) = object { fields } else { Map::new() }
}

/// Older files spell each merge as one string, with a space in it.
fn as_pairs(merges: &RawValue) -> tokenizers::Result<Cow<'_, RawValue>> {
    if !merges.get()[1..].trim_start().starts_with('"') {
        return Ok(Cow::Borrowed(merges));
    }
    let lines: Vec<Text<'_>> = serde_json::from_str(merges.get())?;
    let lines = lines.iter().map(|Text(line)| line).filter(|line| !line.starts_with("#version"));
    let pairs = lines.map(|line| {
        let pair = line.split_once(' ').filter(|(_, right)| !right.contains(' '));
        pair.ok_or_else(|| format!("the merge {line:?} is not two tokens"))
    });
    Ok(Cow::Owned(to_raw_value(&pairs.collect::<Result<Vec<_>, _>>()?)?))
}

/// Some checkpoints list their newest tokens only in `tokenizer_config.json`.
fn add_configured_tokens(json: &mut Value, config: &Value) {
    let Some(added) = json["added_tokens"].as_array_mut() else { return };
    let known: HashSet<u64> = added.iter().filter_map(|token| token["id"].as_u64()).collect();
    let configured = config["added_tokens_decoder"].as_object().into_iter().flatten();
    let configured: BTreeMap<u64, _> =
        configured.filter_map(|(id, token)| Some((id.parse().ok()?, token))).collect();
    for (id, token) in configured.into_iter().filter(|(id, _)| !known.contains(id)) {
        let mut entry = json!({"id": id, "content": token["content"]});
        for flag in ["single_word", "lstrip", "rstrip", "normalized", "special"] {
            entry[flag] = (token[flag] == true).into();
        }
        added.push(entry);
    }
}

/// Makes the tokenizer match control tokens in the raw text, and then delete each [`BREAK`].
fn delete_breaks_after_matching(json: &mut Value) {
    for token in json["added_tokens"].as_array_mut().into_iter().flatten() {
        if token["special"] == true || token["content"].as_str().is_some_and(is_tag) {
            token["normalized"] = false.into();
        }
    }
    let delete = json!({"type": "Replace", "pattern": {"String": BREAK}, "content": ""});
    json["normalizer"] = match json["normalizer"].take() {
        Value::Null => delete,
        own => json!({"type": "Sequence", "normalizers": [delete, own]}),
    };
}
