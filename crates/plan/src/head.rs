//! A model's own head for multi-token prediction.

use crate::{Features, Matrix, Plan};

/// A small model that guesses the token after the next one.
///
/// Its [input](crate::Op::Input) for each token is that token's row of `embedding`, and then the
/// features that predicted the token: the main model's, or its own if it guessed the token.
#[derive(Clone, Debug)]
pub struct DraftHead {
    /// The main model, with [`Features::EveryToken`].
    pub trunk: Plan,
    /// The head, with [`Features::WantedRows`]. It may have logits for the lower token ids only.
    pub plan: Plan,
    /// One row for each token id.
    pub embedding: Matrix,
}

impl DraftHead {
    /// Pairs two plans that each end with a projection to logits.
    pub fn new(model: &Plan, head: &Plan, embedding: Matrix) -> crate::Result<Self> {
        let (trunk, plan) =
            (model.with_features(Features::EveryToken)?, head.with_features(Features::WantedRows)?);
        let fits = |plan: &Plan| {
            let features = plan.features().map(|(value, _)| plan.width(value));
            features.map(|width| embedding.cols() + width) == head.input_width()
        };
        if !(fits(&trunk) && fits(&plan) && plan.rewinds_freely())
            || plan.width(plan.output()) > embedding.rows().min(model.vocabulary())
        {
            return Err(crate::Error::Inconsistent("a draft head does not fit its model".into()));
        }
        Ok(Self { trunk, plan, embedding })
    }
}
