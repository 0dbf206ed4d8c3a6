//! Which of a folder's or a repository's files make up the model.

use std::collections::BTreeSet;
use std::path::Path;

use crate::{Error, Result, parse_json};

/// The file that says which shard holds each tensor.
pub const INDEX_FILE: &str = "model.safetensors.index.json";

pub(crate) const CONFIG_FILE: &str = "config.json";

/// What a model may need beside its config and weights.
pub(crate) const COMPANIONS: [&str; 8] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
];

/// The most parts that a split file may have.
const MAX_PARTS: usize = 9_999;

/// Picks what running a safetensors model needs from `listing`, given [`INDEX_FILE`]'s content if
/// it is listed.
///
/// The weights are those that the index names if they are all there, or else the one complete set
/// of shards. Stray weights are never merged in.
pub fn runtime_files(listing: &[String], index: Option<&[u8]>) -> Result<Vec<String>> {
    let listed: BTreeSet<&str> =
        listing.iter().map(String::as_str).filter(|name| !name.contains('/')).collect();
    if !listed.contains(CONFIG_FILE) {
        return Err(Error::Incomplete(format!(
            "there is no {CONFIG_FILE}; name a model's folder or a .gguf file"
        )));
    }
    let mut files = vec![CONFIG_FILE.to_owned()];
    files.extend(
        COMPANIONS.iter().filter(|name| listed.contains(**name)).map(|name| name.to_string()),
    );

    let indexed = index.map(indexed_shards).transpose()?.unwrap_or_default();
    let absent = indexed.iter().find(|name| !listed.contains(name.as_str()));
    if !indexed.is_empty() && absent.is_none() {
        files.push(INDEX_FILE.into());
        files.extend(indexed);
        return Ok(files);
    }
    let shards = listed
        .iter()
        .copied()
        .filter(|name| name.starts_with("model") && name.ends_with(".safetensors"));
    let shards: Vec<_> = shards
        .filter(|name| {
            *name == "model.safetensors"
                || split_parts(name).first().is_some_and(|first| first.contains("-of-"))
        })
        .collect();
    files.extend(complete_set(&shards)?.ok_or_else(|| {
        match absent {
            Some(name) => missing_part(name),
            None => Error::Incomplete(
                "there are no weights in model*.safetensors files; \
             use a safetensors, MLX or GGUF version of the model"
                    .into(),
            ),
        }
    })?);
    Ok(files)
}

/// The names of all parts of `NAME-00002-of-00003.EXT`, in order. Any other name is its only part.
pub fn split_parts(name: &str) -> Vec<String> {
    let parts = || {
        let (stem, extension) = name.rsplit_once('.')?;
        let (rest, total) = stem.rsplit_once("-of-")?;
        let (base, number) = rest.rsplit_once('-')?;
        let count = total.parse().ok().filter(|count| *count <= MAX_PARTS)?;
        number.parse::<usize>().ok().filter(|number| (1..=count).contains(number))?;
        let width = number.len();
        Some(
            (1..=count)
                .map(|part| format!("{base}-{part:0width$}-of-{total}.{extension}"))
                .collect(),
        )
    };
    parts().unwrap_or_else(|| vec![name.into()])
}

/// The one file, or complete set of parts, among `names`. `None` if there are no names.
pub(crate) fn complete_set(names: &[&str]) -> Result<Option<Vec<String>>> {
    let sets: BTreeSet<_> = names.iter().map(|name| split_parts(name)).collect();
    let absent = |part: &&String| !names.contains(&part.as_str());
    let complete: Vec<_> =
        sets.iter().filter(|set| !set.iter().any(|part| absent(&part))).collect();
    match complete[..] {
        [] => sets.iter().flatten().find(absent).map_or(Ok(None), |part| Err(missing_part(part))),
        [set] => Ok(Some(set.clone())),
        [first, second, ..] => Err(Error::Incomplete(format!(
            "there is more than one set of weights, such as {:?} and {:?}; keep one, or name a .gguf file itself",
            first[0], second[0]
        ))),
    }
}

pub(crate) fn missing_part(name: &str) -> Error {
    Error::Incomplete(format!("the weight file {name:?} is missing; download the model again"))
}

fn indexed_shards(index: &[u8]) -> Result<BTreeSet<String>> {
    let index = parse_json(Path::new(INDEX_FILE), index)?;
    let shards = index["weight_map"].as_object().into_iter().flatten();
    Ok(shards.filter_map(|(_, file)| file.as_str().map(String::from)).collect())
}
