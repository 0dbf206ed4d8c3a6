//! Self-attention, as nearly every family has it.

use std::sync::Arc;

use emelex_plan::{Attention, Cache, CacheId, Linear, Op, Rope, Value};

use super::{Net, select};
use crate::Result;
use crate::config::Config;

#[derive(Clone)]
pub(crate) struct SelfAttention {
    pub heads: usize,
    pub key_heads: usize,
    pub head_dim: usize,
    pub window: Option<usize>,
    pub scale: f32,
    pub rope: Option<Arc<Rope>>,
    /// The `beta` and `period` of [`Op::PositionScale`], for the queries.
    pub position_scale: Option<(f32, usize)>,
    /// Whether `q_norm` and `k_norm` come before the rotation.
    pub head_norms: bool,
    pub sinks: bool,
    pub input_bias: bool,
    pub output_bias: bool,
}

impl SelfAttention {
    /// Full attention without positions, sized by the usual settings.
    pub fn new(config: &Config) -> Result<Self> {
        let heads = config.size("num_attention_heads")?;
        let head_dim = config
            .optional("head_dim", Config::size)?
            .unwrap_or(config.size("hidden_size")? / heads);
        let biased = config.flag("attention_bias")?;
        Ok(Self {
            heads,
            key_heads: config.optional("num_key_value_heads", Config::size)?.unwrap_or(heads),
            head_dim,
            window: None,
            scale: (head_dim as f32).sqrt().recip(),
            rope: None,
            position_scale: None,
            head_norms: false,
            sinks: false,
            input_bias: biased,
            output_bias: biased,
        })
    }

    /// Attention over `window`, with the rotary positions that `config` gives such a layer.
    pub fn rotary(net: &mut Net<'_>, config: &Config, window: Option<usize>) -> Result<Self> {
        let plain = Self::new(config)?;
        let rope = net.rope(
            if window.is_some() { "sliding_attention" } else { "full_attention" },
            plain.head_dim,
        )?;
        Ok(Self { window, rope: Some(rope), ..plain })
    }

    pub fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    pub fn key_width(&self) -> usize {
        self.key_heads * self.head_dim
    }

    /// The whole block, from its input to its output projection.
    pub fn apply(&self, net: &mut Net<'_>, x: Value) -> Result<Value> {
        let projections = self.projections(net, x, self.query_width())?;
        let inputs = net.project_each(x, projections)?;
        let (mixed, _) = self.attend(net, inputs)?;
        self.output(net, mixed)
    }

    /// The weights for queries, keys and values.
    pub fn projections(&self, net: &Net<'_>, x: Value, query_rows: usize) -> Result<[Linear; 3]> {
        let parts =
            [("q_proj", query_rows), ("k_proj", self.key_width()), ("v_proj", self.key_width())];
        let [query, key, value] = net.linears(x, "qkv_proj", parts, self.input_bias)?;
        if !net.conventions().rotary_pairs_adjacent {
            return Ok([query, key, value]);
        }
        let (dim, half) = (self.head_dim, self.head_dim.div_ceil(2));
        let stored_row = |row: usize| row / dim * dim + row % dim % half * 2 + row % dim / half;
        let pair_halves =
            |linear: &Linear| select(linear, (0..linear.weight.rows()).map(stored_row));
        Ok([pair_halves(&query)?, pair_halves(&key)?, value])
    }

    /// Attends over a new cache, which later layers may share.
    pub fn attend(
        &self,
        net: &mut Net<'_>,
        [query, key, value]: [Value; 3],
    ) -> Result<(Value, CacheId)> {
        let query = self.position(net, query, "q_norm")?;
        let key = self.position(net, key, "k_norm")?;
        let cache = net.plan.cache(Cache {
            heads: self.key_heads,
            head_dim: self.head_dim,
            window: self.window,
        });
        Ok((self.mix(net, query, Some((key, value)), cache)?, cache))
    }

    /// Attends over the keys and values of an earlier layer.
    pub fn attend_shared(&self, net: &mut Net<'_>, query: Value, cache: CacheId) -> Result<Value> {
        let query = self.position(net, query, "q_norm")?;
        self.mix(net, query, None, cache)
    }

    pub fn output(&self, net: &mut Net<'_>, mixed: Value) -> Result<Value> {
        net.project(mixed, "o_proj", net.hidden, self.output_bias)
    }

    fn position(&self, net: &mut Net<'_>, heads: Value, norm: &str) -> Result<Value> {
        let input =
            if self.head_norms { net.head_norm(heads, norm, self.head_dim)? } else { heads };
        self.rope.clone().map_or(Ok(input), |rope| net.push(Op::Rope { input, rope }))
    }

    fn mix(
        &self,
        net: &mut Net<'_>,
        mut query: Value,
        append: Option<(Value, Value)>,
        cache: CacheId,
    ) -> Result<Value> {
        if let Some((beta, period)) = self.position_scale {
            query = net.push(Op::PositionScale { input: query, beta, period })?;
        }
        let sinks = self.sinks.then(|| net.vector("sinks", self.heads)).transpose()?;
        net.push(Op::Attention(Attention { query, append, cache, scale: self.scale, sinks }))
    }
}
