//! `/v1/completions`

use emelex_engine::{Options, Prompt};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::fields::TextOrList;
use super::openai::{self, Envelope, Format};
use super::{Api, Fields, Frames, shared};
use crate::ask::Ask;
use crate::error::Result;
use crate::reply::{BlockKind, Reply, Sample, Step};

const OBJECT: &str = "text_completion";
/// The API's own default.
const MAX_TOKENS: usize = 16;

pub(crate) struct Completions {
    envelope: Envelope,
    /// The characters of the tokens whose log-probabilities have been sent.
    offset: usize,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "one text or one list of token ids is needed")]
enum Document {
    Text(String),
    Tokens(Vec<u32>),
    Batch(Box<[Document; 1]>),
}

impl From<Document> for Prompt {
    fn from(document: Document) -> Self {
        match document {
            Document::Text(text) => Self::Text(text),
            Document::Tokens(tokens) => Self::Tokens(tokens),
            Document::Batch(batch) => {
                let [only] = *batch;
                only.into()
            }
        }
    }
}

impl Api for Completions {
    fn read(fields: &Fields) -> Result<(Ask, Self)> {
        fields.refuse("best_of", json!(1), "send a request for each choice")?;
        fields.refuse("echo", json!(false), "only the continuation is given")?;
        fields.refuse("suffix", json!(""), "put the model's own infill tokens in the prompt")?;
        let options = Options {
            max_tokens: fields.get("max_tokens")?.or(Some(MAX_TOKENS)),
            stop: fields.or_default::<TextOrList<String>>("stop")?.0,
            logprobs: fields.get("logprobs")?,
            schema: Format::schema(fields.get("response_format")?, "response_format")?,
            ..Options::default()
        };
        let envelope = Envelope::read(fields, "cmpl-", options.logprobs.is_some())?;
        let ask = shared::ask(fields, fields.require::<Document>("prompt")?.into(), options)?;
        Ok((ask, Self { envelope, offset: 0 }))
    }

    fn whole(&self, reply: &Reply) -> Value {
        let logprobs = self.envelope.samples(reply).map(|samples| logprobs(samples, &mut 0));
        let choice = json!({"text": reply.text_of(&BlockKind::Text), "logprobs": logprobs});
        self.envelope.whole(reply, OBJECT, choice)
    }

    fn stream(&mut self, reply: &Reply, step: Step<'_>, frames: &mut Frames) {
        let text = match step {
            Step::Grew(_, text) => text,
            Step::Waiting | Step::Ended => "",
            Step::Failed(error) => return frames.data(openai::error(error)),
            Step::Accepted | Step::Started | Step::Opened(_) | Step::Closed(_) => return,
        };
        let samples = self.envelope.new_samples(reply);
        let logprobs = samples.map(|samples| logprobs(samples, &mut self.offset));
        self.envelope.send(reply, OBJECT, json!({"text": text, "logprobs": logprobs}), frames);
    }
}

fn logprobs(samples: &[Sample], offset: &mut usize) -> Value {
    let column = |cell: fn(&Sample) -> Value| samples.iter().map(cell).collect::<Value>();
    let offsets = samples.iter().map(|sample| {
        let begun = sample.chosen.bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
        std::mem::replace(offset, *offset + begun)
    });
    json!({
        "tokens": column(|sample| sample.chosen.text().into()),
        "token_logprobs": column(|sample| sample.chosen.logprob.into()),
        "top_logprobs": column(|sample| {
            // Parts of characters all read alike, and the likeliest of them must stay.
            let mut top = Map::new();
            for token in &sample.top {
                top.entry(token.text()).or_insert(token.logprob.into());
            }
            top.into()
        }),
        "text_offset": offsets.collect::<Value>(),
    })
}
