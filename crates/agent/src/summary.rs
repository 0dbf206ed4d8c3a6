//! Summaries of conversations of any length.

use std::fmt::Write;

use crate::output::greatest;
use crate::{
    Cancel, Chat, Error, FinishReason, LanguageModel, Message, Options, Result, Role, Summary,
    Thinking, Transcript, ask,
};

const MOST_REASONED_TOKENS: usize = 16_384;
const INSTRUCTION: &str = "Summarize the conversation above, so that the work can go on from \
    your summary alone. Keep the user's goals and rules, the decisions, the exact file names, \
    commands and numbers, what is done, and what remains. Write only the summary.";

/// Summarizes the first `covers` messages, building on the summary that the transcript has.
///
/// `conversation` is that of [`Options`], so that what this caches is forgotten with the rest.
pub async fn summarize(
    model: &dyn LanguageModel,
    transcript: &Transcript,
    covers: usize,
    conversation: Option<String>,
    cancel: &Cancel,
) -> Result<Summary> {
    let mut text = transcript.summary.as_ref().map(|old| old.text.clone()).unwrap_or_default();
    let context = model.context_tokens();
    let options = Options {
        max_tokens: Some((context / 8).min(1024)),
        temperature: Some(0.0),
        conversation,
        ..Options::default()
    };
    for piece in pieces(model, &transcript.messages[transcript.covered()..covers], context / 2) {
        let earlier =
            if text.is_empty() { text } else { format!("Summary of the start:\n{text}\n\n") };
        let prompt = format!("<conversation>\n{earlier}{piece}</conversation>\n\n{INSTRUCTION}");
        text = ask_briefly(model, prompt, options.clone(), cancel).await?.trim().into();
        if text.is_empty() {
            return Err(Error::EmptySummary);
        }
    }
    Ok(Summary { covers, text })
}

/// The answer to a prompt that holds one of the [`pieces`] of half a context, without reasoning.
///
/// A model that reasons all the same, and so runs out of tokens, is asked again with more.
pub async fn ask_briefly(
    model: &dyn LanguageModel,
    prompt: String,
    options: Options,
    cancel: &Cancel,
) -> Result<String> {
    let chat = Chat { thinking: Thinking::Off, ..Chat::new(vec![Message::user(prompt)]) };
    let mut reply = ask(model, chat.clone(), options.clone(), cancel).await?;
    let has_reasoned = !reply.message.reasoning.is_empty() || reply.message.content.is_empty();
    let max_tokens = Some((model.context_tokens() / 3).min(MOST_REASONED_TOKENS));
    if reply.finish_reason == FinishReason::Length
        && has_reasoned
        && max_tokens > options.max_tokens
    {
        reply = ask(model, chat, Options { max_tokens, ..options }, cancel).await?;
    }
    Ok(reply.message.content)
}

/// Messages as plain text, in pieces of at most `tokens` each. Nothing is left out but reasoning.
pub fn pieces(model: &dyn LanguageModel, messages: &[Message], tokens: usize) -> Vec<String> {
    let mut text = String::new();
    for message in messages {
        let speaker = match message.role {
            Role::System => "Note",
            Role::User => "User",
            Role::Assistant => "Assistant",
            Role::Tool => "Result",
        };
        let _ = writeln!(text, "{speaker}: {}", message.content);
        for call in &message.tool_calls {
            let arguments = serde_json::Value::from(call.arguments.clone());
            let _ = writeln!(text, "(calls {} {arguments})", call.name);
        }
    }
    let (mut pieces, mut rest) = (Vec::new(), text.as_str());
    while !rest.is_empty() {
        let start = |bytes: usize| &rest[..rest.ceil_char_boundary(bytes.max(1))];
        let fits = |bytes| model.count_tokens(start(bytes)) <= tokens;
        let piece = start(greatest(rest.len().min(8 * tokens), fits));
        let line_end = piece.rfind('\n').filter(|&at| at > piece.len() / 2);
        let (piece, after) = rest.split_at(match line_end {
            Some(at) if piece.len() < rest.len() => at + 1,
            _ => piece.len(),
        });
        pieces.push(piece.into());
        rest = after;
    }
    pieces
}
