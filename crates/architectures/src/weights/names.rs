//! What each kind of checkpoint calls a tensor.

use emelex_checkpoint::Tensors;

use crate::gguf::GgufNames;

/// Where makers and converters put the text model.
const TEXT_PREFIXES: [&str; 6] = [
    "model.",
    "model.language_model.",
    "language_model.model.",
    "backbone.",
    "language_model.backbone.",
    "",
];

const HEAD_PREFIXES: [&str; 3] = ["", "language_model.", "model.language_model."];

/// Other spellings of a part of a name, in checkpoints and in MLX's conversions of them.
const ALIASES: [(&str, &str); 8] = [
    ("mlp.experts.", "mlp.switch_mlp."),
    (".experts.", ".experts.switch_glu."),
    ("mixer.experts.up_proj", "mixer.switch_mlp.fc1"),
    ("mixer.experts.down_proj", "mixer.switch_mlp.fc2"),
    ("mlp.gate.e_score", "mlp.experts.e_score"),
    ("mlp.shared_expert.", "mlp.shared_experts."),
    ("mlp.gate", "mlp.gate.proj"),
    ("embeddings", "embedding"),
];

/// Parts of names that lie outside the text model, or that are computed instead of read.
const FOREIGN: [&str; 11] = [
    "visual",
    "vision_tower",
    "vision_embedder",
    "embed_vision",
    "audio_tower",
    "embed_audio",
    "multi_modal_projector",
    "mtp",
    "rotary_emb",
    "k_scale",
    "v_scale",
];

pub(crate) enum Names {
    Safetensors { text_prefix: &'static str },
    Gguf(GgufNames),
}

impl Names {
    pub fn of_safetensors(tensors: &Tensors) -> Self {
        let holds_layers = |prefix: &&str| {
            let layers = format!("{prefix}layers.");
            tensors.names().any(|name| name.starts_with(&layers))
        };
        Self::Safetensors {
            text_prefix: TEXT_PREFIXES.into_iter().find(holds_layers).unwrap_or(TEXT_PREFIXES[0]),
        }
    }

    /// The stored names that `name` may have. The first is the usual one.
    pub fn candidates<'a>(&'a self, name: &'a str) -> Box<dyn Iterator<Item = String> + 'a> {
        match self {
            Self::Gguf(names) => Box::new(std::iter::once(names.stored(name))),
            Self::Safetensors { .. } if name.starts_with("lm_head") => {
                Box::new(HEAD_PREFIXES.iter().map(move |prefix| format!("{prefix}{name}")))
            }
            Self::Safetensors { .. } if name.starts_with("mtp.") => {
                Box::new(TEXT_PREFIXES.iter().chain(&HEAD_PREFIXES).flat_map(move |prefix| {
                    spellings(name).map(move |name| format!("{prefix}{name}"))
                }))
            }
            Self::Safetensors { text_prefix } => {
                Box::new(spellings(name).map(move |name| format!("{text_prefix}{name}")))
            }
        }
    }

    /// Whether a stored tensor is one that the text model has no use for.
    pub fn is_foreign(&self, stored: &str) -> bool {
        stored.split('.').any(|part| FOREIGN.contains(&part))
            || matches!(self, Self::Gguf(names) if names.is_foreign(stored))
    }
}

/// `name`, then its other spellings.
pub(super) fn spellings(name: &str) -> impl Iterator<Item = String> {
    let aliases = ALIASES
        .iter()
        .filter(|(usual, _)| name.contains(usual))
        .map(|(usual, other)| name.replace(usual, other));
    std::iter::once(name.to_owned()).chain(aliases)
}

/// A stored name without the prefix of the text model.
pub(super) fn without_prefix(stored: &str) -> &str {
    let rests =
        TEXT_PREFIXES.iter().chain(&HEAD_PREFIXES).filter_map(|prefix| stored.strip_prefix(prefix));
    rests.min_by_key(|rest| rest.len()).unwrap_or(stored)
}
