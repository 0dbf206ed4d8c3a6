//! The coding agent: a model that calls tools, with approvals.

pub use emelex_agent::*;

use crate::model::Model;

#[async_trait]
impl LanguageModel for Model {
    fn context_tokens(&self) -> usize {
        self.engine.context_tokens()
    }

    fn count_tokens(&self, text: &str) -> usize {
        self.engine.count_tokens(text)
    }

    async fn reply(&self, request: Request, cancel: &Cancel, report: OnDelta<'_>) -> Result<Reply> {
        self.engine.reply(request, cancel, report).await
    }
}
