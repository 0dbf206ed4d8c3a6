//! Slow and vanished clients, models that come and go, and shutdown.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use emelex_server::Settings;
use serde_json::{Value, json};

use crate::model::POISON;
use crate::rig::*;

const BRIEF: Duration = Duration::from_millis(20);

fn to(model: &str) -> Value {
    with(&saying("Hi"), json!({"model": model}))
}

fn set_up(settings: Settings) -> Setup {
    Setup { settings, ..Setup::default() }
}

#[test]
fn a_waiting_stream_gets_real_events() {
    let setup = set_up(Settings { heartbeat: BRIEF, ..Settings::default() });
    let (rig, _closed) = (setup.start(), setup.gate.write().unwrap());
    let beats = ["chat.completion.chunk", "text_completion", "response.in_progress", "ping"];
    for ((path, request), beat) in every_api("Hi").into_iter().zip(beats) {
        let event = rig.stream(path, &request).nth(4).unwrap();
        assert_eq!(event.get("type").unwrap_or(&event["object"]), beat);
    }
}

#[test]
fn a_client_that_leaves_cancels_its_request_and_its_prefill_is_kept() {
    let setup = Setup { context: 8000, ..Setup::default() };
    let (rig, closed) = (setup.start(), setup.gate.write().unwrap());
    let request = with(&saying(&"x".repeat(5000)), json!({"max_tokens": 1}));
    let mut streaming = rig.stream(MESSAGES, &request);
    assert_eq!(streaming.next().unwrap()["type"], "message_start");
    let waiting = rig.send_only(MESSAGES, &saying("Hi"));
    rig.wait_for("requests_active", 2);
    drop((streaming, waiting));
    rig.wait_for("requests_abandoned_total", 2);
    drop(closed);
    let usage = rig.post(MESSAGES, &request).json(200)["usage"].take();
    assert!(usage["cache_read_input_tokens"].as_u64() >= Some(2000), "{usage}");
    assert_eq!(rig.metric("requests_completed_total"), 1.0);
}

#[test]
fn clients_that_stall_hold_up_no_request_no_model_and_no_shutdown() {
    let mut rig = set_up(Settings { idle: BRIEF, grace: BRIEF, ..Settings::default() }).start();
    let mut half_sent = TcpStream::connect(rig.address).unwrap();
    half_sent.write_all(b"POST /v1/mess").unwrap();
    // Its stream has over ten megabytes, far more than the sockets buffer.
    let wordy =
        json!({"stream": true, "ignore_eos": true, "top_logprobs": 100, "max_tokens": 1900});
    let _deaf = rig.send_only(RESPONSES, &with(&saying(&"x".repeat(900)), wordy));
    rig.wait_for("requests_completed_total", 1);
    rig.wait_for("models_loaded", 0);
    rig.post(CHAT, &saying("Hi")).json(200);
    rig.stop();
    wait_until(|| rig.has_stopped());
}

#[test]
fn requests_at_once_load_a_model_once_and_get_their_own_answers() {
    let rig = &Rig::new();
    std::thread::scope(|scope| {
        for client in 0..16 {
            scope.spawn(move || {
                let text = format!("I am {client}.");
                let events: Vec<_> = rig.stream(MESSAGES, &saying(&text)).collect();
                assert_eq!(joined(&events, "/delta/text"), text);
            });
        }
    });
    assert_eq!(rig.changes(), "+a");
}

#[test]
fn the_least_recently_used_model_makes_room() {
    let rig = Rig::new();
    for model in ["local:a", "local:b", "local:a", "local:c", "local:b"] {
        assert_eq!(rig.post(CHAT, &to(model)).json(200)["model"], model);
    }
    assert_eq!(rig.changes(), "+a +b -b +c -a +b");
}

#[test]
fn a_busy_model_is_never_unloaded_and_an_idle_one_is() {
    let setup = Setup { memory: 1, ..set_up(Settings { idle: BRIEF, ..Settings::default() }) };
    let (rig, closed) = (setup.start(), setup.gate.write().unwrap());
    let busy = rig.stream(MESSAGES, &to("local:a"));
    assert_eq!(rig.post(MESSAGES, &to("local:b")).json(503)["error"]["type"], "overloaded_error");
    std::thread::sleep(3 * BRIEF);
    assert_eq!(rig.changes(), "+a");
    drop(closed);
    assert_eq!(joined(&Vec::from_iter(busy), "/delta/text"), "Hi");
    wait_until(|| rig.changes() == "+a -a");
    rig.post(CHAT, &to("local:b")).json(200);
}

#[test]
fn a_lost_device_fails_its_request_and_the_model_loads_again() {
    let rig = Rig::new();
    let events: Vec<_> = rig.stream(COMPLETIONS, &json!({"prompt": [POISON]})).collect();
    assert_eq!(joined(&events, "/error/message"), "the device is lost");
    wait_until(|| rig.post(CHAT, &saying("Hi")).0.status() == 200);
    assert_eq!(rig.changes(), "+a -a +a");
}

#[test]
fn shutdown_lets_requests_finish_and_then_unloads() {
    let setup = Setup::default();
    let (mut rig, closed) = (setup.start(), setup.gate.write().unwrap());
    let events = rig.stream(MESSAGES, &saying("All of it"));
    rig.stop();
    drop(closed);
    assert_eq!(joined(&Vec::from_iter(events), "/delta/text"), "All of it");
    wait_until(|| rig.has_stopped());
    assert_eq!(rig.changes(), "+a -a");
}

#[test]
fn a_request_that_outlasts_shutdown_is_told_so() {
    let setup = set_up(Settings { grace: BRIEF, ..Settings::default() });
    let (mut rig, _closed) = (setup.start(), setup.gate.write().unwrap());
    let streams = every_api("Hi").map(|(path, request)| rig.stream(path, &request));
    rig.stop();
    for events in streams {
        let last = events.last().unwrap();
        let error = &last.get("response").unwrap_or(&last)["error"];
        assert!(error["message"].as_str().unwrap().contains("shutting down"), "{last}");
    }
}
