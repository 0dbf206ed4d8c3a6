//! The Anthropic API.

use serde_json::{Value, json};

use crate::rig::*;

fn with_tools(script: &str) -> Value {
    let hosted = json!({"type": "web_search_20250305", "name": "web_search"});
    let tools = [json!({"name": "weather", "input_schema": city_schema()}), hosted];
    with(&saying(script), json!({"tools": tools, "thinking": {"type": "adaptive"}}))
}

#[test]
fn each_block_of_a_stream_starts_grows_and_stops() {
    let request = with_tools(&format!("<think>\nHm</think>Wait.{CALL}"));
    let events: Vec<_> = Rig::new().stream(MESSAGES, &request).collect();
    let block = ["content_block_start", "content_block_delta", "content_block_stop"];
    let expected =
        [&["message_start"][..], &block, &block, &block, &["message_delta", "message_stop"]];
    assert_eq!(types(&events), expected.concat());
    assert_eq!(joined(&events, "/content_block/type"), "thinkingtexttool_use");
    let mut indices: Vec<_> = events.iter().filter_map(|event| event["index"].as_u64()).collect();
    indices.dedup();
    assert_eq!(indices, [0, 1, 2]);
    assert_eq!(
        [joined(&events, "/delta/thinking"), joined(&events, "/delta/text")],
        ["Hm", "Wait."]
    );
    let input: Value = joined(&events, "/delta/partial_json").parse().unwrap();
    assert_eq!(input, json!({"city": "Oslo"}));
    assert_eq!(joined(&events, "/delta/stop_reason"), "tool_use");
}

#[test]
fn a_result_comes_back_and_an_image_in_it_does_not_end_the_session() {
    let rig = Rig::new();
    let mut request = with_tools(&format!("<think>\nHm</think>{CALL}»«{{result}}"));
    let content = rig.post(MESSAGES, &request).json(200)["content"].take();
    assert_eq!(content[1]["input"], json!({"city": "Oslo"}));
    let image = json!({"type": "image", "source": {"type": "base64", "data": "AA=="}});
    let result = json!({"type": "tool_result", "tool_use_id": content[1]["id"], "content": [{"type": "text", "text": "cold"}, image]});
    request["messages"].as_array_mut().unwrap().extend([
        json!({"role": "assistant", "content": content}),
        json!({"role": "user", "content": [result]}),
    ]);
    let text = joined(&[rig.post(MESSAGES, &request).json(200)], "/content/0/text");
    assert!(text.starts_with("cold\n[") && text.contains("cannot read"), "{text}");
}

#[test]
fn a_changing_billing_header_keeps_the_cache_and_usage_adds_up_to_the_count() {
    let rig = Rig::new();
    let request = |version: u8| {
        let header = format!("x-anthropic-billing-header: cc_version={version};");
        let system =
            [header.as_str(), "Be brief."].map(|text| json!({"type": "text", "text": text}));
        with(&with_tools("Yes"), json!({"system": system}))
    };
    let count = rig.post("/v1/messages/count_tokens", &request(0)).json(200)["input_tokens"].take();
    let cold = rig.post(MESSAGES, &request(1)).json(200)["usage"].take();
    assert_eq!([&cold["input_tokens"], &cold["cache_read_input_tokens"]], [&count, &json!(0)]);

    let events: Vec<_> = rig.stream("/v1/messages?beta=true", &request(2)).collect();
    for usage in [&events[0]["message"]["usage"], &events[events.len() - 2]["usage"]] {
        assert_eq!(usage["input_tokens"], 1);
        assert_eq!(usage["cache_read_input_tokens"], count.as_u64().unwrap() - 1);
    }
}

#[test]
fn a_reply_says_why_it_stopped() {
    let rig = Rig::new();
    let ending = |more| {
        let reply = rig.post(MESSAGES, &with(&saying("one, two"), more)).json(200);
        json!([reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]])
    };
    assert_eq!(ending(json!({})), json!(["one, two", "end_turn", null]));
    assert_eq!(ending(json!({"max_tokens": 2})), json!(["on", "max_tokens", null]));
    assert_eq!(ending(json!({"stop_sequences": ["x", ","]})), json!(["one", "stop_sequence", ","]));
}
