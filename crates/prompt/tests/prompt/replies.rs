use emelex_prompt::{Chat, Message, Part, ReplyParser, Thinking};
use serde_json::{Value, json};

use crate::vocabulary::codec;

/// All that a parser gave, with the calls as `[name, arguments]`.
#[derive(Debug, Default, PartialEq)]
pub struct Parsed {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<Value>,
    pub broken: usize,
}

pub fn parse(mut parser: ReplyParser, tokens: &[u32], cut_off: bool) -> Parsed {
    let mut parts: Vec<_> = tokens.iter().flat_map(|&token| parser.push(token)).collect();
    parts.extend(parser.finish(cut_off));
    let mut parsed = Parsed::default();
    for part in parts {
        match part {
            Part::Text(text) => parsed.text += &text,
            Part::Reasoning(text) => parsed.reasoning += &text,
            Part::ToolCall(call) => parsed.calls.push(json!([call.name, call.arguments])),
            Part::CallStarted { .. } | Part::CallArguments(_) => {}
            Part::BrokenCall(_) => parsed.broken += 1,
        }
    }
    parsed
}

fn read(thinking: Thinking, stop: &[&str], reply: &str) -> [String; 2] {
    let codec = codec();
    let stop: Vec<_> = stop.iter().map(|stop| stop.to_string()).collect();
    let parser = codec
        .encode_chat(&Chat { thinking, ..Chat::new(vec![Message::user("")]) }, &stop)
        .unwrap()
        .parser;
    let parsed = parse(parser, &codec.tokenizer().encode_bare(reply).unwrap(), false);
    [parsed.reasoning, parsed.text]
}

#[test]
fn any_bytes_stream_as_they_decode_whole() {
    let codec = codec();
    let mut rng = fastrand::Rng::with_seed(5);
    for _ in 0..500 {
        let mut bytes = (0..6)
            .map(|_| rng.choice(['a', '\n', 'é', '語', '😀', '\u{fffd}']).unwrap())
            .collect::<String>()
            .into_bytes();
        if rng.bool() {
            bytes[rng.usize(..6)] = rng.u8(..);
            bytes.pop();
        }
        let tokens: Vec<u32> = bytes.iter().map(|&byte| byte.into()).chain([100_000]).collect();
        assert_eq!(
            parse(codec.text_parser(&[]).unwrap(), &tokens, true).text,
            String::from_utf8_lossy(&bytes)
        );
    }
}

#[test]
fn text_is_held_only_while_it_may_be_a_stop_string() {
    let mut parser = codec().text_parser(&["ab".into()]).unwrap();
    let text = |text: &str| vec![Part::Text(text.into())];
    assert_eq!(
        b"xacabz".map(|byte| parser.push(byte.into())),
        [text("x"), vec![], text("ac"), vec![], vec![], vec![]]
    );
    assert!(parser.stopped());
}

#[test]
fn stop_strings_apply_to_the_answer_alone() {
    assert_eq!(
        read(Thinking::On, &["END"], "to the END\n</think>\n\nEN then END more"),
        ["to the END", "EN then "]
    );
    assert_eq!(read(Thinking::Off, &["END"], "almost EN"), ["", "almost EN"]);
}

#[test]
fn markers_in_an_answer_are_quotations() {
    let answer = "Write <think>x</think> or <tool_call>.\n";
    assert_eq!(read(Thinking::Off, &[], answer), ["", answer]);
    assert_eq!(read(Thinking::Off, &[], "<think>\n a\n\nb\n</think>\n\n  c"), [" a\n\nb", "  c"]);
}
