//! Follows a reply with whichever grammar applies. Between grammars the model writes freely.

use std::sync::Arc;

use llguidance::Matcher;

use super::lexer::Piece;
use crate::grammar::{Grammars, Vocabulary};
use crate::{Error, Result};

pub(super) struct Guide {
    pub grammars: Grammars,
    vocabulary: Arc<Vocabulary>,
    active: Option<Active>,
}

struct Active {
    matcher: Matcher,
    /// Whether it ends as soon as it may, though it could go on.
    is_brief: bool,
}

/// Which of the [`Grammars`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Call,
    Opening,
    Answer,
    FirstWord,
}

impl Guide {
    pub fn new(grammars: Grammars, vocabulary: Arc<Vocabulary>) -> Self {
        Self { grammars, vocabulary, active: None }
    }

    pub fn is_active(&self) -> bool {
        self.active.is_some()
    }

    pub fn holds_answer(&self) -> bool {
        self.grammars.has_schema
    }

    /// Puts a grammar in force, if the reply has it and it accepts what is already `written`.
    pub fn begin(&mut self, stage: Stage, written: &[Piece], held: &[u8]) {
        let is_brief = stage == Stage::FirstWord;
        self.active = self.after(stage, written, held).map(|matcher| Active { matcher, is_brief });
    }

    /// Whether a grammar that the reply has would refuse to begin in this way.
    pub fn refuses(&self, stage: Stage, written: &[Piece], held: &[u8]) -> bool {
        self.grammar(stage).is_some() && self.after(stage, written, held).is_none()
    }

    pub fn spell(&self, bytes: &[u8]) -> Vec<u32> {
        self.vocabulary.spell(bytes)
    }

    /// Takes a token, and says whether it completed the grammar in force.
    pub fn advance(&mut self, token: u32) -> bool {
        let Some(Active { matcher, is_brief }) = &mut self.active else { return false };
        // A matcher that has failed stays in force, and the next mask reports why.
        let is_complete = matcher.consume_token(token).is_ok()
            && (matcher.is_stopped() || *is_brief && matcher.is_accepting().unwrap_or(false));
        self.active.take_if(|_| is_complete).is_some()
    }

    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let Some(active) = &mut self.active else { return Ok(()) };
        let allowed = active.matcher.compute_mask_or_eos().map_err(Error::schema)?;
        let words = allowed.as_slice().iter().chain(std::iter::repeat(&0));
        for (logits, word) in logits.chunks_mut(32).zip(words) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        Ok(())
    }

    fn grammar(&self, stage: Stage) -> Option<&Matcher> {
        let grammars = &self.grammars;
        match stage {
            Stage::Call => grammars.call.as_ref(),
            Stage::Opening => grammars.opening.as_ref().or(grammars.answer.as_ref()),
            Stage::Answer => grammars.answer.as_ref(),
            Stage::FirstWord => grammars.first_word.as_ref(),
        }
    }

    fn after(&self, stage: Stage, written: &[Piece], held: &[u8]) -> Option<Matcher> {
        let mut matcher = self.grammar(stage)?.clone();
        let tokens = written.iter().flat_map(|piece| {
            let marker = matches!(piece, Piece::Marker(_)).then(|| piece.as_str());
            marker
                .and_then(|marker| self.vocabulary.marker(marker))
                .map_or_else(|| self.spell(piece.as_str().as_bytes()), |token| vec![token])
        });
        let tokens: Vec<u32> = tokens.chain(self.spell(held)).collect();
        (matcher.try_consume_tokens(&tokens).ok()? == tokens.len()).then_some(matcher)
    }
}
