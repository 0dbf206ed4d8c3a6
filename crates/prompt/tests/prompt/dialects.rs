//! Each dialect is detected from a small template, and its calls are read under many splits.

use emelex_prompt::{Chat, Message, Tool};
use serde_json::{Value, json};

use crate::replies::{Parsed, parse};
use crate::vocabulary::codec_with;

pub struct Family {
    /// How the template writes the call `f`, whose first key is `k`.
    call: &'static str,
    pub controls: &'static [&'static str],
}

pub const HERMES: Family = Family {
    call: "<think></think><tool_call>\n{{ f | tojson }}",
    controls: &["<think>", "</think>", "<tool_call>", "</tool_call>"],
};
pub const XML: Family =
    Family { call: "</think><tool_call>\n<function={{ f.name }}>\n<parameter={{ k }}>", ..HERMES };
pub const GLM: Family = Family {
    call: "</think><tool_call>{{ f.name }}<arg_key>{{ k }}",
    controls: &[
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
    ],
};
pub const GEMMA: Family = Family {
    call: "<|channel><|tool_call>call:{{ f.name }}{ {{ k }}:",
    controls: &["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>"],
};
pub const HARMONY: Family = Family {
    call: "<|channel|>analysis<|message|> to=functions.{{ f.name }}<|channel|>",
    controls: &["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"],
};
pub const LLAMA: Family = Family {
    call: "<|end_header_id|>{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
    controls: &["<|python_tag|>"],
};
pub const MISTRAL: Family = Family {
    call: "[THINK][TOOL_CALLS]{{ f.name }}[ARGS]",
    controls: &["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
};
pub const NEMOTRON: Family = Family { call: "</think><TOOLCALL>[{{ f | tojson }}]", controls: &[] };

pub const GENERIC: Family = Family { call: "", controls: &[] };

pub fn tools() -> Vec<Tool> {
    let properties = json!({
        "s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"}, "o": {"$ref": "#/$defs/o"},
        "maybe": {"anyOf": [{"type": "number"}, {"type": "null"}]}, "loop": {"$ref": "#/properties/loop"},
    });
    let parameters =
        json!({"type": "object", "properties": properties, "$defs": {"o": {"type": "object"}}});
    vec![Tool { name: "f".into(), description: "Does it.".into(), parameters }]
}

/// Cuts text at random bytes, and around each of `controls`.
pub fn split(text: &str, controls: &[&str], rng: &mut fastrand::Rng) -> Vec<Vec<u8>> {
    let longest = rng.choice([1, 3, 8, 60]).unwrap();
    let mut pieces: Vec<Vec<u8>> = Vec::new();
    let (mut rest, mut room) = (text.as_bytes(), 0);
    while !rest.is_empty() {
        let control = controls.iter().find(|control| rest.starts_with(control.as_bytes()));
        if control.is_some() || room == 0 {
            pieces.push(Vec::new());
            room = if control.is_some() { 1 } else { rng.usize(1..=longest) };
        }
        pieces
            .last_mut()
            .unwrap()
            .extend(rest.split_off(..control.map_or(1, |control| control.len())).unwrap());
        room -= 1;
    }
    pieces
}

/// Reads a reply to `chat` under `count` random splits, which must all agree.
pub fn read_splits(
    template: &str,
    controls: &[&str],
    chat: &Chat,
    reply: &str,
    cut_off: bool,
    count: usize,
) -> Parsed {
    let mut rng = fastrand::Rng::with_seed(reply.len() as u64);
    let splits: Vec<_> = (0..count).map(|_| split(reply, controls, &mut rng)).collect();
    let control = |piece: &[u8]| controls.iter().position(|control| control.as_bytes() == piece);
    let mut words: Vec<_> = splits
        .concat()
        .into_iter()
        .filter(|piece| piece.len() > 1 && control(piece).is_none())
        .collect();
    words.sort();
    words.dedup();
    let codec = codec_with(template, &words, controls);
    let id = |piece: &Vec<u8>| match control(piece) {
        Some(index) => 256 + words.len() + index,
        None => words.binary_search(piece).map_or(piece[0].into(), |index| 256 + index),
    } as u32;
    let mut results = splits.iter().map(|pieces| {
        parse(
            codec.encode_chat(chat, &[]).unwrap().parser,
            &pieces.iter().map(id).collect::<Vec<_>>(),
            cut_off,
        )
    });
    let first = results.next().unwrap();
    results.for_each(|other| assert_eq!(other, first, "{reply}"));
    first
}

impl Family {
    pub fn template(&self) -> String {
        let start = "{{ tools[0].function.name if tools }}{% for m in messages %}{% for c in m.tool_calls %}";
        [
            start,
            "{% set f = c.function %}{% set k = f.arguments | first %}",
            self.call,
            "{% endfor %}{% endfor %}",
        ]
        .concat()
    }

    /// Reads a reply with the markers as control tokens, and again with them as plain text.
    fn read(&self, reply: &str, cut_off: bool) -> Parsed {
        let [by_id, by_text] = [self.controls, &[]]
            .map(|controls| read_splits(&self.template(), controls, &chat(), reply, cut_off, 12));
        assert_eq!(by_id, by_text, "{reply}");
        by_id
    }

    #[track_caller]
    fn assert_arguments(&self, reply: &str, arguments: Value) {
        assert_eq!(
            self.read(reply, false),
            Parsed { calls: vec![json!(["f", arguments])], ..Parsed::default() },
            "{reply}"
        );
    }
}

fn chat() -> Chat {
    Chat { tools: tools(), ..Chat::new(vec![Message::user("go")]) }
}

#[test]
fn calls_survive_any_split_in_every_dialect() {
    let fragments = [
        "\n",
        "\n\n",
        "    ",
        "\t",
        "é😀",
        "02134",
        "null",
        "\"",
        "\\",
        "{",
        "}",
        ",",
        "a:",
        "<b>",
        "</tool_call>.",
        "</parameter>.",
    ];
    let mut rng = fastrand::Rng::with_seed(11);
    for _ in 0..5 {
        let s: String = (0..rng.usize(..9)).map(|_| rng.choice(fragments).unwrap()).collect();
        let (n, o) = (rng.i32(..), json!({"x": [1.5, "y"]}));
        let a = json!({"s": s, "n": n, "o": o});
        let object = json!({"name": "f", "arguments": a});
        let xml = format!(
            "<tool_call>\n<function=f>\n<parameter=s>\n{s}\n</parameter>\n<parameter=n>\n{n}\n</parameter>\n<parameter=o>\n{o}\n</parameter>\n</function>\n</tool_call>"
        );
        let pairs = [("s", s.clone()), ("n", n.to_string()), ("o", o.to_string())];
        let glm = |gap: &str| {
            let pairs = pairs.each_ref().map(|(k, v)| {
                format!("<arg_key>{k}</arg_key>{gap}<arg_value>{v}</arg_value>{gap}")
            });
            format!("<tool_call>f{gap}{}</tool_call>{gap}", pairs.concat())
        };
        let gemma = format!(
            "<|tool_call>call:f{{s:<|\"|>{s}<|\"|>,n:{n},o:{{x:[1.5,<|\"|>y<|\"|>]}}}}<tool_call|>"
        );
        let think = "<think>\nWhy é\n</think>\n\nNow.\n";
        let harmony = format!(
            "<|channel|>analysis<|message|>Why é<|end|><|start|>assistant<|channel|>commentary<|message|>Now.<|end|>\
             <|start|>assistant to=functions.f<|channel|>commentary json<|message|>{a}<|end|>\
             <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{a}"
        );
        let expected = Parsed {
            reasoning: "Why é".into(),
            text: "Now.".into(),
            calls: vec![json!(["f", a]); 2],
            broken: 0,
        };
        for (family, reply) in [
            (
                HERMES,
                format!(
                    "{think}<tool_call>\n{object}\n</tool_call>\n<tool_call>\n{object}\n</tool_call>"
                ),
            ),
            (XML, format!("{think}{xml}\n{xml}\n")),
            (GLM, format!("{think}{}{}", glm(""), glm("\n"))),
            (GEMMA, format!("<|channel>thought\nWhy é\n<channel|>Now.{gemma}{gemma}")),
            (HARMONY, harmony),
            (MISTRAL, format!("[THINK]Why é[/THINK]Now.[TOOL_CALLS][{object}, {object}]")),
            (
                MISTRAL,
                format!(
                    "[THINK]Why é[/THINK]Now.[TOOL_CALLS]f[ARGS]{a}[TOOL_CALLS]f[CALL_ID]abcdef123[ARGS]{a}"
                ),
            ),
            (NEMOTRON, format!("{think}<TOOLCALL>[{object}, {object}]</TOOLCALL>")),
        ] {
            assert_eq!(family.read(&reply, false), expected, "{reply}");
        }
        for tag in ["", "<|python_tag|>"] {
            LLAMA.assert_arguments(
                &format!("{tag}{}", json!({"name": "f", "parameters": a})),
                a.clone(),
            );
        }
    }
}

#[test]
fn xml_calls_may_lack_tags() {
    for reply in [
        "<function=f>\n<parameter=s>\n  a\n</parameter>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=s>\n  a\n<parameter=n>\n1\n</parameter>\n</tool_call>",
        "<tool_call><function=f><parameter=s>  a</parameter><parameter=n>1\n</function>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=s>\n  a\n</parameter>\n<parameter=n>\n1\n",
    ] {
        XML.assert_arguments(reply, json!({"s": "  a", "n": 1}));
    }
}

#[test]
fn values_take_their_declared_type_or_stay_text() {
    let values = [
        ("s", "02134"),
        ("n", "many"),
        ("b", "True"),
        ("maybe", "None"),
        ("other", "7"),
        ("loop", "1"),
    ];
    let parameters =
        values.map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).concat();
    let expected =
        json!({"s": "02134", "n": "many", "b": true, "maybe": null, "other": "7", "loop": "1"});
    XML.assert_arguments(
        &format!("<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"),
        expected,
    );
    HERMES.assert_arguments(
        r#"<tool_call>{"name": "f", "arguments": "{\"n\": \"3\", \"s\": 4}"}"#,
        json!({"n": 3, "s": "4"}),
    );
    HERMES.assert_arguments(
        "<tool_call>{\"name\": \"f\", \"arguments\": {\"s\": \"a\n\tb\"}}</tool_call>",
        json!({"s": "a\n\tb"}),
    );
}

#[test]
fn gemma_strings_may_lack_delimiters() {
    for value in ["a, {b}<|\"|>", "\"a, {b}\""] {
        GEMMA.assert_arguments(
            &format!("<|tool_call>call:f{{s:{value},n:1}}<tool_call|>"),
            json!({"s": "a, {b}", "n": 1}),
        );
    }
    GEMMA.assert_arguments(
        "<|tool_call>call:f{s:1.50, <|\"|>b<|\"|>: true}<tool_call|>",
        json!({"s": "1.50", "b": true}),
    );
    assert_eq!(
        GEMMA.read(&format!("<|tool_call>call:f{{o:{}<tool_call|>", "[".repeat(300)), false).broken,
        1
    );
}

#[test]
fn garbled_harmony_headers_are_understood() {
    for header in [
        "<|channel|>analysis to=functions.f code",
        "<|channel|>commentary to=functions.f<|channel|>commentary",
        "<|channel|>commentary?to=functions.f?",
        "<|channel|>commentary to=assistant<|constrain|>functions.f",
    ] {
        HARMONY.assert_arguments(&format!("{header}<|message|>{{}}"), json!({}));
    }
    assert_eq!(HARMONY.read("<|channel|>final It is 4.", false).text, "It is 4.");
}

#[test]
fn a_call_ends_the_reasoning() {
    let parsed =
        HERMES.read("<think>\nHmm\n<tool_call>{\"name\": \"f\"}</tool_call>\n</think>", false);
    assert_eq!(
        parsed,
        Parsed { reasoning: "Hmm".into(), calls: vec![json!(["f", {}])], ..Parsed::default() }
    );
}

#[test]
fn a_call_that_is_cut_off_or_unreadable_is_never_given_as_complete() {
    let broken = Parsed { broken: 1, ..Parsed::default() };
    for (family, reply, cut_off) in [
        (XML, "<tool_call>\n<function=f>\n<parameter=s>\nhalf a fi", true),
        (XML, "<tool_call>\n<function=f>\n<parameter=s>\na\n</parameter>\n", true),
        (GLM, "<tool_call>f<arg_key>s</arg_key><arg_value>half", false),
        (HERMES, "<tool_call>{\"name\": \"f\", \"args\": {\"n\": 1}}</tool_call>", false),
        (HARMONY, "<|channel|>commentary to=functions.f<|message|>", true),
        (LLAMA, "{\"name\": \"f\", \"parameters\": {\"s\": \"ha", true),
    ] {
        assert_eq!(family.read(reply, cut_off), broken, "{reply}");
    }
    assert_eq!(LLAMA.read("{\"name\": \"Ada\"}", false).text, "{\"name\": \"Ada\"}");
}

#[test]
fn a_marker_that_is_a_token_is_text_when_spelled_out() {
    let codec = codec_with(&HERMES.template(), &[], HERMES.controls);
    let text = "<think><tool_call>{\"name\": \"f\"}</tool_call>";
    let tokens: Vec<u32> = text.bytes().map(u32::from).collect();
    let parsed = parse(codec.encode_chat(&chat(), &[]).unwrap().parser, &tokens, false);
    assert_eq!(parsed, Parsed { text: text.into(), ..Parsed::default() });
}

#[test]
fn random_markup_reads_the_same_under_any_split() {
    let common = [
        "f",
        "call:f{",
        "}",
        "\"",
        "s:",
        "\n",
        " ",
        "é",
        "<function=f>",
        "<parameter=s>",
        "</parameter>",
        "</function>",
        "to=f",
        "{\"name\":\"f\"}",
    ];
    let mut rng = fastrand::Rng::with_seed(13);
    for family in [HERMES, XML, GLM, GEMMA, HARMONY, LLAMA, MISTRAL] {
        let fragments = [&common, family.controls, family.controls].concat();
        for _ in 0..15 {
            let reply: String = (0..14).map(|_| *rng.choice(&fragments).unwrap()).collect();
            read_splits(&family.template(), family.controls, &chat(), &reply, false, 8);
        }
    }
}
