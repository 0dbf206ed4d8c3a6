//! What a scripted model's tokens become.

use emelex_engine::{Engine, Event, FinishReason, Options, Prompt, Reply, Request, Settings};
use emelex_plan::{Backend, Reference};
use emelex_prompt::{Chat, Message, Thinking, Tool};
use serde_json::json;

use crate::rig::*;

/// A model that, after the last of the cues in its text, recites what goes with that cue.
fn reciter(lines: &'static [(&str, &str)]) -> impl Fn(&[u32]) -> Vec<f32> + use<> {
    let encode = |text| CODEC.tokenizer().encode_bare(text).unwrap();
    let lines: Vec<_> = lines.iter().map(|(cue, line)| (encode(cue), encode(line))).collect();
    move |history| {
        let cued = |end: usize| {
            lines.iter().find(|(cue, _)| history[..end].ends_with(cue)).map(|(_, line)| (end, line))
        };
        let (end, line) = (0..=history.len()).rev().find_map(cued).unwrap();
        only(line[(history.len() - end) % line.len()])
    }
}

/// Asks on every kind of engine; all must agree.
fn ask(lines: &'static [(&str, &str)], thinking: Thinking, options: Options) -> Reply {
    let tools = vec![Tool { name: "f".into(), description: String::new(), parameters: json!({}) }];
    let chat = Chat { tools, thinking, ..Chat::new(vec![Message::user("go")]) };
    let request = Request { prompt: Prompt::Chat(chat), options };
    let [first, others @ ..] = [(Kind::Dense, false), (Kind::Dense, true), (Kind::Hybrid, true)]
        .map(|(kind, ahead)| {
            run(&Rig::scripted(kind, reciter(lines)).ahead(ahead).start().0, request.clone())
        });
    for other in others {
        assert_eq!(
            (&other.completion.tokens, other.completion.usage),
            (&first.completion.tokens, first.completion.usage)
        );
    }
    first
}

fn summary(reply: &Reply) -> (&str, &str, FinishReason) {
    (&reply.reasoning, &reply.text, reply.completion.finish_reason)
}

#[test]
fn events_come_in_order_to_async_code() {
    let (engine, seen) = Rig::scripted(Kind::Dense, reciter(&[(":", "é!<|im_end|>")])).start();
    let prompt = Prompt::Text("A prompt of 20 bytes:"[1..].into());
    let mut generation = engine.submit(Request { prompt, options: Options::default() }).unwrap();
    let mut events = Vec::new();
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        while let Some(event) = generation.next().await {
            events.push(event.unwrap());
        }
    });
    let Some(Event::Completed(completion)) = events.pop() else { panic!("{events:?}") };
    let progress = |processed| Event::Progress { processed, total: 20, cached: 0 };
    assert_eq!(
        events,
        [progress(0), progress(16), progress(20), Event::Text("é".into()), Event::Text("!".into())]
    );
    assert_eq!(
        (completion.finish_reason, completion.usage.completion_tokens),
        (FinishReason::Stop, 4)
    );
    let times = completion.timings;
    assert!([times.submitted, times.started, times.first_token, times.finished].is_sorted());
    assert_eq!(seen.lock().unwrap().logit_entries, 0);
}

#[test]
fn replies_end_where_they_are_told_to() {
    let lines = &[("assistant\n", "one two<|im_end|>")];
    let end = |options| {
        let reply = ask(lines, Thinking::Off, options);
        (reply.text, reply.completion.finish_reason)
    };
    assert_eq!(end(Options::default()), ("one two".into(), FinishReason::Stop));
    assert_eq!(end(up_to(5)), ("one t".into(), FinishReason::Length));
    assert_eq!(
        end(Options { stop: vec!["e t".into()], ..up_to(50) }),
        ("on".into(), FinishReason::Stop)
    );
    assert_eq!(
        end(Options { stop_tokens: vec![b'w'.into()], ..up_to(50) }),
        ("one t".into(), FinishReason::Stop)
    );
    assert_eq!(
        end(Options { ignore_stop_tokens: true, ..up_to(11) }),
        ("one twoone".into(), FinishReason::Length)
    );
}

#[test]
fn a_call_is_reported_only_when_it_is_whole() {
    let lines = &[(
        "assistant\n",
        r#"<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call><|im_end|>"#,
    )];
    let whole = ask(lines, Thinking::Off, Options::default());
    assert_eq!(summary(&whole), ("", "", FinishReason::ToolCalls));
    assert_eq!(json!(whole.message().tool_calls[0].arguments), json!({"a": 1}));
    let cut = ask(lines, Thinking::Off, up_to(20));
    assert_eq!(
        (summary(&cut), cut.tool_calls.len(), cut.broken_calls.len()),
        (("", "", FinishReason::Length), 0, 1)
    );
}

#[test]
fn a_model_that_stops_mid_thought_is_made_to_answer() {
    let lines = &[("<think>\n", "Hmm<|im_end|>"), ("Hmm\n</think>", "\n\nYes<|im_end|>")];
    assert_eq!(
        summary(&ask(lines, Thinking::On, Options::default())),
        ("Hmm", "Yes", FinishReason::Stop)
    );
}

#[test]
fn a_budget_ends_the_reasoning() {
    let lines = &[("<think>\n", "abé"), ("</think>", "\n\nYes<|im_end|>")];
    for (budget, reasoning) in [(0, ""), (2, "ab"), (3, "abé"), (9, "abéabéa")] {
        let reply = ask(
            lines,
            Thinking::On,
            Options { thinking_budget: Some(budget), ..Options::default() },
        );
        assert_eq!(summary(&reply), (reasoning, "Yes", FinishReason::Stop));
    }
    for max_tokens in 0..5 {
        let reply =
            ask(lines, Thinking::On, Options { thinking_budget: Some(0), ..up_to(max_tokens) });
        assert_eq!(
            (reply.completion.tokens.len(), reply.completion.finish_reason),
            (max_tokens, FinishReason::Length)
        );
    }
}

#[test]
fn penalties_follow_their_definitions() {
    let logits = |_: &[u32]| [vec![4.0, 3.0, 2.5], vec![-9.0; VOCABULARY - 3]].concat();
    let (engine, _) = Rig::scripted(Kind::Dense, logits).ahead(true).start();
    let write = |options| run(&engine, tokens(&[0], options)).completion.tokens;
    assert_eq!(write(Options { repetition_penalty: Some(2.0), ..up_to(4) }), [1, 2, 0, 0]);
    assert_eq!(write(Options { presence_penalty: 2.0, ..up_to(5) }), [0, 1, 2, 0, 0]);
    assert_eq!(write(Options { frequency_penalty: 0.8, ..up_to(5) }), [0, 0, 1, 2, 0]);
}

#[test]
fn an_engine_without_a_tokenizer_takes_only_tokens() {
    let plan = plan(Kind::Dense);
    let program = Reference.compile(&plan, &LIMITS).unwrap();
    let engine = Engine::start(program, None, Settings::new(&plan, LIMITS, 1 << 20)).unwrap();
    let reply = run(&engine, tokens(&[1, 2], up_to(7)));
    assert_eq!((reply.text.as_str(), reply.completion.tokens.len()), ("", 7));
    assert!(
        engine.submit(Request { prompt: Prompt::Text("hi".into()), options: up_to(7) }).is_err()
    );
}

#[test]
fn a_grammar_that_begins_in_mid_reply_holds_on_every_kind_of_engine() {
    // The model would write a wrong name, or no JSON, and only then does what is left to it.
    let stubborn = |history: &[u32]| {
        let text = CODEC.tokenizer().decode(history);
        let reply = text.rsplit_once("assistant\n").unwrap().1;
        let next = [("<think>\n", "a"), ("a", "</think>"), ("</think>", "<tool_call>")];
        let wish = next.iter().find(|(cue, _)| reply.ends_with(cue)).map_or("!", |(_, wish)| wish);
        let is_done = reply.ends_with("</tool_call>");
        let mut logits = only(
            CODEC.tokenizer().encode_bare(if is_done { "<|im_end|>" } else { wish }).unwrap()[0],
        );
        (logits[b' ' as usize], logits[b'\n' as usize]) = (-200.0, -200.0);
        logits
    };
    let schema = json!({"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": false});
    let tool = Tool { name: "f".into(), description: String::new(), parameters: schema.clone() };
    for (kind, ahead) in [(Kind::Dense, false), (Kind::Dense, true), (Kind::Hybrid, true)] {
        let (engine, _) = Rig::scripted(kind, stubborn).ahead(ahead).start();
        let ask = |tools: &[Tool], schema| {
            let chat = Chat { tools: tools.into(), ..Chat::new(vec![Message::user("go")]) };
            run(
                &engine,
                Request { prompt: Prompt::Chat(chat), options: Options { schema, ..up_to(60) } },
            )
        };
        // The second time, the first reply is there to draft from.
        for _ in 0..2 {
            let reply = ask(std::slice::from_ref(&tool), None);
            assert_eq!(summary(&reply), ("a", "", FinishReason::ToolCalls));
            assert_eq!(json!(reply.tool_calls[0].arguments), json!({"a": 1}));
            assert_eq!(
                summary(&ask(&[], Some(schema.clone()))),
                ("a", r#"{"a":1}"#, FinishReason::Stop)
            );
        }
    }
}
