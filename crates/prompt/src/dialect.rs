//! The ways in which model families mark their reasoning and their tool calls.

use crate::Tokenizer;

/// How one family marks up its replies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Dialect {
    pub reasoning: Option<Reasoning>,
    pub calls: Option<Calls>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reasoning {
    /// `<think>…</think>`, where the template may put the closer on a line of its own.
    Think { own_line: bool },
    /// `[THINK]…[/THINK]`
    Mistral,
    /// `<|channel>thought\n…<channel|>`
    Gemma,
    /// `<|channel|>analysis<|message|>…<|end|>`
    Harmony,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Calls {
    /// `<tool_call>{"name": "f", "arguments": {…}}</tool_call>`
    Hermes,
    /// `<TOOLCALL>[{"name": "f", "arguments": {…}}]</TOOLCALL>`
    Nemotron,
    /// `{"name": "f", "parameters": {…}}` as the whole reply.
    Llama,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {…}}]`, or `[TOOL_CALLS]f[ARGS]{…}`
    Mistral,
    /// `<tool_call><function=f><parameter=k>v</parameter></function></tool_call>`
    QwenXml,
    /// `<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>`, also Laguna's.
    Glm,
    /// `<|tool_call>call:f{k:<|"|>v<|"|>}<tool_call|>`
    Gemma,
    /// `<|channel|>commentary to=functions.f<|message|>{…}<|call|>`
    Harmony,
    /// `<tool_call>[{"name": "f", "arguments": {…}}]</tool_call>`, where the template has none.
    Generic,
}

/// The markers of a dialect's calls.
pub(crate) struct CallMarkers {
    pub openers: &'static [&'static str],
    pub closers: &'static [&'static str],
    pub inner: &'static [&'static str],
    /// Tokens with which the model hands over to the tools.
    pub stops: &'static [&'static str],
}

impl Dialect {
    /// Every marker that gives a reply its structure.
    pub fn markers(self) -> impl Iterator<Item = &'static str> {
        let reasoning = self.reasoning.into_iter().flat_map(|reasoning| match reasoning {
            Reasoning::Harmony => {
                vec!["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
            }
            _ => vec![reasoning.opener(), reasoning.closer()],
        });
        let calls = self
            .calls
            .map(Calls::markers)
            .into_iter()
            .flat_map(|calls| [calls.openers, calls.closers, calls.inner].concat());
        reasoning.chain(calls)
    }

    /// The markers that are tokens of their own. The generic dialect is taught as plain text.
    pub fn marker_tokens(self, tokenizer: &Tokenizer) -> Vec<(u32, &'static str)> {
        self.native()
            .markers()
            .filter_map(|marker| Some((tokenizer.added_token(marker)?, marker)))
            .collect()
    }

    /// The part that the model's own template has.
    pub fn native(self) -> Self {
        Self { calls: self.calls.filter(|&calls| calls != Calls::Generic), ..self }
    }
}

impl Reasoning {
    pub fn detect(source: &str) -> Option<Self> {
        let own_line = source.contains("\n</think>") || source.contains("\\n</think>");
        let known = [Self::Harmony, Self::Gemma, Self::Mistral, Self::Think { own_line }];
        known.into_iter().find(|dialect| {
            source.contains(dialect.opener())
                || *dialect != Self::Harmony && source.contains(dialect.closer())
        })
    }

    pub fn opener(self) -> &'static str {
        match self {
            Self::Think { .. } => "<think>",
            Self::Mistral => "[THINK]",
            Self::Gemma => "<|channel>",
            Self::Harmony => "<|channel|>analysis<|message|>",
        }
    }

    /// What follows the opener before the reasoning itself.
    pub fn label(self) -> &'static str {
        if self == Self::Gemma { "thought" } else { "" }
    }

    pub fn closer(self) -> &'static str {
        match self {
            Self::Think { .. } => "</think>",
            Self::Mistral => "[/THINK]",
            Self::Gemma => "<channel|>",
            Self::Harmony => "<|end|>",
        }
    }

    /// What to write for a model that must stop reasoning now.
    pub fn forced_end(self, has_tools: bool) -> &'static str {
        match self {
            Self::Think { own_line: true } => "\n</think>",
            Self::Harmony if has_tools => "<|end|><|start|>assistant<|channel|>commentary",
            Self::Harmony => "<|end|><|start|>assistant<|channel|>final<|message|>",
            _ => self.closer(),
        }
    }
}

impl Calls {
    /// Recognises how a template has rendered a call of `name` whose first argument is `key`.
    pub fn detect(rendered: &str, name: &str, key: &str) -> Option<Self> {
        let rendered: String = rendered.split_whitespace().collect();
        let signatures = [
            (Self::Hermes, format!(r#"<tool_call>{{"name":"{name}""#)),
            (Self::Nemotron, format!(r#"<TOOLCALL>[{{"name":"{name}""#)),
            (Self::Llama, format!(r#"<|end_header_id|>{{"name":"{name}","parameters":{{"{key}""#)),
            (Self::Mistral, format!(r#"[TOOL_CALLS][{{"name":"{name}""#)),
            (Self::Mistral, format!("[TOOL_CALLS]{name}[")),
            (Self::QwenXml, format!("<tool_call><function={name}><parameter={key}>")),
            (Self::Glm, format!("<tool_call>{name}<arg_key>{key}")),
            (Self::Gemma, format!("<|tool_call>call:{name}{{{key}:")),
            (Self::Harmony, format!("to=functions.{name}<|channel|>")),
        ];
        signatures
            .into_iter()
            .find(|(_, signature)| rendered.contains(signature))
            .map(|(dialect, _)| dialect)
    }

    pub fn markers(self) -> CallMarkers {
        let plain = CallMarkers {
            openers: &["<tool_call>"],
            closers: &["</tool_call>"],
            inner: &[],
            stops: &[],
        };
        match self {
            Self::Hermes | Self::Generic => plain,
            Self::Nemotron => {
                CallMarkers { openers: &["<TOOLCALL>"], closers: &["</TOOLCALL>"], ..plain }
            }
            Self::Llama => CallMarkers {
                openers: &["<|python_tag|>"],
                closers: &[],
                stops: &["<|eom_id|>"],
                ..plain
            },
            Self::Mistral => CallMarkers {
                openers: &["[TOOL_CALLS]"],
                closers: &[],
                inner: &["[CALL_ID]", "[ARGS]"],
                ..plain
            },
            Self::QwenXml => CallMarkers {
                openers: &["<tool_call>", "<function="],
                closers: &["</function>", "</tool_call>"],
                ..plain
            },
            Self::Glm => CallMarkers {
                inner: &["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
                stops: &["<|observation|>", "<|user|>"],
                ..plain
            },
            Self::Gemma => CallMarkers {
                openers: &["<|tool_call>"],
                closers: &["<tool_call|>"],
                inner: &["<|\"|>"],
                stops: &["<|tool_response>"],
            },
            Self::Harmony => {
                CallMarkers { openers: &[], closers: &[], inner: &[], stops: &["<|call|>"] }
            }
        }
    }
}
