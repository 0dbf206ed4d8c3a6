//! What a model can be asked to do.

use std::fmt;

use emelex_prompt::Template;
use serde::{Serialize, Serializer};

/// One thing that a model can do in Emelex.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Capability {
    /// It reads text.
    TextInput,
    /// It continues text.
    TextGeneration,
    /// It has a chat template.
    Chat,
    /// Its template shows it tools, and its calls can be read back.
    Tools,
    /// Its template has a place for a system message.
    SystemPrompt,
    /// It marks reasoning apart from its answer.
    Reasoning,
    /// Its template shows it its earlier reasoning.
    ReasoningHistory,
    /// Its reasoning can be switched on and off.
    ThinkingToggle,
    /// Its answer can be held to a JSON Schema.
    StructuredOutput,
    /// It has a head for multi-token prediction.
    DraftHead,
}

impl Capability {
    /// The capabilities of a model with this chat template, and with a draft head or without.
    pub fn of(template: Option<&Template>, has_head: bool) -> Vec<Self> {
        let found = template.map(Template::capabilities).unwrap_or_default();
        let all = [
            (Self::TextInput, true),
            (Self::TextGeneration, true),
            (Self::Chat, template.is_some()),
            (Self::Tools, found.tools),
            (Self::SystemPrompt, found.system_prompt),
            (Self::Reasoning, found.reasoning),
            (Self::ReasoningHistory, found.reasoning_history),
            (Self::ThinkingToggle, found.thinking_toggle),
            (Self::StructuredOutput, true),
            (Self::DraftHead, has_head),
        ];
        all.into_iter()
            .filter_map(|(capability, is_present)| is_present.then_some(capability))
            .collect()
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TextInput => "input:text",
            Self::TextGeneration => "task:text_generation",
            Self::Chat => "task:chat",
            Self::Tools => "interaction:tools",
            Self::SystemPrompt => "interaction:system_prompt",
            Self::Reasoning => "interaction:reasoning",
            Self::ReasoningHistory => "interaction:reasoning_history",
            Self::ThinkingToggle => "interaction:thinking_toggle",
            Self::StructuredOutput => "interaction:structured_output",
            Self::DraftHead => "acceleration:mtp",
        })
    }
}

impl Serialize for Capability {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
