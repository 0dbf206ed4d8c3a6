use emelex_agent::{
    Cancel, Error, FinishReason, LanguageModel, Message, OnDelta, Reply, Request, Result, Role,
    Toolbox, Transcript, async_trait, summarize,
};
use serde_json::json;

use crate::rig::{CONTEXT, Rig, assert_has, calls, say};

fn between<'a>(text: &'a str, before: &str, after: char) -> &'a str {
    text.split_once(before).unwrap().1.split_once(after).unwrap().0
}

#[test]
fn long_output_keeps_both_ends_and_the_rest_can_be_read() {
    let mut rig = Rig::new();
    let told = rig.call("shell", json!({"command": "seq 100000"}));
    assert!(told.starts_with("1\n2\n") && told.ends_with("\n100000") && told.len() <= CONTEXT);
    let (path, line) = (between(&told, "path \"", '"'), between(&told, "start_line ", '.'));
    assert!(
        rig.call("read_file", json!({"path": path, "start_line": line}))
            .starts_with(&format!("{line}\n"))
    );
    assert_eq!(
        rig.call("grep", json!({"path": path, "pattern": "^54321$"})),
        format!("{path}:54321: 54321")
    );
}

#[test]
fn no_result_fails_a_turn_by_its_size() {
    let mut rig = Rig::new();
    rig.write("wide", "世界".repeat(100_000));
    rig.write("tall", "line\n".repeat(100_000));
    assert_has(&rig.call("read_file", json!({"path": "wide"})), &["left out"]);
    assert_has(&rig.call("read_file", json!({"path": "tall"})), &["of 100000. For more"]);
    let reads = (1..30).map(|line| ("read_file", json!({"path": "tall", "start_line": line})));
    assert_eq!(rig.turn([calls(reads), say("Done.")]).unwrap().text, "Done.");
}

#[test]
fn a_long_turn_is_compacted_before_the_context_fills_and_keeps_its_request() {
    let mut rig = Rig::new();
    rig.write("f", "some words\n".repeat(10_000));
    let read = |step: usize| {
        calls([(
            "read_file",
            json!({"path": "f", "start_line": step * 100, "end_line": step * 100 + 80}),
        )])
    };
    rig.watch("Count the words", (1..40).map(read).chain([say("Many.")]), |_, _| {}).unwrap();
    assert_eq!(rig.agent.transcript().messages.len(), 80);
    let requests = rig.model.requests.lock().unwrap();
    let mut rewrites = 0;
    for pair in requests.windows(2) {
        let messages = &pair[1].chat.messages;
        rewrites += usize::from(!messages.starts_with(&pair[0].chat.messages));
        assert_has(&messages[0].content, &["Count the words"]);
        assert_eq!(
            (messages[1].role, messages.last().unwrap().role),
            (Role::Assistant, Role::Tool)
        );
    }
    assert!((3..13).contains(&rewrites), "{rewrites}");
}

#[test]
fn a_transcript_of_any_length_is_summarized_in_pieces() {
    let exchange = |number: usize| {
        [
            Message::user(format!("<{number}> {}", "é ".repeat(number * 30))),
            Message::assistant("Ok."),
        ]
    };
    let transcript = Transcript { messages: (0..200).flat_map(exchange).collect(), summary: None };
    let mut rig =
        Rig::with(Toolbox::default(), |workspace| workspace, |agent| agent.transcript(transcript));
    rig.turn([say("Done.")]).unwrap();
    let summarized = rig.model.summarized.lock().unwrap();
    assert_eq!(summarized.matches('é').count(), (0..200).sum::<usize>() * 30);
}

#[test]
fn a_message_that_cannot_fit_is_refused_and_costs_no_history() {
    let mut rig = Rig::new();
    rig.turn([say("Hi.")]).unwrap();
    let outcome = rig.watch(&"x".repeat(4 * CONTEXT), [say("")], |_, _| {});
    assert!(matches!(outcome, Err(Error::ContextOverflow { .. })));
    assert_eq!((rig.contents(), rig.agent.transcript().covered()), (vec!["Go", "Hi."], 0));
}

#[test]
fn a_model_that_always_reasons_is_given_room_for_its_summary() {
    struct Thinker;
    #[async_trait]
    impl LanguageModel for Thinker {
        fn context_tokens(&self) -> usize {
            32_768
        }

        async fn reply(&self, request: Request, _: &Cancel, _: OnDelta<'_>) -> Result<Reply> {
            let cut = Reply { finish_reason: FinishReason::Length, ..say("") };
            Ok(if request.options.max_tokens > Some(3000) { say("A summary.") } else { cut })
        }
    }
    let transcript = Transcript { messages: vec![Message::user("Hello")], summary: None };
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let summary = runtime.block_on(summarize(&Thinker, &transcript, 1, None, &Cancel::new()));
    assert_eq!(summary.unwrap().text, "A summary.");
}
