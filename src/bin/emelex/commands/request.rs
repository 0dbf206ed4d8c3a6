//! The flags that `generate` and `chat` share.

use std::num::NonZeroUsize;

use anyhow::Result;
use clap::Args;
use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use emelex::Emelex;
use emelex::agent::Overrides;
use emelex::generation::{GenerationRequest, Message, Options, Thinking};
use emelex::model::{Model, Selector};

use crate::answerer::Answerer;
use crate::terminal::Terminal;
use crate::{Usage, select};

#[derive(Args)]
pub struct RequestArgs {
    /// REPO, NAMESPACE/REPO[:QUANT], local:NAME or a snapshot id; a missing Hub model is downloaded
    #[arg(short, long, value_name = "REF")]
    model: Option<Selector>,
    /// Standing instructions for the model
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// The longest reply, reasoning included [default: until the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,
    /// The context to hold [default: the longest that the model declares and that fits]
    #[arg(long, value_name = "N")]
    pub context_tokens: Option<NonZeroUsize>,
    /// Whether the model reasons before it answers [default: auto]
    #[arg(long, value_name = "MODE", value_parser = thinking_parser())]
    thinking: Option<Thinking>,
    /// Close the reasoning after this many tokens
    #[arg(long, value_name = "N")]
    thinking_budget: Option<usize>,
    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    #[command(flatten)]
    sampling: SamplingArgs,
}

#[derive(Args)]
#[command(
    next_help_heading = "Sampling (by default, as configured or as the checkpoint recommends)"
)]
struct SamplingArgs {
    /// Divides the logits; 0 takes the likeliest token
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Keep this many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Keep the likeliest tokens that hold this share of the probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep tokens at least this likely, relative to the likeliest
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Scale down the logits of tokens seen before; 1 changes nothing
    #[arg(long, value_name = "FACTOR")]
    repetition_penalty: Option<f32>,
    /// Subtract this from the logit of each token already in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Subtract this from a token's logit for each time that it is in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Make sampling repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl RequestArgs {
    /// Selects and loads the model, after checking the flags, which is quicker.
    pub fn load(&self, emelex: &Emelex, terminal: Terminal, options: &Options) -> Result<Model> {
        check(options)?;
        let snapshot = select::model(emelex, terminal, self.model.as_ref())?;
        select::load(emelex, terminal, &snapshot, self.context_tokens)
    }

    /// Opens the model of a new agent, and settles what that agent is told and how it samples.
    pub fn begin(&self, emelex: &Emelex, terminal: Terminal) -> Result<(Answerer, Overrides)> {
        check(&self.options())?;
        let answerer =
            Answerer::choose(emelex, terminal, self.model.as_ref(), self.context_tokens)?;
        let thinking = answerer.thinking(self.thinking.or(emelex.config().inference.thinking))?;
        let overrides =
            Overrides { system: self.system.clone(), options: self.options(), thinking };
        Ok((answerer, overrides))
    }

    /// Whether any flag asks for what a Session settles when it begins.
    pub fn has_settings(&self) -> bool {
        self.model.is_some()
            || self.system.is_some()
            || self.thinking.is_some()
            || self.options() != Options::default()
    }

    /// The messages that come before the user's first.
    pub fn opening(&self) -> Vec<Message> {
        self.system.iter().map(Message::system).collect()
    }

    pub fn options(&self) -> Options {
        let sampling = &self.sampling;
        Options {
            max_tokens: self.max_tokens.map(Into::into),
            thinking_budget: self.thinking_budget,
            stop: self.stop.clone(),
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            repetition_penalty: sampling.repetition_penalty,
            presence_penalty: sampling.presence_penalty.unwrap_or_default(),
            frequency_penalty: sampling.frequency_penalty.unwrap_or_default(),
            seed: sampling.seed,
            ..Options::default()
        }
    }

    pub fn with_thinking(&self, request: GenerationRequest) -> GenerationRequest {
        self.thinking.into_iter().fold(request, GenerationRequest::thinking)
    }
}

fn check(options: &Options) -> Result<(), Usage> {
    options.validate().map_err(|error| Usage(error.to_string()))
}

fn thinking_parser() -> impl TypedValueParser<Value = Thinking> {
    PossibleValuesParser::new(["auto", "on", "off"])
        .try_map(|mode| serde_json::from_value(mode.into()))
}
