//! Reads a checkpoint as far as can be done without touching a weight.

use std::fs;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use emelex_architectures::Model;
use emelex_checkpoint::{Checkpoint, Quantization, parse_json};
use emelex_plan::Plan;
use emelex_prompt::{Codec, Files, Template};
use serde::Serialize;

use crate::error::AtPath;
use crate::{Capability, Result};

/// The files that a GGUF's metadata stands in for. The first is slow to make, and a template does without.
const GGUF_TEXT_FILES: [&str; 3] =
    ["tokenizer.json", "tokenizer_config.json", "generation_config.json"];

/// What a model is.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Description {
    /// The architecture, such as `llama`.
    pub family: String,
    /// How the weights are stored, such as `bf16`, `4-bit` or `Q4_K_M`.
    pub weights: String,
    /// The longest context that the model was made for.
    pub declared_context: usize,
    /// What it can do.
    pub capabilities: Vec<Capability>,
    /// Its operations, for working out a [`Fit`](crate::Fit). They may have no weights to run with.
    #[serde(skip)]
    pub plan: Plan,
}

/// A checkpoint whose tensors make a plan.
pub struct Runnable {
    /// The plan, and what goes with it.
    pub model: Model,
    pub(crate) checkpoint: Checkpoint,
    path: PathBuf,
}

impl Description {
    /// Describes the folder or GGUF file at `path`.
    pub fn of_checkpoint(path: &Path) -> Result<Self> {
        let runnable = Runnable::open(path)?;
        let text = runnable.text_files(&GGUF_TEXT_FILES[1..])?;
        Self::new(runnable.model, runnable.checkpoint.quantization(), &text)
    }

    /// Describes a folder that has a model's config and template, but need not have its weights.
    pub(crate) fn of_config(folder: &Path) -> Result<Self> {
        let name = Path::new("config.json");
        let config = parse_json(name, &fs::read(folder.join(name)).at(name)?)?;
        Self::new(
            Model::from_config(&config)?,
            Quantization::from_config(&config)?.label(),
            &Files::folder(folder),
        )
    }

    /// Describes a GGUF model from the start of each named part, unless a header goes on past that.
    pub(crate) fn of_gguf_heads(heads: &[(String, Bytes)]) -> Result<Option<Self>> {
        let heads: Vec<_> = heads.iter().map(|(name, head)| (&**name, head.clone())).collect();
        let Some(checkpoint) = Checkpoint::preview_gguf(&heads)? else { return Ok(None) };
        // Making the tokenizer too refuses an unknown kind before the download.
        let text = gguf_text(&checkpoint, &GGUF_TEXT_FILES)?;
        Self::new(Model::load(&checkpoint)?, checkpoint.quantization(), &text).map(Some)
    }

    fn new(model: Model, weights: String, text: &Files) -> Result<Self> {
        let capabilities = Capability::of(Template::load(text)?.as_ref(), model.head.is_some());
        Ok(Self {
            family: model.family.into(),
            weights,
            declared_context: model.context,
            capabilities,
            plan: model.plan,
        })
    }
}

impl Runnable {
    /// Reads the headers of the folder or GGUF file at `path`, and matches every tensor to the plan.
    pub fn open(path: &Path) -> Result<Self> {
        let checkpoint = Checkpoint::open(path)?;
        Ok(Self { model: Model::load(&checkpoint)?, checkpoint, path: path.into() })
    }

    /// Reads the tokenizer, the template and the sampling defaults.
    pub fn load_codec(&self) -> Result<Codec> {
        Ok(Codec::load(&self.text_files(&GGUF_TEXT_FILES)?)?)
    }

    fn text_files(&self, from_gguf: &[&str]) -> Result<Files> {
        if self.checkpoint.gguf().is_some() {
            gguf_text(&self.checkpoint, from_gguf)
        } else {
            Ok(Files::folder(&self.path))
        }
    }
}

fn gguf_text(checkpoint: &Checkpoint, names: &[&str]) -> Result<Files> {
    let mut files = Vec::new();
    for &name in names {
        files.extend(
            checkpoint
                .read(name)?
                .map(|bytes| (name, String::from_utf8_lossy(&bytes).into_owned())),
        );
    }
    Ok(Files::memory(files))
}
