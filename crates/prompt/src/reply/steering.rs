//! Decides, from where a reply stands, which grammar is in force.

use std::sync::Arc;

use super::guide::{Guide, Stage};
use super::lexer::Piece;
use super::{ReplyParser, Section};
use crate::dialect::{Calls, Reasoning};
use crate::grammar::{Constraints, Grammars, Vocabulary};
use crate::{Result, ToolChoice};

impl ReplyParser {
    /// Holds the reply, which must not have begun, to its tools' schemas and to `constraints`.
    pub(crate) fn hold_to(
        &mut self,
        constraints: Constraints<'_>,
        vocabulary: impl FnOnce() -> Result<Arc<Vocabulary>>,
    ) -> Result<Vec<String>> {
        let is_free = constraints.schema.is_none() && *constraints.tool_choice == ToolChoice::Auto;
        if is_free && self.tools.is_empty() {
            return Ok(Vec::new());
        }
        let vocabulary = vocabulary()?;
        let mut grammars = Grammars::compile(&vocabulary, self.dialect, &self.tools, constraints)?;
        let warnings = std::mem::take(&mut grammars.warnings);
        let guide = self.guide.insert(Guide::new(grammars, vocabulary));
        match self.section {
            Section::Header(_) => {
                guide.begin(Stage::Call, &[Piece::Marker("<|start|>")], b"assistant")
            }
            Section::Answer => guide.begin(Stage::Opening, &[], &[]),
            _ => {}
        }
        Ok(warnings)
    }

    /// Whether the next token must be drawn from logits that went through [`Self::mask`].
    pub fn is_constrained(&self) -> bool {
        self.guide.as_ref().is_some_and(Guide::is_active)
    }

    /// Whether any token may bring a grammar into force.
    pub fn has_grammars(&self) -> bool {
        self.guide.is_some()
    }

    /// Sets the logit of each token that may not come next to `-∞`.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        self.guide.as_mut().map_or(Ok(()), |guide| guide.mask(logits))
    }

    /// What to write instead of a token that ends a spelled-out marker and runs on into something
    /// that the grammar after that marker forbids.
    pub fn amendment(&self, token: u32) -> Option<Vec<u32>> {
        let guide = self.guide.as_ref().filter(|guide| !guide.is_active())?;
        let (before, marker, after) = self.lexer.split_at_marker(token)?;
        let opens_call =
            self.dialect.calls.is_some_and(|calls| calls.markers().openers.contains(&marker));
        let is_refused = if opens_call {
            guide.refuses(Stage::Call, &[Piece::Marker(marker)], &after)
        } else {
            self.is_reasoning() && guide.grammars.answer.is_some() && !after.trim_ascii().is_empty()
        };
        is_refused.then(|| guide.spell(&before))
    }

    /// Notes that the grammar in force is complete.
    pub(super) fn end_grammar(&mut self) {
        for piece in self.lexer.flush() {
            self.read(piece);
        }
        if matches!(self.section, Section::Call(_)) {
            self.enter(Section::Answer, "");
            // These dialects have no way to go on after a call.
            self.is_complete |= matches!(self.dialect.calls, Some(Calls::Llama | Calls::Harmony));
        }
        let Some(Guide { grammars, .. }) = &mut self.guide else { return };
        self.is_complete |= if self.has_calls {
            grammars.single_call
        } else {
            grammars.has_schema && self.has_answer
        };
    }

    /// Begins the grammar that applies after a token whose last marker was `marker`.
    pub(super) fn begin_grammar(&mut self, marker: Option<&'static str>, has_ended: bool) {
        let Some(guide) = self.guide.as_mut().filter(|guide| !guide.is_active()) else { return };
        match (&self.section, marker) {
            (_, Some(marker @ ("<|start|>" | "<|channel|>"))) => {
                guide.begin(Stage::Call, &[Piece::Marker(marker)], &self.lexer.held())
            }
            _ if self.dialect.reasoning == Some(Reasoning::Harmony) => {}
            (Section::Call(call), _) if call.has_just_opened() => {
                guide.begin(Stage::Call, call.pieces(), &self.lexer.held())
            }
            (Section::Answer, _) if self.has_answer || self.has_calls => {}
            (Section::Answer, _) if has_ended => guide.begin(Stage::FirstWord, &[], &[]),
            (Section::Answer, _) => guide.begin(Stage::Answer, &[], &[]),
            _ => {}
        }
    }
}
