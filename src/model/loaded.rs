//! A model that is ready to answer.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::{fmt, panic, thread};

use emelex_engine::{DiskCache, Engine, Head, Settings};
use emelex_models::{Capability, Fit, Lock, Runnable, Snapshot, SnapshotId};
use emelex_plan::{DraftHead, Limits, Plan};
use emelex_prompt::Codec;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::generation::{FinishReason, Generation, GenerationRequest, Reply};
use crate::{Emelex, Error, Result};

/// How many requests run at once. More of them wait in line.
const STEP_OUTPUTS: usize = 32;
/// With more streams than this, a draft head seldom pays and so takes no memory.
const HEAD_SEQUENCES: usize = 4;

/// How to load a model.
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    /// The context to hold, or else fail. Without it, the longest that the model declares and that fits.
    pub context_tokens: Option<NonZeroUsize>,
}

/// A loaded model. Requests from any number of tasks share its steps.
///
/// Dropping it blocks while the prompt cache is written to disk.
pub struct Model {
    pub(crate) engine: Engine,
    pub(crate) codec: Arc<Codec>,
    emelex: Emelex,
    id: SnapshotId,
    fit: Fit,
    has_head: bool,
    pub(crate) state_budget: u64,
    _lease: Lock,
}

/// What an engine must have room for.
pub(crate) struct Sizing {
    pub context: Option<usize>,
    pub sequences: usize,
    pub prompt_cache: bool,
}

impl Model {
    pub(crate) fn load(emelex: &Emelex, snapshot: &Snapshot, sizing: &Sizing) -> Result<Self> {
        Self::load_within(emelex, snapshot, sizing, |fit| Ok(fit.state_budget()))
    }

    /// Loads a model whose sequences get the bytes that `budget` gives, which may also refuse it.
    pub(crate) fn load_within(
        emelex: &Emelex,
        snapshot: &Snapshot,
        sizing: &Sizing,
        budget: impl FnOnce(&Fit) -> Result<u64>,
    ) -> Result<Self> {
        let lease = snapshot.lease()?;
        let runnable = Runnable::open(&snapshot.path())?;
        let (head, fit) = sizing.fit_with_head(emelex, &runnable.model)?;
        let plan = head.map_or(&runnable.model.plan, |head| &head.trunk);
        let state_budget = budget(&fit)?;
        let (engine, codec) = thread::scope(|scope| {
            let reading = scope.spawn(|| runnable.load_codec());
            let program = sizing.compile(emelex, plan, &fit)?;
            let head = head.map(|head| sizing.compile_head(emelex, head)).transpose()?;
            let codec =
                Arc::new(reading.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?);
            let mut settings = sizing.settings(emelex, plan, &fit)?;
            settings.state_budget = state_budget;
            configure(&mut settings, emelex, snapshot.id())?;
            Ok::<_, Error>((
                Engine::with_head(program, head, Some(codec.clone()), settings)?,
                codec,
            ))
        })?;
        Ok(Self {
            engine,
            codec,
            emelex: emelex.clone(),
            id: snapshot.id().clone(),
            fit,
            has_head: runnable.model.head.is_some(),
            state_budget,
            _lease: lease,
        })
    }

    /// Waits for the whole reply. Dropping the future cancels the request.
    pub async fn generate(&self, request: GenerationRequest) -> Result<Reply> {
        Ok(self.stream(request)?.reply().await?)
    }

    /// Asks for a value of a type, and holds the answer to the type's JSON Schema.
    pub async fn extract<T: JsonSchema + DeserializeOwned>(
        &self,
        request: GenerationRequest,
    ) -> Result<T> {
        let reply = self.generate(request.schema(schemars::schema_for!(T).into())).await?;
        if reply.completion.finish_reason != FinishReason::Stop {
            return Err(Error::ExtractionCut { tokens: reply.completion.usage.completion_tokens });
        }
        serde_json::from_str(&reply.text).map_err(Error::Extraction)
    }

    /// Starts a request whose events can be read as they come. Dropping the result cancels it.
    pub fn stream(&self, request: GenerationRequest) -> Result<Generation> {
        Ok(self.engine.submit(
            request.resolve(&self.emelex.config().inference, self.codec.template().is_some()),
        )?)
    }

    /// The text of some tokens, such as those of [`Logprobs`](crate::generation::Logprobs).
    pub fn decode(&self, tokens: &[u32]) -> String {
        self.codec.tokenizer().decode(tokens)
    }

    /// The snapshot that was loaded.
    pub fn id(&self) -> &SnapshotId {
        &self.id
    }

    /// The context, and the memory that it was worked out from.
    pub fn fit(&self) -> &Fit {
        &self.fit
    }

    /// What the model can do.
    pub fn capabilities(&self) -> Vec<Capability> {
        Capability::of(self.codec.template(), self.has_head)
    }
}

/// Applies the user's settings for the cache and for speculation, which benchmarks do without.
fn configure(settings: &mut Settings, emelex: &Emelex, id: &SnapshotId) -> Result<()> {
    let config = &emelex.config().inference;
    settings.speculation = config.speculation.unwrap_or(true);
    settings.prompt_cache &= config.prompt_cache.unwrap_or(true);
    settings.disk = Some(DiskCache {
        folder: emelex.prompt_cache_folder(),
        key: format!("{id} {}", emelex.hardware()?.family()),
        bytes: config.prompt_cache_disk_bytes,
    });
    Ok(())
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("id", &self.id)
            .field("fit", &self.fit)
            .finish_non_exhaustive()
    }
}

impl Sizing {
    pub fn for_use(options: &LoadOptions) -> Self {
        Self { context: options.context_tokens.map(Into::into), sequences: 1, prompt_cache: true }
    }

    pub fn fit(&self, emelex: &Emelex, plan: &Plan, declared: usize) -> Result<Fit> {
        let backend = emelex.hardware()?.backend();
        match self.context {
            Some(asked) if asked > declared => Err(Error::ContextTooLong { asked, declared }),
            Some(asked) => {
                Ok(Fit::exact(plan, backend, &self.limits(emelex, asked)?, self.sequences)?)
            }
            None => {
                let ceiling = emelex
                    .config()
                    .inference
                    .context_tokens
                    .map_or(declared, |ceiling| declared.min(ceiling.get()));
                Ok(Fit::longest(plan, backend, &self.limits(emelex, ceiling)?)?)
            }
        }
    }

    /// The model's draft head if it is to be used, and the fit of all that will be loaded.
    fn fit_with_head<'a>(
        &self,
        emelex: &Emelex,
        model: &'a emelex_architectures::Model,
    ) -> Result<(Option<&'a DraftHead>, Fit)> {
        let plain = self.fit(emelex, &model.plan, model.context)?;
        // Only measurements do without the cache, and they do without speculation too.
        let speculates = self.prompt_cache && emelex.config().inference.speculation != Some(false);
        let Some(head) = model.head.as_ref().filter(|_| speculates) else {
            return Ok((None, plain));
        };
        let resident =
            emelex.hardware()?.backend().resident_bytes(&head.plan, &self.head_limits(emelex)?);
        let bytes = resident + head.plan.footprint().state(HEAD_SEQUENCES * Head::CONTEXT);
        let room = plain.state_budget().saturating_sub(bytes);
        let mut fit = Fit { residency_bytes: plain.residency_bytes + bytes, ..plain };
        if room < fit.state_bytes {
            // A context that is as long as memory allows gives up a quarter at most.
            let shorter = fit.context_tokens - fit.context_tokens / 4;
            fit.state_bytes = model.plan.footprint().state(shorter);
            fit.context_tokens = shorter;
            if self.context.is_some() || room < fit.state_bytes {
                return Ok((None, plain));
            }
        }
        Ok((Some(head), fit))
    }

    fn compile_head(&self, emelex: &Emelex, head: &DraftHead) -> Result<Head> {
        let limits = self.head_limits(emelex)?;
        Ok(Head::new(emelex.hardware()?.backend().compile(&head.plan, &limits)?, head, &limits)?)
    }

    fn head_limits(&self, emelex: &Emelex) -> Result<Limits> {
        Ok(Head::limits(&self.limits(emelex, Head::CONTEXT)?))
    }

    pub fn compile(
        &self,
        emelex: &Emelex,
        plan: &Plan,
        fit: &Fit,
    ) -> Result<Box<dyn emelex_plan::Program>> {
        Ok(emelex.hardware()?.backend().compile(plan, &self.limits(emelex, fit.context_tokens)?)?)
    }

    pub fn settings(&self, emelex: &Emelex, plan: &Plan, fit: &Fit) -> Result<Settings> {
        let mut settings =
            Settings::new(plan, self.limits(emelex, fit.context_tokens)?, fit.state_budget());
        settings.prompt_cache = self.prompt_cache;
        settings.speculation = false;
        // A state that cannot rewind is kept both as it was and as it has become.
        settings.cache_entries = settings.cache_entries.max(2 * self.sequences);
        Ok(settings)
    }

    fn limits(&self, emelex: &Emelex, context: usize) -> Result<Limits> {
        Ok(emelex.hardware()?.limits(context, STEP_OUTPUTS.max(self.sequences)))
    }
}
