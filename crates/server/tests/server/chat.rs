//! Chat completions, plain completions and the list of models.

use serde_json::{Value, json};

use crate::rig::*;

fn tools() -> Value {
    json!({"tools": [{"type": "function", "function": {"name": "weather", "parameters": city_schema()}}]})
}

#[test]
fn a_reply_has_its_text_reasoning_and_exact_usage() {
    let rig = Rig::new();
    let request = with(&saying("<think>\nHm</think>Grüß"), json!({"reasoning_effort": "high"}));
    let reply = rig.post(CHAT, &request).json(200);
    let message = &reply["choices"][0]["message"];
    assert_eq!([&message["reasoning_content"], &message["content"]], ["Hm", "Grüß"]);
    assert_eq!([&reply["model"], &reply["choices"][0]["finish_reason"]], ["local:a", "stop"]);

    // A token is a byte, but for four control tokens in the prompt and two in the reply.
    let prompt = 4 + "user\n«<think>\nHm</think>Grüß»\nassistant\n\n".len();
    let usage = &reply["usage"];
    assert_eq!([&usage["prompt_tokens"], &usage["completion_tokens"]], [prompt, 10]);
    assert_eq!(usage["total_tokens"], prompt + 10);
    assert_eq!(usage["completion_tokens_details"]["reasoning_tokens"], 3);
    assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], 0);
    let again = rig.post(CHAT, &request).json(200);
    assert_eq!(again["usage"]["prompt_tokens_details"]["cached_tokens"], prompt - 1);
    assert_eq!(rig.metric("completion_tokens_total"), 20.0);
}

#[test]
fn any_text_is_the_same_streamed_and_whole_in_every_api() {
    let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(5));
    let pieces = ["a", "é", "🦀", "\n\ndata: x", "\r", "\"", "\\", " b", "\u{2028}", "\0"];
    let places = [
        ("/choices/0/message/content", "/choices/0/delta/content"),
        ("/choices/0/text", "/choices/0/text"),
        ("/output/0/content/0/text", "/delta"),
        ("/content/0/text", "/delta/text"),
    ];
    for _ in 0..8 {
        let middle: String = (0..8).map(|_| random.choice(pieces).unwrap()).collect();
        let text = format!("({middle})");
        for ((path, request), (whole, piece)) in every_api(&text).into_iter().zip(places) {
            assert_eq!(joined(&[rig.post(path, &request).json(200)], whole), text);
            assert_eq!(joined(&Vec::from_iter(rig.stream(path, &request)), piece), text);
        }
    }
}

#[test]
fn streamed_calls_have_indices_ids_and_arguments_in_pieces() {
    let city = "Oslo".repeat(10);
    let request = with(&saying(&CALL.replace("Oslo", &city).repeat(2)), tools());
    let request = with(&request, json!({"stream_options": {"include_usage": true}}));
    let events: Vec<_> = Rig::new().stream(CHAT, &request).collect();
    let [first, .., finish, usage, done] = &events[..] else { panic!("{events:?}") };
    assert_eq!(first["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(finish["choices"][0]["finish_reason"], "tool_calls");
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "tool_calls");
    assert!(usage["choices"] == json!([]) && usage["usage"]["total_tokens"].is_u64());
    assert_eq!(done, "[DONE]");

    let calls = events.iter().filter_map(|event| event.pointer("/choices/0/delta/tool_calls/0"));
    let ids = [0, 1].map(|index| {
        let pieces: Vec<_> = calls.clone().filter(|call| call["index"] == index).cloned().collect();
        assert!(pieces.len() > 2);
        assert_eq!(joined(&pieces, "/function/name"), "weather");
        let arguments: Value = joined(&pieces, "/function/arguments").parse().unwrap();
        assert_eq!(arguments, json!({"city": city}));
        pieces[0]["id"].as_str().unwrap().to_owned()
    });
    assert_ne!(ids[0], ids[1]);
}

#[test]
fn a_call_and_its_result_make_a_round_trip() {
    let rig = Rig::new();
    let mut request = with(&saying(&format!("{CALL}»«It is {{result}}.")), tools());
    let message = rig.post(CHAT, &request).json(200)["choices"][0]["message"].take();
    assert_eq!(message["content"], Value::Null);
    let result =
        json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "cold"});
    request["messages"].as_array_mut().unwrap().extend([message, result]);
    assert_eq!(
        rig.post(CHAT, &request).json(200)["choices"][0]["message"]["content"],
        "It is cold."
    );
}

#[test]
fn a_call_that_is_cut_off_is_not_offered_and_is_tolerated_in_history() {
    let rig = Rig::new();
    let mut request =
        with(&with(&saying(&format!("{CALL}»«Again")), tools()), json!({"max_tokens": 45}));
    let choice = rig.post(CHAT, &request).json(200)["choices"][0].take();
    assert_eq!(choice["finish_reason"], "length");
    assert_eq!(choice["message"]["tool_calls"], Value::Null);

    let call = json!({"id": "1", "function": {"name": "weather", "arguments": "{\"city\": \"O"}});
    request["messages"].as_array_mut().unwrap().extend([
        json!({"role": "assistant", "content": null, "tool_calls": [call]}),
        json!({"role": "user", "content": "Go on"}),
    ]);
    assert_eq!(rig.post(CHAT, &request).json(200)["choices"][0]["message"]["content"], "Again");
}

#[test]
fn the_choice_of_tools_is_enforced() {
    let rig = Rig::new();
    let calls = |script: &str, more| {
        let reply = rig.post(CHAT, &with(&with(&saying(script), tools()), more)).json(200);
        reply["choices"][0]["message"]["tool_calls"].as_array().map_or(0, Vec::len)
    };
    // The script would not call, but goes along once the first token is forced.
    let reluctant = CALL.replacen("<tool_call>", "No, thanks.", 1);
    assert_eq!(calls(&reluctant, json!({})), 0);
    assert_eq!(calls(&reluctant, json!({"tool_choice": "required"})), 1);
    let named = json!({"tool_choice": {"type": "function", "function": {"name": "weather"}}});
    assert_eq!(calls(&reluctant, named), 1);
    assert_eq!(calls(CALL, json!({"tool_choice": "none"})), 0);
    assert_eq!(calls(&CALL.repeat(2), json!({"parallel_tool_calls": false})), 1);
}

#[test]
fn each_api_holds_the_answer_to_a_schema() {
    let (rig, schema) = (Rig::new(), json!({"enum": ["only"]}));
    let format = json!({"type": "json_schema", "name": "n", "schema": schema});
    let request = with(
        &saying("Not JSON"),
        json!({
            "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}},
            "text": {"format": format},
            "output_config": {"format": format},
        }),
    );
    for (path, place) in [
        (CHAT, "/choices/0/message/content"),
        (RESPONSES, "/output/0/content/0/text"),
        (MESSAGES, "/content/0/text"),
    ] {
        assert_eq!(joined(&[rig.post(path, &request).json(200)], place).trim(), "\"only\"");
    }
}

#[test]
fn log_probabilities_cover_each_token_once() {
    let rig = Rig::new();
    let request = with(&saying("aé"), json!({"logprobs": true, "top_logprobs": 2}));
    let whole = rig.post(CHAT, &request).json(200)["choices"][0]["logprobs"]["content"].take();
    let bytes: Value =
        whole.as_array().unwrap().iter().map(|entry| entry["bytes"].clone()).collect();
    assert_eq!(bytes, json!([[97], [0xc3], [0xa9]]));
    let top = |rank: usize| whole[0]["top_logprobs"][rank]["logprob"].as_f64().unwrap();
    assert!(top(0).abs() < 1e-4 && (top(1) + 20.0).abs() < 1e-4);
    let streamed = rig.stream(CHAT, &request).flat_map(|event| {
        event["choices"][0]["logprobs"]["content"].as_array().cloned().unwrap_or_default()
    });
    assert_eq!(streamed.collect::<Value>(), whole);

    let reply = rig.post(RESPONSES, &request).json(200);
    assert_eq!(reply["output"][0]["content"][0]["logprobs"], whole);
    let plain = rig.post(COMPLETIONS, &with(&continuing("ab"), json!({"logprobs": 1}))).json(200);
    let logprobs = &plain["choices"][0]["logprobs"];
    assert_eq!(
        [&logprobs["tokens"], &logprobs["text_offset"]],
        [&json!(["a", "b"]), &json!([0, 1])]
    );
}

#[test]
fn a_reply_ends_at_a_stop_string_its_limit_or_the_end_of_the_context() {
    let rig = Setup { context: 100, ..Setup::default() }.start();
    let ending = |script: &str, more| {
        let mut reply = rig.post(COMPLETIONS, &with(&continuing(script), more)).json(200);
        ["text", "finish_reason"].map(|name| reply["choices"][0][name].take())
    };
    assert_eq!(ending("one, two", json!({"stop": ", t"})), ["one", "stop"]);
    assert_eq!(ending("one, two", json!({"max_tokens": 2})), ["on", "length"]);
    assert_eq!(ending(&"x".repeat(80), json!({"max_tokens": 1 << 30})), ["xxxxx", "length"]);
}

#[test]
fn leading_system_messages_merge_and_later_ones_stay_in_place() {
    let turns = [
        ("system", "A"),
        ("developer", "B"),
        ("user", "C"),
        ("assistant", "D"),
        ("developer", "E"),
    ];
    let messages = turns
        .map(|(role, text)| json!({"role": role, "content": [{"type": "text", "text": text}]}));
    let request = json!({"messages": messages, "chat_template_kwargs": {"enable_thinking": false}});
    let prompt = joined(&[Rig::new().post("/apply-template", &request).json(200)], "/prompt");
    assert_eq!(
        prompt.replace("<|im_start|>", "[").replace("<|im_end|>\n", "]"),
        "[system\nA\n\nB][user\nC][assistant\nD][user\nE][assistant\n"
    );
}

#[test]
fn models_are_listed_for_every_client_without_being_loaded() {
    let rig = Rig::new();
    let list = rig.get("/v1/models?client_version=1").json(200);
    assert_eq!([&list["data"][1]["id"], &list["models"][1]["slug"]], ["local:b"; 2]);
    assert_eq!(list["models"][1]["context_window"], 2000);
    assert_eq!(rig.get("/v1/models/local:b").json(200), list["data"][1]);
    assert_eq!(rig.get("/v1/models/no/such").json(404)["error"]["code"], "model_not_found");
    assert_eq!(rig.changes(), "");
}
