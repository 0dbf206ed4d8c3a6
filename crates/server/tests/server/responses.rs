//! The Responses API.

use serde_json::{Value, json};

use crate::rig::*;

fn with_tools(script: &str) -> Value {
    let weather = json!({"type": "function", "name": "weather", "parameters": city_schema()});
    let tools = json!([
        weather,
        {"type": "namespace", "name": "far", "description": "", "tools": [weather]},
        {"type": "custom", "name": "apply_patch", "format": {"type": "text"}},
        {"type": "web_search"},
    ]);
    json!({"input": [{"role": "user", "content": format!("«{script}»")}], "tools": tools})
}

#[test]
fn each_item_is_added_and_done_and_the_last_event_holds_them_all() {
    let request = with_tools(&format!("<think>\nHm</think>Wait.{CALL}"));
    let events: Vec<_> = Rig::new().stream(RESPONSES, &request).collect();
    assert_eq!(
        types(&events).join(" ").replace("response.", ""),
        "created in_progress \
        output_item.added content_part.added reasoning_text.delta reasoning_text.done \
        content_part.done output_item.done \
        output_item.added content_part.added output_text.delta output_text.done \
        content_part.done output_item.done \
        output_item.added function_call_arguments.delta function_call_arguments.done \
        output_item.done completed"
    );
    let response = &events.last().unwrap()["response"];
    for (number, event) in events.iter().enumerate() {
        assert_eq!(event["sequence_number"], number);
        if let Some(index) = event["output_index"].as_u64() {
            let item = &response["output"][index as usize];
            assert_eq!(event.get("item_id").unwrap_or(&event["item"]["id"]), &item["id"]);
            assert!(event["type"] != "response.output_item.done" || event["item"] == *item);
        }
    }
    assert_eq!(response["output"][1]["content"][0]["text"], "Wait.");
    assert_eq!(response["usage"]["output_tokens_details"]["reasoning_tokens"], 3);
}

#[test]
fn freeform_and_namespaced_calls_keep_their_kind_both_ways() {
    let rig = Rig::new();
    let patch =
        r#"<tool_call>{"name": "apply_patch", "arguments": {"input": "+ \"a\"\n"}}</tool_call>"#;
    let script = format!(
        "<think>\nHm</think>{}{patch}»«{{result}}",
        CALL.replace("weather", "far__weather")
    );
    let mut request = with_tools(&script);
    let output = rig.post(RESPONSES, &request).json(200)["output"].take();
    let fields = |index: usize, names: [&str; 3]| names.map(|name| output[index][name].clone());
    assert_eq!(fields(1, ["type", "namespace", "name"]), ["function_call", "far", "weather"]);
    assert_eq!(
        fields(2, ["type", "name", "input"]),
        ["custom_tool_call", "apply_patch", "+ \"a\"\n"]
    );

    let input = request["input"].as_array_mut().unwrap();
    input.extend(output.as_array().unwrap().clone());
    input.push(
        json!({"type": "function_call_output", "call_id": output[1]["call_id"], "output": "cold"}),
    );
    input.push(json!({"type": "custom_tool_call_output", "call_id": output[2]["call_id"], "output": "patched"}));
    let second = rig.post(RESPONSES, &request).json(200);
    assert_eq!(second["output"][0]["content"][0]["text"], "patched");

    // The same conversation as a chat has the same tokens, so it comes from the cache.
    let call = |index: usize, name, arguments: Value| json!({"id": output[index]["call_id"], "function": {"name": name, "arguments": arguments}});
    let calls = [
        call(1, "far__weather", json!({"city": "Oslo"})),
        call(2, "apply_patch", json!({"input": "+ \"a\"\n"})),
    ];
    let messages = json!([
        request["input"][0],
        {"role": "assistant", "reasoning_content": "Hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": output[1]["call_id"], "content": "cold"},
        {"role": "tool", "tool_call_id": output[2]["call_id"], "content": "patched"},
    ]);
    request["tools"] = json!([]);
    let length = rig.post(RESPONSES, &request).json(200)["usage"]["input_tokens"].as_u64().unwrap();
    let usage = rig.post(CHAT, &json!({"messages": messages})).json(200)["usage"].take();
    assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], length - 1);
}

#[test]
fn a_call_that_is_cut_off_is_never_done() {
    let request = with(&with_tools(CALL), json!({"max_output_tokens": 45}));
    let events: Vec<_> = Rig::new().stream(RESPONSES, &request).collect();
    let types = types(&events);
    assert!(types.contains(&"response.output_item.added"));
    assert!(!types.iter().any(|kind| kind.ends_with(".done")));
    let response = &events.last().unwrap()["response"];
    assert_eq!(
        [&response["status"], &response["incomplete_details"]["reason"]],
        ["incomplete", "max_output_tokens"]
    );
    assert_eq!(response["output"], json!([]));
}
