//! Reshapes a conversation where a template would refuse it or drop part of it.

use super::Traits;
use crate::dialect::Reasoning;
use crate::{Message, Role, ToolCall};

pub(super) fn adapt(messages: &[Message], traits: &Traits) -> Vec<Message> {
    let mut messages = place_system_messages(messages, traits.capabilities.system_prompt);
    if !traits.parallel_calls {
        messages = one_call_a_message(messages);
    }
    if traits.alternates {
        messages = take_turns(messages);
    }
    for message in &mut messages {
        if traits.short_ids {
            message
                .tool_calls
                .iter_mut()
                .map(|call| &mut call.id)
                .chain(&mut message.tool_call_id)
                .for_each(shorten);
        }
        match traits.dialect.reasoning {
            Some(Reasoning::Harmony)
                if !message.tool_calls.is_empty() && !message.reasoning.is_empty() =>
            {
                message.reasoning = join(&message.reasoning, &std::mem::take(&mut message.content));
            }
            // Some templates would put such an answer on the channel for reasoning.
            Some(Reasoning::Harmony) if !message.reasoning.is_empty() => message.reasoning.clear(),
            Some(dialect) if message.role == Role::Assistant && message.reasoning.is_empty() => {
                lift_reasoning(message, dialect)
            }
            _ => {}
        }
    }
    messages
}

/// Leading ones merge. Later ones stay in place as the user's, so that history only grows.
fn place_system_messages(messages: &[Message], supported: bool) -> Vec<Message> {
    let mut placed: Vec<Message> = Vec::with_capacity(messages.len());
    let mut after_system = false;
    for message in messages {
        let is_system = message.role == Role::System;
        let leads = supported && placed.last().is_none_or(|last| last.role == Role::System);
        let role = if is_system && !leads { Role::User } else { message.role };
        match placed.last_mut() {
            Some(last) if last.role == role && (is_system || after_system) => {
                last.content = join(&last.content, &message.content)
            }
            _ => placed.push(Message { role, ..message.clone() }),
        }
        after_system = is_system;
    }
    placed
}

/// An interrupted turn leaves the user speaking out of turn, so that joins the message before it.
fn take_turns(messages: Vec<Message>) -> Vec<Message> {
    let mut turns: Vec<Message> = Vec::with_capacity(messages.len());
    for message in messages {
        match (turns.last_mut(), message.role) {
            (_, Role::Assistant) if message.content.is_empty() && message.tool_calls.is_empty() => {
            }
            (Some(last), Role::User) if matches!(last.role, Role::User | Role::Tool) => {
                last.content = join(&last.content, &message.content)
            }
            _ => turns.push(message),
        }
    }
    turns
}

/// Turns several calls and their results into a call, its result, the next call, and so on.
fn one_call_a_message(messages: Vec<Message>) -> Vec<Message> {
    let mut split = Vec::with_capacity(messages.len());
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message.tool_calls.len() < 2 {
            split.push(message);
            continue;
        }
        let mut results: Vec<Message> =
            std::iter::from_fn(|| messages.next_if(|next| next.role == Role::Tool)).collect();
        for call in std::mem::take(&mut message.tool_calls) {
            let result =
                results.iter().position(|result| result.tool_call_id.as_ref() == Some(&call.id));
            split.push(Message {
                tool_calls: vec![call],
                ..std::mem::replace(&mut message, Message::assistant(""))
            });
            split.extend(result.map(|index| results.remove(index)));
        }
        split.append(&mut results);
    }
    split
}

/// Some clients send reasoning back inside the answer, where its markers would be plain text.
fn lift_reasoning(message: &mut Message, dialect: Reasoning) {
    let inside = message
        .content
        .strip_prefix(dialect.opener())
        .and_then(|rest| rest.strip_prefix(dialect.label()));
    if let Some((reasoning, answer)) = inside.and_then(|rest| rest.split_once(dialect.closer())) {
        (message.reasoning, message.content) =
            (reasoning.trim_matches('\n').into(), answer.trim_start_matches('\n').into());
    }
}

/// Maps an id to nine letters and digits, the same ones each time.
fn shorten(id: &mut String) {
    if id.len() != ToolCall::ID_LENGTH || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        let fnv = id.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        *id = format!("{:09x}", (fnv ^ (fnv >> 36)) & 0xf_ffff_ffff);
    }
}

pub(super) fn join(first: &str, second: &str) -> String {
    let separator = if first.is_empty() || second.is_empty() { "" } else { "\n\n" };
    [first, separator, second].concat()
}
