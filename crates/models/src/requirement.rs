//! What a search can ask of a model.

use std::fmt;
use std::str::FromStr;

use bytesize::ByteSize;

use crate::{Capability, Error, Fit, Result};

/// One condition on a model, which can be checked before its weights are fetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Requirement {
    /// Its config and template show this capability.
    Capability(Capability),
    /// The Hub lists it among MLX models.
    Mlx,
    /// Its repository advertises image input.
    ImageInput,
    /// Its repository advertises audio input.
    AudioInput,
    /// Its repository advertises translation.
    Translation,
    /// A quantity is this or less.
    AtMost(Quantity, u64),
    /// A quantity is this or more.
    AtLeast(Quantity, u64),
}

/// A field of a model's [`Fit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "`Fit` explains them")]
pub enum Quantity {
    WeightsBytes,
    ResidencyBytes,
    ContextTokens,
}

impl Quantity {
    /// Every quantity.
    pub const ALL: [Self; 3] = [Self::WeightsBytes, Self::ResidencyBytes, Self::ContextTokens];

    fn of(self, fit: &Fit) -> u64 {
        match self {
            Self::WeightsBytes => fit.weights_bytes,
            Self::ResidencyBytes => fit.residency_bytes,
            Self::ContextTokens => fit.context_tokens as u64,
        }
    }
}

impl Requirement {
    /// Every requirement that is a plain name.
    pub const NAMED: [Self; 13] = [
        Self::Capability(Capability::TextInput),
        Self::ImageInput,
        Self::AudioInput,
        Self::Capability(Capability::TextGeneration),
        Self::Capability(Capability::Chat),
        Self::Translation,
        Self::Capability(Capability::Tools),
        Self::Capability(Capability::SystemPrompt),
        Self::Capability(Capability::Reasoning),
        Self::Capability(Capability::ReasoningHistory),
        Self::Capability(Capability::ThinkingToggle),
        Self::Capability(Capability::StructuredOutput),
        Self::Mlx,
    ];

    /// The Hub's tags of which a repository must have one, if that is all the evidence there is.
    pub fn tags(self) -> &'static [&'static str] {
        match self {
            Self::Mlx => &["mlx"],
            Self::ImageInput => &["image-text-to-text", "any-to-any"],
            Self::AudioInput => &["audio-text-to-text", "any-to-any"],
            Self::Translation => &["translation"],
            _ => &[],
        }
    }

    /// Names the first requirement on a quantity that `fit` does not meet.
    pub fn check_fit(all: &[Self], fit: &Fit) -> Result<(), String> {
        first_unmet(all, |requirement| match requirement {
            Self::AtMost(quantity, most) => quantity.of(fit) <= most,
            Self::AtLeast(quantity, least) => quantity.of(fit) >= least,
            _ => true,
        })
    }

    pub(crate) fn check_tags(all: &[Self], has: impl Fn(&str) -> bool) -> Result<(), String> {
        first_unmet(all, |one| one.tags().is_empty() || one.tags().iter().any(|tag| has(tag)))
    }

    pub(crate) fn check_capabilities(all: &[Self], has: &[Capability]) -> Result<(), String> {
        first_unmet(all, |one| !matches!(one, Self::Capability(needed) if !has.contains(&needed)))
    }
}

fn first_unmet(all: &[Requirement], is_met: impl Fn(Requirement) -> bool) -> Result<(), String> {
    let unmet = all.iter().find(|requirement| !is_met(**requirement));
    unmet.map_or(Ok(()), |unmet| Err(format!("it does not meet {unmet}")))
}

impl FromStr for Requirement {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bound = |sign, make: fn(Quantity, u64) -> Self| {
            let (name, amount) = text.split_once(sign)?;
            let quantity = Quantity::ALL.into_iter().find(|one| one.to_string() == name.trim())?;
            Some(make(quantity, amount.trim().parse::<ByteSize>().ok()?.as_u64()))
        };
        let named = Self::NAMED.into_iter().find(|named| named.to_string() == text.trim());
        named
            .or_else(|| bound("<=", Self::AtMost))
            .or_else(|| bound(">=", Self::AtLeast))
            .ok_or_else(|| Error::InvalidRequirement(text.into()))
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Capability(capability) => capability.fmt(f),
            Self::Mlx => f.write_str("acceleration:mlx"),
            Self::ImageInput => f.write_str("input:image"),
            Self::AudioInput => f.write_str("input:audio"),
            Self::Translation => f.write_str("task:translation"),
            Self::AtMost(quantity, most) => write!(f, "{quantity}<={most}"),
            Self::AtLeast(quantity, least) => write!(f, "{quantity}>={least}"),
        }
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::WeightsBytes => "weights_bytes",
            Self::ResidencyBytes => "residency_bytes",
            Self::ContextTokens => "context_tokens",
        })
    }
}
