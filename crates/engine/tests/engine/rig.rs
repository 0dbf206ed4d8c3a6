//! Tiny plans, a scripted model, and a program that watches and disturbs another.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::sync::{Arc, LazyLock, Mutex};

use emelex_engine::{Engine, Head, Options, Prompt, Reply, Request, Settings};
use emelex_plan::format::random_matrix;
use emelex_plan::host::{Chunk, HostProgram, Machine};
use emelex_plan::*;
use emelex_prompt::Codec;

pub const VOCABULARY: usize = 262;
pub const LIMITS: Limits =
    Limits { step_tokens: 16, step_outputs: 4, context: 400, paranoid: false };
pub static CODEC: LazyLock<Arc<Codec>> = LazyLock::new(|| Arc::new(crate::vocabulary::codec()));

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Dense,
    Windowed,
    Hybrid,
}

pub fn plan(kind: Kind) -> Plan {
    let matrix =
        |rows, cols, seed| random_matrix(rows, cols, Format::Dense(Float::F32), seed, 0.5).unwrap();
    let mut builder = PlanBuilder::default();
    let cache = builder.cache(Cache {
        heads: 1,
        head_dim: 16,
        window: (kind == Kind::Windowed).then_some(8),
    });
    let mut push = |op| builder.push(op).unwrap();
    let mut input = push(Op::Embed { table: matrix(VOCABULARY, 16, 1) });
    if kind == Kind::Hybrid {
        input = push(Op::Convolution(Convolution {
            input,
            taps: 3,
            weight: [0.9; 48].into(),
            bias: None,
        }));
    }
    attend_and_predict(builder, input, cache, matrix(VOCABULARY, 16, 2)).unwrap()
}

pub fn attend_and_predict(
    mut builder: PlanBuilder,
    input: Value,
    cache: CacheId,
    weight: Matrix,
) -> Result<Plan> {
    let mut push = |op| builder.push(op).unwrap();
    let rope =
        Arc::new(Rope { head_dim: 16, frequencies: vec![1.0, 0.3, 0.1, 0.01], magnitude: 1.0 });
    let query = push(Op::Rope { input, rope });
    let input = push(Op::Attention(Attention {
        query,
        append: Some((query, input)),
        cache,
        scale: 0.3,
        sinks: None,
    }));
    let input = push(Op::Norm { input, group: 16, weight: None, eps: 1e-6 });
    push(Op::Linear { input, linear: Linear { weight, bias: None } });
    builder.finish()
}

/// A model whose logits are a function of the tokens so far.
struct Scripted<F>(F, Vec<f32>);

impl<F: Fn(&[u32]) -> Vec<f32> + Send> Machine for Scripted<F> {
    type State = Vec<u32>;
    const STATE_TAG: &'static str = "scripted";

    fn run(&mut self, chunks: &mut [Chunk<'_, Vec<u32>>]) -> Result<&[f32]> {
        self.1.clear();
        for chunk in chunks {
            chunk.state.extend(chunk.tokens);
            for later in (0..chunk.outputs).rev() {
                self.1.extend(self.0(&chunk.state[..chunk.state.len() - later]));
            }
        }
        Ok(&self.1)
    }

    fn truncate(&mut self, state: &mut Vec<u32>, length: usize) -> Result<()> {
        state.truncate(length);
        Ok(())
    }

    fn export(&self, _: &Vec<u32>, _: usize, _: &mut dyn Write) -> Result<()> {
        unreachable!("no scripted model has a folder")
    }

    fn import(&mut self, _: usize, _: &mut dyn Read) -> Result<Vec<u32>> {
        unreachable!("no scripted model has a folder")
    }
}

pub fn only(token: u32) -> Vec<f32> {
    (0..VOCABULARY as u32).map(|other| if other == token { 0.0 } else { -100.0 }).collect()
}

/// Runs before each step is submitted, and may refuse it.
pub type Hook = Box<dyn FnMut(&[Entry<'_>]) -> Result<()> + Send>;

#[derive(Debug, Default)]
pub struct Seen {
    pub live: HashSet<StateId>,
    pub peak_bytes: u64,
    pub steps: usize,
    pub widest_step: usize,
    pub tokens_fed: usize,
    pub fed_unseen: usize,
    pub logit_entries: usize,
}

pub struct Rig {
    inner: Box<dyn Program>,
    footprint: Footprint,
    pub settings: Settings,
    pub runs_ahead: bool,
    pub hook: Hook,
    /// Runs before each state is written.
    pub on_export: Box<dyn FnMut() + Send>,
    pub seen: Arc<Mutex<Seen>>,
}

impl Rig {
    pub fn reference(kind: Kind, limits: Limits) -> Self {
        let plan = plan(kind);
        Self::new(Reference.compile(&plan, &limits).unwrap(), &plan, limits)
    }

    pub fn scripted(kind: Kind, script: impl Fn(&[u32]) -> Vec<f32> + Send + 'static) -> Self {
        let plan = plan(kind);
        Self::new(
            Box::new(HostProgram::new(Scripted(script, Vec::new()), &plan, &LIMITS)),
            &plan,
            LIMITS,
        )
    }

    pub fn new(inner: Box<dyn Program>, plan: &Plan, limits: Limits) -> Self {
        let (footprint, settings) = (plan.footprint(), Settings::new(plan, limits, u64::MAX));
        Self {
            inner,
            footprint,
            settings,
            runs_ahead: false,
            hook: Box::new(|_| Ok(())),
            on_export: Box::new(|| {}),
            seen: Arc::default(),
        }
    }

    pub fn ahead(self, runs_ahead: bool) -> Self {
        Self { runs_ahead, ..self }
    }

    pub fn start(self) -> (Engine, Arc<Mutex<Seen>>) {
        self.start_with(None)
    }

    pub fn start_with(self, head: Option<Head>) -> (Engine, Arc<Mutex<Seen>>) {
        let (settings, seen) = (self.settings.clone(), self.seen.clone());
        (Engine::with_head(Box::new(self), head, Some(CODEC.clone()), settings).unwrap(), seen)
    }

    /// Holds the first step back until the returned sender is dropped, so that requests pile up.
    pub fn gate(&mut self) -> flume::Sender<()> {
        let (sender, receiver) = flume::bounded(0);
        let mut hook = std::mem::replace(&mut self.hook, Box::new(|_| Ok(())));
        self.hook = Box::new(move |step| {
            receiver.recv().ok();
            hook(step)
        });
        sender
    }

    fn track(&mut self, new: Option<StateId>) {
        let mut seen = self.seen.lock().unwrap();
        seen.live.extend(new);
        let bytes = seen
            .live
            .iter()
            .map(|&state| self.footprint.state(self.inner.length(state).unwrap()))
            .sum();
        seen.peak_bytes = seen.peak_bytes.max(bytes);
    }
}

impl Program for Rig {
    fn create(&mut self) -> Result<StateId> {
        self.inner.create().inspect(|&state| self.track(Some(state)))
    }

    fn fork(&mut self, state: StateId) -> Result<StateId> {
        self.inner.fork(state).inspect(|&state| self.track(Some(state)))
    }

    fn release(&mut self, state: StateId) {
        assert!(self.seen.lock().unwrap().live.remove(&state));
        self.inner.release(state);
    }

    fn length(&self, state: StateId) -> Result<usize> {
        self.inner.length(state)
    }

    fn truncate(&mut self, state: StateId, length: usize) -> Result<()> {
        self.inner.truncate(state, length)
    }

    fn export(&mut self, state: StateId, sink: &mut dyn Write) -> Result<()> {
        (self.on_export)();
        self.inner.export(state, sink)
    }

    fn import(&mut self, source: &mut dyn Read) -> Result<StateId> {
        self.inner.import(source).inspect(|&state| self.track(Some(state)))
    }

    fn submit(&mut self, step: &[Entry<'_>]) -> Result<()> {
        (self.hook)(step)?;
        self.inner.submit(step)?;
        self.track(None);
        let mut seen = self.seen.lock().unwrap();
        seen.steps += 1;
        seen.widest_step = seen.widest_step.max(step.len());
        for entry in step {
            seen.tokens_fed += entry.token_count();
            seen.fed_unseen += usize::from(matches!(entry.feed, Feed::Sampled));
            seen.logit_entries += usize::from(matches!(entry.want, Want::Logits { .. }));
        }
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Output>> {
        self.inner.collect()
    }

    fn features(&self, row: usize) -> &[f32] {
        self.inner.features(row)
    }

    fn runs_ahead(&self) -> bool {
        self.runs_ahead
    }
}

pub fn up_to(max_tokens: usize) -> Options {
    Options { max_tokens: Some(max_tokens), ..Options::default() }
}

pub fn tokens(prompt: &[u32], options: Options) -> Request {
    Request { prompt: Prompt::Tokens(prompt.into()), options }
}

pub fn run(engine: &Engine, request: Request) -> Reply {
    engine.submit(request).unwrap().blocking_reply().unwrap()
}
