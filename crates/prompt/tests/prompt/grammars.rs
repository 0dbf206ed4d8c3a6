//! Whatever a model draws under the masks matches the schema, and what it was taught is allowed.

use emelex_prompt::{Chat, Codec, Constraints, Message, Part, ReplyParser, Tool, ToolChoice};
use serde_json::{Value, json};

use crate::dialects::*;
use crate::vocabulary::codec_with;

const FREE: Constraints<'_> =
    Constraints { schema: None, tool_choice: &ToolChoice::Auto, single_call: false };
const SIZE: usize = 300;
/// Tokens that a random model needs to ever finish, and some that straddle markers.
const WORDS: [&str; 7] = ["\n</parameter>\n", "</arg_value>", "<|\"|>", "\"}", ">[", ">x", "é"];

fn schema() -> Value {
    let point = json!({"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"], "additionalProperties": false});
    let properties = json!({
        "text": {"type": "string", "minLength": 2},
        "count": {"type": "integer", "minimum": 3, "maximum": 40},
        "mode": {"enum": ["on", "off"]},
        "code": {"type": ["string", "null"], "pattern": "^[a-c]{3,64}$"},
        "tag": {"type": "string", "minLength": 8, "maxLength": 8},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1, "maxItems": 2},
    });
    json!({"type": "object", "properties": properties, "required": ["text", "count"], "additionalProperties": false, "$defs": {"point": point}})
}

fn matches_schema(value: &Value) -> bool {
    let is_point = |point: &Value| [true, false].iter().any(|x| *point == json!({"x": x}));
    let fits = |(key, value): (&String, &Value)| match key.as_str() {
        "text" => value.as_str().is_some_and(|text| text.chars().count() >= 2),
        "count" => value.as_u64().is_some_and(|count| (3..=40).contains(&count)),
        "tag" => value.as_str().is_some_and(|tag| tag.chars().count() == 8),
        "mode" => value == "on" || value == "off",
        "code" => value.as_str().map_or(value.is_null(), |code| {
            (3..=64).contains(&code.len()) && code.chars().all(|letter| "abc".contains(letter))
        }),
        "points" => value
            .as_array()
            .is_some_and(|points| (1..=2).contains(&points.len()) && points.iter().all(is_point)),
        _ => false,
    };
    value.as_object().unwrap().iter().all(fits)
        && !value["text"].is_null()
        && !value["count"].is_null()
}

fn chat_with(parameters: Value) -> Chat {
    let tool =
        |name: &str, parameters| Tool { name: name.into(), description: String::new(), parameters };
    let tools =
        vec![tool("f", parameters), tool("f2", json!({"type": "object", "properties": {}}))];
    Chat { tools, ..Chat::new(vec![Message::user("go")]) }
}

/// Each family with its markers as control tokens, and again as text.
fn codecs(family: &Family) -> [Codec; 2] {
    [family.controls, &[]].map(|controls| {
        let words = WORDS.iter().filter(|word| !controls.contains(word));
        let words: Vec<_> = words.map(|word| word.as_bytes().into()).collect();
        codec_with(&family.template(), &words, controls)
    })
}

fn parser(codec: &Codec, chat: &Chat, constraints: Constraints<'_>) -> (ReplyParser, Vec<String>) {
    let mut parser = codec.encode_chat(chat, &[]).unwrap().parser;
    let warnings = codec.constrain(&mut parser, constraints).unwrap();
    (parser, warnings)
}

fn allowed(parser: &mut ReplyParser) -> Vec<u32> {
    let mut logits = [0.0; SIZE];
    parser.mask(&mut logits).unwrap();
    (0..SIZE as u32).filter(|&token| logits[token as usize] == 0.0).collect()
}

/// The parts of `reply`, unless a mask forbids one of its tokens.
pub fn follow(codec: &Codec, chat: &Chat, reply: &str) -> Option<Vec<Part>> {
    let (mut parser, mut parts) = (parser(codec, chat, FREE).0, Vec::new());
    for token in codec.tokenizer().encode_bare(reply).unwrap() {
        allowed(&mut parser).contains(&token).then(|| parts.extend(parser.push(token)))?;
    }
    Some([parts, parser.finish(false)].concat())
}

/// Writes `opening`, and then random tokens for as long as a grammar is in force.
fn wander(
    codec: &Codec,
    mut parser: ReplyParser,
    opening: &str,
    rng: &mut fastrand::Rng,
) -> Vec<Part> {
    let opening = codec.tokenizer().encode_bare(opening).unwrap();
    let mut parts: Vec<_> = opening.into_iter().flat_map(|token| parser.push(token)).collect();
    assert!(parser.is_constrained());
    while parser.is_constrained() {
        let mut tokens = allowed(&mut parser);
        let is_structure = |token: &u32| *token > 255 || b"\"}]".contains(&(*token as u8));
        if rng.u8(..4) == 0 && tokens.iter().any(is_structure) {
            tokens.retain(is_structure);
        }
        parts.extend(parser.push(rng.choice(tokens).unwrap()));
    }
    [parts, parser.finish(false)].concat()
}

/// The calls as `(name, arguments)`. Each must have been announced and streamed exactly.
fn calls(parts: &[Part]) -> Vec<(String, Value)> {
    let (mut open, mut json, mut calls) = (None, String::new(), Vec::new());
    for part in parts {
        match part {
            Part::CallStarted { id, name } => (open, json) = (Some((id, name)), String::new()),
            Part::CallArguments(more) => json += more,
            Part::ToolCall(call) => {
                assert_eq!(open.take(), Some((&call.id, &call.name)));
                assert_eq!(json, json!(call.arguments).to_string());
                calls.push((call.name.clone(), json!(call.arguments)));
            }
            Part::BrokenCall(_) => panic!("{parts:?}"),
            _ => {}
        }
    }
    calls
}

/// Each family, how it opens a call, and a call with `TEXT` as its first argument.
const TAUGHT: [(Family, &str, &str); 9] = [
    (
        HERMES,
        "<tool_call>",
        "\n{\"name\": \"f\", \"arguments\": {\"text\": \"TEXT\", \"count\": 7}}\n</tool_call>",
    ),
    (
        GENERIC,
        "<tool_call>",
        "[\n{\"name\": \"f\", \"arguments\": {\"text\": \"TEXT\", \"count\": 7}}\n]</tool_call>",
    ),
    (
        NEMOTRON,
        "<TOOLCALL>",
        r#"[{"name": "f", "arguments": {"text": "TEXT", "count": 7}}]</TOOLCALL>"#,
    ),
    (LLAMA, r#"{"name""#, r#": "f", "parameters": {"text": "TEXT", "count": 7}}"#),
    (MISTRAL, "[TOOL_CALLS]", r#"f[ARGS]{"text": "TEXT", "count": 7}"#),
    (
        XML,
        "<tool_call>",
        "\n<function=f>\n<parameter=text>\nTEXT\n</parameter>\n<parameter=count>\n7\n</parameter>\n</function>\n</tool_call>",
    ),
    (
        GLM,
        "<tool_call>",
        "f<arg_key>text</arg_key><arg_value>TEXT</arg_value><arg_key>count</arg_key><arg_value>7</arg_value></tool_call>",
    ),
    (GEMMA, "<|tool_call>", r#"call:f{count:7,text:<|"|>TEXT<|"|>}<tool_call|>"#),
    (
        HARMONY,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=",
        r#"functions.f <|constrain|>json<|message|>{"text":"TEXT","count":7}"#,
    ),
];

#[test]
fn a_call_that_has_begun_matches_its_schema_whatever_is_drawn() {
    let (mut rng, chat) = (fastrand::Rng::with_seed(4), chat_with(schema()));
    for (family, opening, _) in &TAUGHT {
        for codec in codecs(family) {
            let mut checked = 0;
            for attempt in 0.. {
                if checked >= 3 {
                    break;
                }
                assert!(attempt < 100, "{opening} never leads to `f`");
                let (parser, warnings) = parser(&codec, &chat, FREE);
                assert_eq!(warnings, [""; 0]);
                for (name, arguments) in calls(&wander(&codec, parser, opening, &mut rng)) {
                    let fits = if name == "f2" {
                        arguments == json!({})
                    } else {
                        matches_schema(&arguments)
                    };
                    assert!(fits, "{opening}: {name} {arguments}");
                    checked += usize::from(name == "f");
                }
            }
        }
    }
}

#[test]
fn a_call_as_it_was_taught_is_allowed_and_streams_before_it_ends() {
    let text = "  é <b> {x}, ".repeat(9);
    for (family, opening, rest) in &TAUGHT {
        for codec in codecs(family) {
            let reply = format!("{opening}{}", rest.replace("TEXT", &text));
            let parts = follow(&codec, &chat_with(schema()), &reply).expect(&reply);
            assert_eq!(calls(&parts), [("f".into(), json!({"text": text, "count": 7}))]);
            let pieces = parts.iter().filter(|part| matches!(part, Part::CallArguments(_)));
            assert!(pieces.count() > 50, "{reply}");
            for wrong in [reply.replace('7', "1"), reply.replace("count", "amount")] {
                assert_eq!(follow(&codec, &chat_with(schema()), &wrong), None, "{wrong}");
            }
        }
    }
}

#[test]
fn a_demanded_answer_or_call_is_all_that_can_be_written() {
    let (mut rng, schema, named) =
        (fastrand::Rng::with_seed(6), schema(), ToolChoice::Named("f".into()));
    let thoughts = [
        (HERMES, "<think>a</think>"),
        (GENERIC, ""),
        (LLAMA, ""),
        (GEMMA, "<|channel>thought\na<channel|>"),
        (HARMONY, "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>"),
    ];
    for (family, thought) in thoughts {
        let [codec, _] = codecs(&family);
        let [answer, call] = ["final", "commentary"].map(|channel| {
            if thought.ends_with("<|channel|>") {
                format!("{thought}{channel}")
            } else {
                thought.into()
            }
        });
        for _ in 0..5 {
            let constraints = Constraints { schema: Some(&schema), ..FREE };
            let held = parser(&codec, &Chat::new(vec![Message::user("go")]), constraints).0;
            let texts = wander(&codec, held, &answer, &mut rng).into_iter();
            let text: String = texts
                .filter_map(|part| if let Part::Text(text) = part { Some(text) } else { None })
                .collect();
            assert!(matches_schema(&serde_json::from_str(&text).unwrap()), "{text}");

            let held = parser(
                &codec,
                &chat_with(schema.clone()),
                Constraints { tool_choice: &named, ..FREE },
            )
            .0;
            let calls = calls(&wander(&codec, held, &call, &mut rng));
            assert!(
                matches!(&calls[..], [(name, arguments)] if name == "f" && matches_schema(arguments))
            );
        }
    }
}

#[test]
fn a_marker_that_is_spelled_in_a_held_answer_is_text() {
    let answer = json!({"text": "<tool_call><function=f2></function></tool_call><|channel>a"});
    let (schema, reply) = (json!({"type": "object"}), answer.to_string());
    for family in [HERMES, GENERIC, XML, GLM, GEMMA] {
        let [_, codec] = codecs(&family);
        let constraints = Constraints { schema: Some(&schema), ..FREE };
        let mut held = parser(&codec, &chat_with(schema.clone()), constraints).0;
        let thought = if held.is_reasoning() { "</think>" } else { "" };
        let tokens = codec.tokenizer().encode_bare(&format!("{thought}{reply}")).unwrap();
        let parts = tokens.into_iter().flat_map(|token| held.push(token));
        let texts =
            parts.map(|part| if let Part::Text(text) = part { text } else { panic!("{part:?}") });
        assert_eq!(texts.collect::<String>(), reply);
        assert!(held.stopped());
    }
}

#[test]
fn a_keyword_that_cannot_be_enforced_is_dropped_alone_and_named() {
    let properties = json!({
        "text": {"type": "string", "maxLength": 1_000_000_000}, "count": {"type": "integer", "minimum": 3},
        "empty": {}, "word": {"type": "string", "pattern": "(?=a)"}, "set": {"type": "array", "uniqueItems": true},
    });
    let chat = chat_with(json!({"properties": properties}));
    for (family, opening, rest) in &TAUGHT {
        let [codec, _] = codecs(family);
        let warnings = parser(&codec, &chat, FREE).1;
        assert!(
            matches!(&warnings[..], [only] if only.contains("`pattern` of `word`")),
            "{warnings:?}"
        );
        let reply = format!("{opening}{rest}");
        assert!(follow(&codec, &chat, &reply).is_some(), "{reply}");
        assert!(follow(&codec, &chat, &reply.replace('7', "1")).is_none(), "{reply}");
        for empty in [json!({}), json!(null), json!({"$ref": "#/nowhere"})] {
            assert!(follow(&codec, &chat_with(empty), &reply).is_some(), "{reply}");
        }
    }
}

#[test]
fn an_answer_schema_is_enforced_whole_or_refused() {
    let [codec, _] = codecs(&HERMES);
    let refusal = |constraints: Constraints<'_>| {
        codec.constrain(&mut codec.text_parser(&[]).unwrap(), constraints).unwrap_err().to_string()
    };
    for (schema, cause) in [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (json!({"$ref": "https://example.org/schema"}), "$ref"),
    ] {
        let message = refusal(Constraints { schema: Some(&schema), ..FREE });
        assert!(message.contains(cause), "{message}");
    }
    assert!(
        refusal(Constraints { tool_choice: &ToolChoice::Named("g".into()), ..FREE })
            .contains("`g`")
    );
}

#[test]
fn a_token_that_runs_past_an_opener_is_cut_only_if_the_grammar_refuses_it() {
    let [codec, _] = codecs(&GENERIC);
    let mut parser = parser(&codec, &chat_with(schema()), FREE).0;
    b"<tool_call".iter().for_each(|&byte| drop(parser.push(byte.into())));
    let word = |word| 256 + WORDS.iter().position(|known| *known == word).unwrap() as u32;
    assert_eq!(parser.amendment(word(">x")), Some(vec![b'>'.into()]));
    assert_eq!(parser.amendment(word(">[")), None);
    parser.push(word(">["));
    assert_eq!(allowed(&mut parser), b"\n ]{".map(u32::from));
}

#[test]
fn a_model_that_calls_nothing_goes_on_to_answer() {
    let [codec, _] = codecs(&GENERIC);
    let parts = follow(&codec, &chat_with(schema()), "<tool_call>[]</tool_call>\nA<").unwrap();
    assert_eq!(parts, [Part::Text("A".into()), Part::Text("<".into())]);
    assert_eq!(follow(&codec, &chat_with(schema()), "<tool_call>[]</tool_call><"), None);
}
