//! A tokenizer as `llguidance` sees it.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::dialect::Dialect;
use crate::{Error, Result, Tokenizer};

/// Compiles grammars for one model. Control tokens match only where a grammar names them.
pub(crate) struct Vocabulary {
    factory: ParserFactory,
    markers: Vec<(u32, &'static str)>,
}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer, dialect: Dialect, stop_tokens: &[u32]) -> Result<Self> {
        let markers = dialect.marker_tokens(tokenizer);
        // The library needs a stop token, so one past the last stands in where a model has none.
        let spare = tokenizer.size();
        let stops: Vec<u32> =
            stop_tokens.iter().copied().filter(|&token| token < spare).chain([spare]).collect();
        let word = |token: u32| {
            let is_control = tokenizer.is_special(token)
                || stops.contains(&token)
                || markers.iter().any(|&(marker, _)| marker == token);
            let bytes = tokenizer.bytes(token);
            // The library's mark is a byte that valid text never holds.
            if is_control || bytes.is_empty() || bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{token}>").as_bytes()].concat()
            } else {
                bytes
            }
        };
        let words: Vec<Vec<u8>> = (0..=spare).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(spare + 1, stops[0]), &words);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&stops)));
        let mut factory = ParserFactory::new_simple(&environment)
            .map_err(|error| Error::file("tokenizer.json", error))?;
        let limits = factory.quiet().limits_mut();
        // Most tools are never called, so nothing is worked out ahead. The first token pays instead.
        (limits.verbose_errors, limits.precompute_large_lexemes) = (false, false);
        limits.step_lexer_fuel = limits.initial_lexer_fuel;
        Ok(Self { factory, markers })
    }

    pub fn compile(&self, lark: String) -> Result<Matcher> {
        let matcher = Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(lark)));
        matcher.get_error().map_or(Ok(matcher), |cause| Err(Error::schema(cause)))
    }

    /// The token of a marker, unless the model spells it out.
    pub fn marker(&self, spelling: &str) -> Option<u32> {
        self.markers.iter().find(|(_, marker)| *marker == spelling).map(|&(token, _)| token)
    }

    /// Some ordinary tokens that spell `bytes`.
    pub fn spell(&self, bytes: &[u8]) -> Vec<u32> {
        self.factory.tok_env().tok_trie().greedy_tokenize(bytes)
    }
}
