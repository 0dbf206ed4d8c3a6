//! A checkpoint's whole text side.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use serde_json::Value;

use crate::dialect::Dialect;
use crate::escape::{BREAK, Escaper};
use crate::grammar::{Constraints, Vocabulary};
use crate::template::Ending;
use crate::{Chat, Error, Files, ReplyParser, Result, SamplingDefaults, Template, Tokenizer};

/// The tokenizer, chat template, stop tokens and sampling defaults of one checkpoint.
pub struct Codec {
    tokenizer: Arc<Tokenizer>,
    template: Option<Template>,
    escaper: Escaper,
    stop_tokens: Vec<u32>,
    defaults: SamplingDefaults,
    pads_first_word: bool,
    /// Only replies with a grammar need it, and it takes a while to build.
    vocabulary: OnceLock<Result<Arc<Vocabulary>>>,
}

/// A prompt, and the parser for what the model will write after it.
pub struct Encoded {
    /// The prompt.
    pub tokens: Vec<u32>,
    /// How many of the tokens come before the generation prompt. The next turn is likely to begin
    /// with them even if the template rewrites this one.
    pub history: usize,
    /// Where each message but the first begins, as far as control tokens show it.
    pub message_starts: Vec<usize>,
    /// Reads the reply.
    pub parser: ReplyParser,
}

impl Codec {
    /// Reads a checkpoint's text files. Only `tokenizer.json` must exist.
    pub fn load(files: &Files) -> Result<Self> {
        let config = files.json("tokenizer_config.json")?;
        let generation = files.json("generation_config.json")?;
        let template = Template::with_config(files, &config)?;
        let tokenizer = Tokenizer::load(files, &config)?;
        let is_markup =
            |spelling: &str| template.as_ref().is_some_and(|template| template.uses(spelling));
        let reasoning = template.as_ref().and_then(|template| template.dialect().reasoning);
        let controls: Vec<_> = tokenizer.control_tokens(is_markup).collect();

        // These sources often disagree, and a model overruns if one is missed.
        let model = files.json("config.json")?;
        let mut stop_tokens: BTreeSet<u32> =
            [&generation, &model, &model["text_config"]].into_iter().flat_map(end_ids).collect();
        let named = files.named_tokens(&config)?;
        let mut spellings: Vec<&str> = ["eos_token", "eot_token"]
            .into_iter()
            .filter_map(|name| named.get(name)?.as_str())
            .collect();
        if let Some(template) = &template {
            spellings.extend(
                template.dialect().calls.into_iter().flat_map(|calls| calls.markers().stops),
            );
            // Some Harmony templates close an answer as they close the reasoning, which ends no reply.
            let turn_end = controls.iter().filter(|(_, spelling)| {
                template.after_answer().starts_with(spelling)
                    && reasoning.is_none_or(|reasoning| reasoning.closer() != *spelling)
            });
            stop_tokens.extend(turn_end.map(|(token, _)| token));
        }
        stop_tokens
            .extend(spellings.into_iter().filter_map(|spelling| tokenizer.added_token(spelling)));

        Ok(Self {
            escaper: Escaper::new(controls.into_iter().map(|(_, spelling)| spelling))?,
            stop_tokens: stop_tokens.into_iter().collect(),
            defaults: SamplingDefaults::read(&generation, reasoning.is_some())?,
            pads_first_word: tokenizer.pads_first_word()?,
            tokenizer: Arc::new(tokenizer),
            template,
            vocabulary: OnceLock::new(),
        })
    }

    /// The tokenizer.
    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    /// The chat template, which base models lack.
    pub fn template(&self) -> Option<&Template> {
        self.template.as_ref()
    }

    /// The tokens that end a reply, in ascending order.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    /// The sampling settings that the checkpoint recommends.
    pub fn defaults(&self) -> SamplingDefaults {
        self.defaults
    }

    /// The text whose tokens [`Codec::encode_chat`] gives.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        Ok(self.render_escaped(chat, Ending::GenerationPrompt)?.replace(BREAK, ""))
    }

    /// Encodes a conversation for the model to answer. The answer ends before any of `stop`.
    pub fn encode_chat(&self, chat: &Chat, stop: &[String]) -> Result<Encoded> {
        let text = self.render_escaped(chat, Ending::GenerationPrompt)?;
        let tokens = self.tokenizer.encode_bare(&text)?;
        // A template may refuse to end on this message, which only costs the hint.
        let history = self.render_escaped(chat, Ending::LastMessage).unwrap_or_default();
        let shared = text.floor_char_boundary(shared_prefix(text.as_bytes(), history.as_bytes()));
        let generation_prompt = &text[shared..];
        let history =
            tokens.len().saturating_sub(self.tokenizer.encode_bare(generation_prompt)?.len());

        let header = tokens.get(history).filter(|&&token| self.tokenizer.is_special(token));
        let message_starts = (1..history).filter(|&index| tokens.get(index) == header).collect();

        let mut dialect = self.dialect();
        dialect.calls = dialect.calls.filter(|_| !chat.tools.is_empty());
        let mut parser =
            ReplyParser::new(self.tokenizer.clone(), dialect, chat.tools.clone(), stop)?;
        parser.resume_after(generation_prompt, self.pads_first_word);
        Ok(Encoded { tokens, history, message_starts, parser })
    }

    /// Gives a new parser the grammars for its tools and for `constraints`.
    ///
    /// Each part of a tool's schema that cannot be enforced is left out, and named in the result.
    pub fn constrain(
        &self,
        parser: &mut ReplyParser,
        constraints: Constraints<'_>,
    ) -> Result<Vec<String>> {
        let build =
            || Vocabulary::new(&self.tokenizer, self.dialect(), &self.stop_tokens).map(Arc::new);
        parser.hold_to(constraints, || self.vocabulary.get_or_init(build).clone())
    }

    /// A parser that takes all tokens as text, which ends before any of `stop`.
    pub fn text_parser(&self, stop: &[String]) -> Result<ReplyParser> {
        ReplyParser::new(self.tokenizer.clone(), Dialect::default(), Vec::new(), stop)
    }

    fn dialect(&self) -> Dialect {
        self.template.as_ref().map(Template::dialect).unwrap_or_default()
    }

    fn render_escaped(&self, chat: &Chat, ending: Ending) -> Result<String> {
        self.template.as_ref().ok_or(Error::NoTemplate)?.render_with(
            chat,
            ending,
            Some(&self.escaper),
        )
    }
}

fn shared_prefix(left: &[u8], right: &[u8]) -> usize {
    left.iter().zip(right).take_while(|(left, right)| left == right).count()
}

fn end_ids(config: &Value) -> impl Iterator<Item = u32> {
    let ids = &config["eos_token_id"];
    let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
    ids.iter().filter_map(|id| id.as_u64()?.try_into().ok())
}
