//! `emelex agent`

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use emelex::Emelex;
use emelex::agent::Endpoint;
use emelex::config::{Provider, ProviderConfig};
use emelex::model::Selector;
use emelex::workflows::Mode;
use serde_json::json;

use super::place::mode_parser;
use crate::terminal::{Terminal, table};
use crate::{Usage, record};

#[derive(Args, Default, PartialEq)]
pub struct Agent {
    /// An installed model, a server with OpenAI's API, or an agent's own program; another one starts from blank settings
    #[arg(value_parser = provider_parser())]
    provider: Option<Provider>,
    /// The endpoint's base URL, ending in /v1; its key is read from EMELEX_ENDPOINT_KEY
    #[arg(long)]
    url: Option<String>,
    /// The model, by the provider's name for it
    #[arg(short, long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    model: Option<String>,
    /// The context of the endpoint's model [default: 32768]
    #[arg(long, value_name = "N")]
    context_tokens: Option<NonZeroUsize>,
    /// How hard a model with such a setting thinks
    #[arg(long, value_name = "LEVEL", value_parser = ["none", "minimal", "low", "medium", "high", "xhigh", "max"])]
    reasoning_effort: Option<String>,
    /// Go back to the provider's default model
    #[arg(long, conflicts_with = "model")]
    clear_model: bool,
    /// Go back to the model's default effort
    #[arg(long, conflicts_with = "reasoning_effort")]
    clear_reasoning_effort: bool,
    /// Confine unattended runs [default mode: workspace-write]
    #[arg(long, value_name = "MODE", num_args = 0..=1, require_equals = true, default_missing_value = "workspace-write", value_parser = mode_parser())]
    sandbox: Option<Mode>,
    /// Let unattended runs do all that you can
    #[arg(long, conflicts_with = "sandbox")]
    bypass_sandbox: bool,
}

impl Agent {
    pub fn run(self, emelex: &Emelex, terminal: Terminal) -> Result<()> {
        let mut provider = emelex.config().provider.clone();
        let mode = self.sandbox.or(self.bypass_sandbox.then_some(Mode::DangerFullAccess));
        if self != Self::default() {
            provider = self.applied_to(provider);
            check(emelex, &provider)?;
            emelex.store_provider(&provider)?;
            mode.into_iter().try_for_each(|mode| emelex.store_sandbox_mode(mode))?;
        }
        let mode = mode.unwrap_or(emelex.config().sandbox.mode);
        let settings = [
            ("Provider", Some(provider.kind.to_string())),
            ("URL", provider.url.clone()),
            ("Model", provider.model.clone()),
            ("Context", provider.context_tokens.map(|tokens| format!("{tokens} tokens"))),
            ("Reasoning effort", provider.reasoning_effort.clone()),
            ("Sandbox", Some(mode.to_string())),
        ];
        let rows = settings.into_iter().filter_map(|(name, value)| Some([name.into(), value?]));
        let fields =
            [json!({"provider": provider.kind}), json!(provider), json!({"sandbox": mode})];
        terminal.result(&record("agent", fields), table(&rows.collect::<Vec<_>>()))
    }

    fn applied_to(self, mut provider: ProviderConfig) -> ProviderConfig {
        if let Some(kind) = self.provider.filter(|&kind| kind != provider.kind) {
            provider = ProviderConfig::default();
            provider.kind = kind;
        }
        provider.url = self.url.or(provider.url);
        provider.model = self.model.or(provider.model).filter(|_| !self.clear_model);
        provider.context_tokens = self.context_tokens.or(provider.context_tokens);
        provider.reasoning_effort = self
            .reasoning_effort
            .or(provider.reasoning_effort)
            .filter(|_| !self.clear_reasoning_effort);
        provider
    }
}

fn check(emelex: &Emelex, provider: &ProviderConfig) -> Result<()> {
    match provider.kind {
        Provider::Local | Provider::Codex | Provider::Claude | Provider::Gemini => {
            ensure!(
                provider.url.is_none() && provider.context_tokens.is_none(),
                Usage("--url and --context-tokens belong to `emelex agent endpoint`".into())
            );
            if let (Provider::Local, Some(model)) = (provider.kind, &provider.model) {
                emelex.models()?.resolve(model.parse::<Selector>()?)?;
            }
        }
        Provider::Endpoint => {
            let url = provider.url.as_ref().filter(|_| provider.model.is_some());
            let url = url.ok_or(Usage("an endpoint needs --url URL and --model NAME".into()))?;
            Endpoint::check_url(url).map_err(|error| Usage(error.to_string()))?;
        }
    }
    Ok(())
}

fn provider_parser() -> impl TypedValueParser<Value = Provider> {
    PossibleValuesParser::new(["local", "endpoint", "codex", "claude", "gemini"])
        .try_map(|name| serde_json::from_value(name.into()))
}
