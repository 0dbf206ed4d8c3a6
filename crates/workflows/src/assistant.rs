//! Turns and questions that ride out rate limits and outages.

use std::sync::Arc;
use std::time::Duration;

use emelex_agent::{Cancel, Chat, LanguageModel, Message, Options, Tool, ask};
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::{Error, Event, Observer, Provider, Result, Site};

const FIRST_BACKOFF: Duration = Duration::from_secs(15);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30 * 60);
/// Over a day in all, which outlasts a daily quota.
const MAX_RETRIES: u32 = 60;
const RATE_LIMITS: [&str; 9] = [
    "429",
    "529",
    "rate limit",
    "rate_limit",
    "usage limit",
    "hit your limit",
    "quota",
    "overloaded",
    "too many requests",
];
const OUTAGES: [&str; 9] = [
    "500",
    "502",
    "503",
    "504",
    "connect",
    "timed out",
    "unavailable",
    "server is running",
    "stream",
];

/// A provider, with all that is needed to wait on it. Its methods block.
pub struct Assistant {
    pub(crate) provider: Box<dyn Provider>,
    pub(crate) cancel: Cancel,
    pub(crate) observer: Observer,
    /// Until it has, an outage is more likely a wrong address, and is not waited out.
    pub(crate) has_answered: bool,
    runtime: Runtime,
}

impl Assistant {
    /// `cancel` stops whatever is being done, and `observer` is told of it.
    pub fn new(provider: Box<dyn Provider>, cancel: Cancel, observer: Observer) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { provider, cancel, observer, has_answered: false, runtime })
    }

    pub(crate) fn report(&self, event: Event) {
        (self.observer)(event);
    }

    /// One turn of a fresh agent, whose events also go to `log`. Gives its final answer.
    pub(crate) fn turn(
        &mut self,
        site: &Site,
        (instructions, prompt): (&str, &str),
        tool: Option<Arc<dyn Tool>>,
        mut log: impl FnMut(&emelex_agent::Event) + Send,
    ) -> Result<String> {
        let tool = tool.filter(|_| !self.provider.is_external());
        let mut agent = self.provider.agent(site, instructions)?.tools(tool).build();
        let report = |event| {
            log(&event);
            (self.observer)(Event::Agent(event));
        };
        let turn = self.runtime.block_on(agent.turn(prompt, &self.cancel, report))?;
        self.has_answered = true;
        Ok(turn.text)
    }

    /// One answer without tools, held to `schema` where the model can be.
    pub(crate) fn ask(
        &mut self,
        site: &Site,
        prompt: &str,
        schema: Option<Value>,
    ) -> Result<String> {
        let mut chat = Chat::new(vec![Message::user(prompt)]);
        schema.iter().for_each(|schema| chat.show_schema(schema));
        let options = Options { schema, ..Options::default() };
        for failures in 0.. {
            let model = self.provider.model(site)?;
            let reply =
                self.runtime.block_on(ask(&*model, chat.clone(), options.clone(), &self.cancel));
            drop(model);
            match reply {
                Ok(reply) => {
                    self.has_answered = true;
                    return Ok(reply.message.content);
                }
                Err(error) => self.back_off(error.into(), failures)?,
            }
        }
        unreachable!("backing off gives up long before the count overflows")
    }

    pub(crate) fn model(&mut self, site: &Site) -> Result<Arc<dyn LanguageModel>> {
        self.provider.model(site)
    }

    /// Waits before the next try if `error` is one that passes, and otherwise gives it back.
    pub(crate) fn back_off(&mut self, error: Error, failures: u32) -> Result<()> {
        let Some(pause) = pause_after(&error, failures, self.has_answered) else {
            return Err(error);
        };
        self.report(Event::warning(format!("{error}; trying again in {} s", pause.as_secs())));
        self.block_on(async { tokio::time::sleep(pause).await })
    }

    /// Runs a task until it ends or the run is stopped.
    pub(crate) fn block_on<T>(&self, task: impl Future<Output = T>) -> Result<T> {
        self.runtime.block_on(self.cancel.run_until_cancelled(task)).ok_or(Error::Cancelled)
    }
}

fn pause_after(error: &Error, failures: u32, has_answered: bool) -> Option<Duration> {
    let Error::Agent(error @ (emelex_agent::Error::Endpoint(_) | emelex_agent::Error::Model(_))) =
        error
    else {
        return None;
    };
    let text = error.to_string().to_lowercase();
    let is_number =
        |phrase: &str| text.split(|char: char| !char.is_alphanumeric()).any(|word| word == phrase);
    let mentions = |phrases: &[&str]| {
        phrases.iter().any(|it| if it.len() == 3 { is_number(it) } else { text.contains(it) })
    };
    let passes = mentions(&RATE_LIMITS) || has_answered && mentions(&OUTAGES);
    (passes && failures < MAX_RETRIES)
        .then(|| (FIRST_BACKOFF * (1 << failures.min(10))).min(LONGEST_BACKOFF))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_waited_out_and_outages_only_once_the_provider_has_answered() {
        let pause = |text: &str, failures, has_answered| {
            let error = emelex_agent::Error::Model(text.into()).into();
            pause_after(&error, failures, has_answered).map(|pause| pause.as_secs())
        };
        assert_eq!(
            [0, 1, 30, 60].map(|it| pause("HTTP 429", it, false)),
            [Some(15), Some(30), Some(1800), None]
        );
        assert_eq!([false, true].map(|it| pause("Connection refused", 0, it)), [None, Some(15)]);
        assert_eq!(pause("401 from port 14290: log in", 0, true), None);
    }
}
