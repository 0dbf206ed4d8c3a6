//! The key, and requests that cannot be answered.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use emelex_server::ApiKey;
use serde_json::{Value, json};

use crate::rig::*;

/// Checks that an error has the shape of the API at `path`, and gives its inner object.
#[track_caller]
fn refusal(answer: Answer, path: &str, status: u16) -> Value {
    let mut body = answer.json(status);
    let is_anthropic = path.starts_with(MESSAGES);
    assert_eq!(body["type"] == "error", is_anthropic, "{body}");
    assert_eq!(body["error"].get("code").is_none(), is_anthropic, "{body}");
    assert!(body["error"]["type"].is_string() && body["error"]["message"].is_string());
    body["error"].take()
}

#[test]
fn every_route_but_health_needs_the_key() {
    let rig = Rig::new();
    assert_eq!(rig.raw("GET", "/health", &[], b"").json(200)["status"], "ok");
    let longer = format!("{KEY}x");
    let wrong: [&[_]; 5] = [
        &[],
        &[("x-api-key", "")],
        &[("x-api-key", &KEY[1..])],
        &[("x-api-key", longer.as_str())],
        &[("authorization", KEY)],
    ];
    for path in [CHAT, COMPLETIONS, RESPONSES, MESSAGES, "/v1/messages/count_tokens"]
        .into_iter()
        .chain(["/v1/models", "/metrics", "/apply-template", "/", "/health/x"])
    {
        for (method, headers) in
            ["GET", "POST"].iter().flat_map(|method| wrong.map(|headers| (method, headers)))
        {
            refusal(rig.raw(method, path, headers, b""), path, 401);
        }
    }
    rig.raw("GET", "/v1/models", &[("authorization", &format!("bearer {KEY}"))], b"").json(200);
    assert_eq!(rig.changes(), "");
}

#[test]
fn a_stored_key_is_private_and_lasts() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("api_key");
    ApiKey::stored(&path).unwrap();
    let secret = fs::read_to_string(&path).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!format!("{:?}", ApiKey::stored(&path).unwrap()).contains(secret.trim()));
    assert_eq!(fs::read_to_string(&path).unwrap(), secret);

    fs::write(&path, "\u{feff}mine\r\n").unwrap();
    ApiKey::stored(&path).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
    assert!(ApiKey::stored(&path).unwrap_err().to_string().contains("other users"));
    assert!(ApiKey::new(" \n").is_err() && ApiKey::new("two words").is_err());
}

#[test]
fn bad_requests_get_their_apis_own_errors_before_a_model_loads() {
    let rig = Rig::new();
    let (deep, huge) = ("[".repeat(100_000), " ".repeat((16 << 20) + 1));
    for (path, request) in every_api("Hi") {
        let send = |body: &[u8]| rig.raw("POST", path, &[("x-api-key", KEY)], body);
        for body in [b"", b"{".as_slice(), b"[]", b"{}", b"{\"a\":\"\xff\"}", deep.as_bytes()] {
            assert_eq!(refusal(send(body), path, 400)["type"], "invalid_request_error");
        }
        refusal(send(huge.as_bytes()), path, 413);
        refusal(rig.get(path), path, 405);
        refusal(rig.get(&format!("{path}/more")), path, 404);
        refusal(rig.post(path, &with(&request, json!({"model": "other"}))), path, 404);
        for (field, value) in
            [("temperature", json!(-1)), ("top_p", json!("high")), ("stream", json!(1))]
        {
            let error = refusal(rig.post(path, &with(&request, json!({field: value}))), path, 400);
            assert!(error["message"].as_str().unwrap().starts_with(field), "{error}");
        }
    }
    let image =
        json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]);
    for (path, field, value, place) in [
        (CHAT, "messages", json!([{"role": "user"}, {"role": "king"}]), "messages[1].role"),
        (CHAT, "messages", image, "messages"),
        (CHAT, "n", json!(2), "n"),
        (CHAT, "logit_bias", json!({"1": 5}), "logit_bias"),
        (CHAT, "tool_choice", json!("always"), "tool_choice"),
        (COMPLETIONS, "prompt", json!(["a", "b"]), "prompt"),
        (RESPONSES, "previous_response_id", json!("resp_1"), "previous_response_id"),
        (MESSAGES, "messages", json!([{"role": "assistant", "content": "{"}]), "messages"),
    ] {
        let error = refusal(rig.post(path, &with(&saying("Hi"), json!({field: value}))), path, 400);
        assert!(error["message"].as_str().unwrap().starts_with(&format!("{place}: ")), "{error}");
    }
    assert_eq!(rig.changes(), "");
}

#[test]
fn no_wrong_value_anywhere_in_a_request_is_a_server_error() {
    let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(1));
    let values =
        json!([null, true, -1, 0, 1e300, u64::MAX, "", "x", [], [[]], [null], {}, {"type": "x"}]);
    let fields = "model messages input prompt system instructions tools tool_choice stop \
        stop_sequences max_tokens max_output_tokens seed top_k logprobs top_logprobs thinking \
        response_format text reasoning output_config chat_template_kwargs repetition_penalty";
    for (path, request) in every_api("Hi") {
        for field in fields.split(' ').cycle().take(70) {
            let value = random.choice(values.as_array().unwrap()).unwrap();
            let status = rig.post(path, &with(&request, json!({field: value}))).0.status();
            assert!(matches!(status.as_u16(), 200 | 400 | 404), "{path} {field}={value}: {status}");
        }
    }
}

#[test]
fn an_overflow_is_refused_with_both_counts() {
    let rig = Rig::new();
    for (path, request) in every_api(&"x".repeat(3000)) {
        let error = refusal(rig.post(path, &request), path, 400);
        let count = if path == COMPLETIONS { 3015 } else { 3023 };
        let start = format!("prompt is too long: {count} tokens > 2000 maximum");
        assert!(error["message"].as_str().unwrap().starts_with(&start), "{error}");
        assert!(path == MESSAGES || error["code"] == "context_length_exceeded");
        if path == RESPONSES {
            let events: Vec<_> = rig.stream(path, &request).collect();
            assert_eq!(joined(&events, "/response/error/code"), "context_length_exceeded");
        } else {
            refusal(rig.post(path, &with(&request, json!({"stream": true}))), path, 400);
        }
    }
    let error = refusal(rig.post(COMPLETIONS, &continuing(&"x".repeat(2 << 20))), CHAT, 400);
    assert_eq!(error["code"], "context_length_exceeded");
}

#[test]
fn a_huge_prompt_is_refused_uncounted_wherever_its_bulk_lies() {
    let (rig, bulk) = (Rig::new(), "x".repeat(2 << 20));
    let call = json!({"id": "1", "function": {"name": "f", "arguments": {"text": bulk}}});
    for fields in [
        json!({"messages": [{"role": "assistant", "tool_calls": [call]}]}),
        json!({"messages": vec![json!({"role": "tool", "tool_call_id": "1"}); 33_000]}),
        json!({"tools": [{"type": "function", "function": {"name": "f", "description": bulk}}]}),
    ] {
        let error = refusal(rig.post(CHAT, &with(&saying("Hi"), fields)), CHAT, 400);
        assert!(error["message"].as_str().unwrap().contains(" bytes > 2000 maximum"), "{error}");
    }
}

#[test]
fn a_full_queue_gets_429_and_empties_again() {
    let setup = Setup { queue: 2, ..Setup::default() };
    let (rig, closed) = (setup.start(), setup.gate.write().unwrap());
    let mut running = rig.stream(MESSAGES, &saying("First"));
    assert_eq!(running.next().unwrap()["type"], "message_start");
    let streamed = with(&saying("Hi"), json!({"stream": true}));
    let answers = (0..3).map(|_| rig.post(CHAT, &streamed));
    let queued: Vec<_> = answers.take_while(|answer| answer.0.status() == 200).collect();
    assert!((1..=2).contains(&queued.len()));
    for (path, request) in every_api("Hi") {
        let answer = rig.post(path, &request);
        assert!(answer.0.headers().contains_key("retry-after"));
        assert_eq!(refusal(answer, path, 429)["type"], "rate_limit_error");
    }
    drop(closed);
    assert!(queued.into_iter().all(|answer| answer.text().ends_with("data: [DONE]\n\n")));
    rig.post(CHAT, &saying("Hi")).json(200);
}
