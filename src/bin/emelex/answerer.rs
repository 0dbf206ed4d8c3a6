//! What answers an agent: a local model, the configured endpoint, or another maker's agent.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use emelex::Emelex;
use emelex::agent::{Endpoint, LanguageModel, ModelSource, Thinking};
use emelex::config::Provider;
use emelex::model::{Capability, Selector, Snapshot};
use emelex::workflows::provider::External;
use emelex::workflows::{Mode, Provider as _};

use crate::select;
use crate::terminal::Terminal;

pub const KEY_VARIABLE: &str = "EMELEX_ENDPOINT_KEY";

pub struct Answerer {
    pub model: Arc<dyn LanguageModel>,
    pub source: ModelSource,
    /// Those of a local model.
    capabilities: Option<Vec<Capability>>,
    /// Where the size of its context comes from.
    sizing: &'static str,
}

impl Answerer {
    /// The local model that was named, or else the configured provider's.
    pub fn choose(
        emelex: &Emelex,
        terminal: Terminal,
        named: Option<&Selector>,
        context: Option<NonZeroUsize>,
    ) -> Result<Self> {
        let provider = &emelex.config().provider;
        let snapshot = match (named, provider.kind, &provider.url, &provider.model) {
            (Some(_), ..) | (None, Provider::Local, _, None) => {
                select::model(emelex, terminal, named)?
            }
            (None, Provider::Local, _, Some(model)) => {
                emelex.models()?.resolve(model.parse::<Selector>()?)?
            }
            (None, Provider::Codex | Provider::Claude | Provider::Gemini, ..) => {
                return Self::external(emelex, emelex.external().context("no such provider")?);
            }
            (None, Provider::Endpoint, Some(url), Some(model)) => {
                return Self::endpoint(emelex, url, model, context);
            }
            (None, Provider::Endpoint, ..) => {
                bail!("the endpoint is not set; run `emelex agent endpoint --url URL --model NAME`")
            }
        };
        Self::local(emelex, terminal, &snapshot, context)
    }

    /// The model that a Session began with.
    pub fn reopen(
        emelex: &Emelex,
        terminal: Terminal,
        source: &ModelSource,
        context: Option<NonZeroUsize>,
    ) -> Result<Self> {
        match source {
            ModelSource::Local { snapshot } => {
                let found = emelex.models()?.resolve(snapshot.parse::<Selector>()?);
                let found = found.context("a Session keeps to the model that it began with")?;
                Self::local(emelex, terminal, &found, context)
            }
            ModelSource::External(external) => Self::external(emelex, external.clone()),
            ModelSource::Endpoint { url, model } => {
                // The same model may now be served elsewhere, as by a new job on a cluster.
                let provider = &emelex.config().provider;
                let moved =
                    provider.url.as_ref().filter(|_| provider.model.as_ref() == Some(model));
                Self::endpoint(emelex, moved.unwrap_or(url), model, context)
            }
        }
    }

    /// Settles `auto`, which stays open only where the model itself decides.
    pub fn thinking(&self, asked: Option<Thinking>) -> Result<Thinking> {
        let asked = asked.unwrap_or_default();
        let Some(capabilities) = &self.capabilities else { return Ok(asked) };
        let has = |capability| capabilities.contains(&capability);
        Ok(match asked {
            Thinking::Auto if has(Capability::ThinkingToggle) => Thinking::On,
            _ if has(Capability::ThinkingToggle) || has(Capability::Reasoning) => asked,
            Thinking::On => {
                bail!("{} has no thinking mode; set thinking to auto or off", self.source)
            }
            Thinking::Auto | Thinking::Off => Thinking::Off,
        })
    }

    /// One line for people.
    pub fn describe(&self) -> String {
        let name = match &self.source {
            ModelSource::Local { snapshot } => snapshot.clone(),
            ModelSource::External(_) => return self.source.to_string(),
            ModelSource::Endpoint { url, model } => format!("{model} at {url}"),
        };
        format!("{name}, context of {} tokens ({})", self.model.context_tokens(), self.sizing)
    }

    /// Lets another maker's agent use its tools, under its own sandbox. Until then it only reads.
    pub fn put_to_work(&mut self, emelex: &Emelex, mode: Option<Mode>) -> Result<()> {
        if let ModelSource::External(external) = &self.source {
            self.model = external.working_at(&emelex.site(mode)?)?;
        }
        Ok(())
    }

    fn external(emelex: &Emelex, mut external: External) -> Result<Self> {
        let model = external.model(&emelex.site(Some(Mode::ReadOnly))?)?;
        Ok(Self {
            model,
            source: ModelSource::External(external),
            capabilities: None,
            sizing: "assumed",
        })
    }

    fn local(
        emelex: &Emelex,
        terminal: Terminal,
        snapshot: &Snapshot,
        context: Option<NonZeroUsize>,
    ) -> Result<Self> {
        let model = select::load(emelex, terminal, snapshot, context)?;
        let capabilities = model.capabilities();
        ensure!(
            capabilities.contains(&Capability::Chat),
            "{} has no chat template; choose its instruction-tuned variant, or use `emelex generate`",
            model.id().model()
        );
        let limit = context.or(emelex.config().inference.context_tokens);
        let is_set = limit.is_some_and(|limit| limit.get() == model.fit().context_tokens);
        Ok(Self {
            source: ModelSource::Local { snapshot: model.id().to_string() },
            model: Arc::new(model),
            capabilities: Some(capabilities),
            sizing: if is_set { "configured" } else { "machine-fit" },
        })
    }

    fn endpoint(
        emelex: &Emelex,
        url: &str,
        model: &str,
        context: Option<NonZeroUsize>,
    ) -> Result<Self> {
        let provider = &emelex.config().provider;
        // The key belongs to the configured endpoint, and goes to no other.
        let is_configured = provider.url.as_deref() == Some(url);
        let key = std::env::var(KEY_VARIABLE).ok().filter(|_| is_configured);
        let context = context.or(provider.context_tokens.filter(|_| is_configured));
        let endpoint = Endpoint::new(url, model, key.as_deref())?;
        Ok(Self {
            model: Arc::new(context.map(Into::into).into_iter().fold(endpoint, Endpoint::context)),
            source: ModelSource::Endpoint { url: url.into(), model: model.into() },
            capabilities: None,
            sizing: if context.is_some() { "configured" } else { "configured fallback" },
        })
    }
}
