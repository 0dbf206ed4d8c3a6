//! A model's files, opened.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde_json::{Value, json};

use crate::files::{CONFIG_FILE, complete_set, missing_part};
use crate::{
    Error, INDEX_FILE, Quantization, Result, Tensors, gguf, parse_json, quantization,
    runtime_files, safetensors_file, split_parts,
};

const GENERATION_FILE: &str = "generation_config.json";

/// A folder of safetensors or a GGUF file, with its headers read and checked.
pub struct Checkpoint {
    files: Vec<PathBuf>,
    tensors: Tensors,
    config: Value,
    gguf: Option<gguf::Metadata>,
}

impl Checkpoint {
    /// Opens a model's folder, a GGUF file, or any part of a split one.
    pub fn open(path: &Path) -> Result<Self> {
        if !fs::metadata(path).map_err(Error::io(path))?.is_dir() {
            let name = path.file_name().unwrap_or_default();
            let parts = name.to_str().map_or(vec![path.into()], |name| {
                split_parts(name).iter().map(|part| path.with_file_name(part)).collect()
            });
            return Self::open_gguf(parts);
        }
        let listing = list(path)?;
        let named =
            |suffix| listing.iter().map(String::as_str).filter(move |name| name.ends_with(suffix));
        let ggufs: Vec<_> = named(".gguf").filter(|name| !name.contains("mmproj")).collect();
        if named(".safetensors").next().is_none()
            && let Some(parts) = complete_set(&ggufs)?
        {
            return Self::open_gguf(parts.iter().map(|part| path.join(part)).collect());
        }
        let index = listing
            .iter()
            .any(|name| name == INDEX_FILE)
            .then(|| read(&path.join(INDEX_FILE)))
            .transpose()?;
        let files = runtime_files(&listing, index.as_deref()).map_err(|error| match error {
            Error::Incomplete(reason) => {
                Error::Incomplete(format!("in {}, {reason}", path.display()))
            }
            other => other,
        })?;
        Self::open_safetensors(
            &path.join(CONFIG_FILE),
            files.iter().map(|name| path.join(name)).collect(),
        )
    }

    /// Reads a GGUF model from the start of each of its parts, in order, before a download.
    ///
    /// `None` means that a header goes on past the bytes given. The result can be planned and
    /// gives its tokenizer and template, but has no weights to run.
    pub fn preview_gguf(parts: &[(&str, Bytes)]) -> Result<Option<Self>> {
        let files = parts.iter().map(|(name, _)| name.into()).collect();
        Ok(gguf::preview(parts)?.map(|(metadata, tensors)| Self {
            files,
            tensors,
            config: Value::Null,
            gguf: Some(metadata),
        }))
    }

    fn open_gguf(files: Vec<PathBuf>) -> Result<Self> {
        if let Some(absent) = files.iter().find(|file| !file.exists()) {
            return Err(missing_part(&absent.to_string_lossy()));
        }
        let (metadata, tensors) = gguf::open(&files)?;
        Ok(Self { files, tensors, config: Value::Null, gguf: Some(metadata) })
    }

    fn open_safetensors(config: &Path, files: Vec<PathBuf>) -> Result<Self> {
        let config = parse_json(config, &read(config)?)?;
        let mut tensors =
            Tensors { quantization: Quantization::from_config(&config)?, ..Tensors::default() };
        for file in files
            .iter()
            .filter(|file| file.extension().is_some_and(|extension| extension == "safetensors"))
        {
            safetensors_file::read(file, &mut tensors)?;
        }
        Ok(Self { files, tensors, config, gguf: None })
    }

    /// Every file that running the model needs. They share one folder.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// The weights.
    pub fn tensors(&self) -> &Tensors {
        &self.tensors
    }

    /// The content of `config.json`. A GGUF file has [`Checkpoint::gguf`] instead, and gives null.
    pub fn config(&self) -> &Value {
        &self.config
    }

    /// The metadata of a GGUF file.
    pub fn gguf(&self) -> Option<&gguf::Metadata> {
        self.gguf.as_ref()
    }

    /// The content of a small file such as `tokenizer.json`, or `None` if the model has none.
    ///
    /// A GGUF file's metadata is served as `tokenizer.json`, `tokenizer_config.json` (with the
    /// chat template) and `generation_config.json`.
    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let Some(metadata) = &self.gguf else {
            return self
                .files
                .iter()
                .find(|file| file.ends_with(name))
                .map(|file| read(file))
                .transpose();
        };
        Ok(match name {
            "tokenizer.json" => Some(gguf::tokenizer(metadata)?),
            "tokenizer_config.json" => Some(gguf::tokenizer_config(metadata).to_string().into()),
            GENERATION_FILE => Some(gguf::generation_config(metadata).to_string().into()),
            _ => None,
        })
    }

    /// The sampling defaults, keyed as in `generation_config.json`.
    ///
    /// `eos_token_id` lists every id that any config ends a turn on, since they often disagree.
    /// The tokenizer's own end token belongs with them.
    pub fn generation_config(&self) -> Result<Value> {
        let path = self.files[0].with_file_name(GENERATION_FILE);
        let mut generation =
            self.read(GENERATION_FILE)?.map_or(Ok(json!({})), |bytes| parse_json(&path, &bytes))?;
        let mut ids = BTreeSet::new();
        for config in [&generation, &self.config, &self.config["text_config"]] {
            let listed = &config["eos_token_id"];
            ids.extend(
                listed.as_array().into_iter().flatten().chain([listed]).filter_map(Value::as_u64),
            );
        }
        generation["eos_token_id"] = json!(ids);
        Ok(generation)
    }

    /// A short name for how the weights are stored, such as `bf16`, `4-bit` or `Q4_K_M`.
    pub fn quantization(&self) -> String {
        if let Some(name) = self.gguf.as_ref().and_then(gguf::Metadata::file_type) {
            return name.into();
        }
        let declared = &self.tensors.quantization;
        if declared.experts.scheme().is_some() {
            return declared.label();
        }
        let mut bytes = HashMap::new();
        for tensor in self.tensors.by_name.values() {
            *bytes.entry(tensor.format()).or_insert(0) += tensor.region.len;
        }
        let commonest =
            bytes.into_iter().max_by_key(|(_, bytes)| *bytes).and_then(|(format, _)| format);
        commonest.map_or("quantized".into(), quantization::label)
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).map_err(Error::io(path))
}

fn list(folder: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(folder)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .map_err(Error::io(folder))?;
    // macOS leaves `._NAME` files beside the real ones on foreign file systems.
    Ok(entries
        .iter()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| !name.starts_with('.'))
        .collect())
}
