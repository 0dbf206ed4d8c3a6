//! Perplexity, scored as `llama-perplexity` scores it so that the figures compare.

use std::num::NonZeroUsize;

use serde::Serialize;

use crate::model::{Model, Sizing, Snapshot};
use crate::{Emelex, Error, Result};

/// The shortest chunk with two tokens to score.
const SHORTEST_CHUNK: usize = 6;

/// How to cut up a text.
#[derive(Clone, Copy, Debug)]
pub struct PerplexityOptions {
    /// The length of a chunk. Its first half is context, and its second half is scored.
    pub chunk_tokens: usize,
    /// Stops after this many chunks.
    pub max_chunks: Option<NonZeroUsize>,
}

/// How well a model predicts a text.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Perplexity {
    /// The exponential of the mean negative log-likelihood.
    pub perplexity: f64,
    /// The standard error of that figure.
    pub standard_error: f64,
    /// The chunks that were scored.
    pub chunks: usize,
    /// The tokens that were scored.
    pub scored_tokens: usize,
}

/// Scores `text` in separate chunks, and reports the figure so far after each. A last partial chunk is left out.
pub fn perplexity(
    emelex: &Emelex,
    snapshot: &Snapshot,
    text: &str,
    options: PerplexityOptions,
    mut report: impl FnMut(&Perplexity),
) -> Result<Perplexity> {
    let length = options.chunk_tokens;
    if length < SHORTEST_CHUNK {
        return Err(Error::Bench(format!("a chunk must have at least {SHORTEST_CHUNK} tokens")));
    }
    let model = Model::load(
        emelex,
        snapshot,
        &Sizing { context: Some(length), sequences: 1, prompt_cache: false },
    )?;
    let tokenizer = model.codec.tokenizer();
    let tokens = tokenizer.encode(text.strip_suffix('\n').unwrap_or(text))?;
    if tokens.len() < length {
        return Err(Error::Bench(format!(
            "the text has {} tokens, less than one chunk of {length}; use more text or a shorter chunk",
            tokens.len()
        )));
    }
    let start_token = tokenizer.encode("")?.first().copied();

    let mut logprobs = Vec::new();
    let mut chunks = 0;
    for chunk in tokens.chunks_exact(length).take(options.max_chunks.map_or(usize::MAX, Into::into))
    {
        let mut chunk = chunk.to_vec();
        chunk[0] = start_token.unwrap_or(chunk[0]);
        logprobs.extend(
            model.engine.score(chunk, length / 2 + 1)?.blocking_reply()?.completion.prompt_logprobs,
        );
        chunks += 1;
        report(&Perplexity::of(&logprobs, chunks));
    }
    Ok(Perplexity::of(&logprobs, chunks))
}

impl Perplexity {
    fn of(logprobs: &[f32], chunks: usize) -> Self {
        let count = logprobs.len() as f64;
        let losses = || logprobs.iter().map(|&logprob| -f64::from(logprob));
        let mean = losses().sum::<f64>() / count;
        let variance = losses().map(|loss| (loss - mean).powi(2)).sum::<f64>() / (count - 1.0);
        Self {
            perplexity: mean.exp(),
            standard_error: mean.exp() * (variance / count).sqrt(),
            chunks,
            scored_tokens: logprobs.len(),
        }
    }
}
