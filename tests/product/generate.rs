use std::io::Read;

use serde_json::json;

use crate::support::checkpoint::CONTEXT;
use crate::support::{Checkpoint, GREETING, Home, Outcome, press_ctrl_c};

fn streamed(outcome: &Outcome, kind: &str) -> String {
    outcome
        .records()
        .iter()
        .filter(|record| record["type"] == kind)
        .map(|record| record["text"].as_str().unwrap())
        .collect()
}

#[test]
fn the_answer_alone_goes_to_stdout() {
    let outcome = Home::with_model(Checkpoint::greeting()).run("generate Hello").succeeds();
    assert_eq!((outcome.stdout, outcome.stderr), (format!("{GREETING}\n"), String::new()));
}

#[test]
fn json_streams_whole_characters_and_ends_with_the_usage() {
    let outcome = Home::with_model(Checkpoint::greeting()).run("--json generate Hello").succeeds();
    assert_eq!(streamed(&outcome, "text"), GREETING);
    let last = outcome.last_record();
    assert_eq!(
        (&last["type"], &last["finish_reason"], &last["text"]),
        (&json!("completed"), &json!("stop"), &json!(GREETING))
    );
    let prompt = "<user\nHello>\n<assistant\n".len();
    assert_eq!(
        last["usage"],
        json!({"prompt_tokens": prompt, "cached_tokens": 0, "completion_tokens": GREETING.len() + 1})
    );
}

#[test]
fn stdin_is_the_prompt_and_must_be_text() {
    let home = Home::with_model(Checkpoint::greeting());
    let usage = |input: &[u8]| {
        home.run_with_input("--json generate", input).succeeds().last_record()["usage"].clone()
    };
    assert_eq!(usage(b"Hello"), home.run("--json generate Hello").last_record()["usage"]);
    assert_eq!(usage(b"\xef\xbb\xbfHello"), usage(b"Hello"));
    home.run_with_input("generate", b"\xff\xfe").fails(1, &["UTF-8"]);
    home.run_with_input("generate", b" \n").fails(2, &["no prompt"]);
}

#[test]
fn a_stop_string_or_the_token_limit_ends_the_answer() {
    let home = Home::with_model(Checkpoint::greeting());
    assert_eq!(home.run("generate Hello --stop zzz --stop ,").succeeds().stdout, "Hi\n");
    let cut = home.run("generate Hello --max-tokens 3").succeeds();
    assert_eq!(cut.stdout, "Hi,\n");
    assert!(cut.stderr.contains("--max-tokens"), "{cut:?}");
}

#[test]
fn raw_text_and_base_models_get_no_template() {
    let home = Home::with_model(Checkpoint::greeting());
    assert_eq!(home.run("generate --raw Hi").succeeds().stdout, format!("{}\n", &GREETING[2..]));
    let base = Home::with_model(Checkpoint::greeting().with_file("tokenizer_config.json", "{}"));
    assert_eq!(base.run("generate Hi").succeeds().stdout, format!("{}\n", &GREETING[2..]));
    base.run("generate Hi --system Terse").fails(1, &["no chat template"]);
    base.run("chat Hi").fails(1, &["no chat template"]);
}

#[test]
fn a_seed_repeats_a_sample_and_each_filter_narrows_it() {
    let home = Home::with_model(Checkpoint::greeting());
    let sample = |flags: &str| {
        home.run(&format!("generate Hello --max-tokens 24 --temperature 4 {flags}"))
            .succeeds()
            .stdout
    };
    assert_eq!(sample("--seed 1"), sample("--seed 1"));
    assert_ne!(sample("--seed 1"), sample("--seed 2"));
    for filter in ["--top-k 1", "--top-p 0.001", "--min-p 0.99"] {
        assert_eq!(sample(&format!("--seed 1 {filter}")), format!("{GREETING}\n"), "{filter}");
    }
}

#[test]
fn each_penalty_breaks_a_loop() {
    let home = Home::with_model(Checkpoint::endless());
    let answer = |flags: &str| {
        home.run(&format!("generate Hello --max-tokens 20 {flags}")).succeeds().stdout
    };
    assert_eq!(answer(""), "ab".repeat(10) + "\n");
    for penalty in [
        "--repetition-penalty 100 --top-k 2 --temperature 1 --seed 1",
        "--presence-penalty 9",
        "--frequency-penalty 2",
    ] {
        assert_ne!(answer(penalty), answer(""), "{penalty}");
    }
}

#[test]
fn logprobs_follow_from_the_weights() {
    let home = Home::with_model(Checkpoint::endless());
    let outcome = home.run("--json generate Hello --max-tokens 2 --logprobs 3").succeeds();
    let records = outcome.records();
    let first = records.iter().find(|record| record["type"] == "logprobs").unwrap();
    assert_eq!(
        (&first["token"], &first["text"], first["top"].as_array().unwrap().len()),
        (&json!(b'a'), &json!("a"), 3)
    );
    // The right token's logit is near 8, and nearly all of the 257 others are 0.
    assert!((-0.3..-0.02).contains(&first["logprob"].as_f64().unwrap()), "{first}");
    home.run("generate Hello --logprobs 3").fails(2, &["--json"]);
}

#[test]
fn reasoning_stays_out_of_stdout_and_obeys_its_budget() {
    let template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
        {% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}{% endif %}";
    let home = Home::with_model(Checkpoint::endless().with_file("chat_template.jinja", template));
    let run = |flags: &str| home.run(&format!("generate Hello --max-tokens 30 {flags}")).succeeds();
    let thinking = run("");
    assert!(thinking.stdout.is_empty() && thinking.stderr.contains("abab"), "{thinking:?}");
    assert_eq!(run("--thinking off").stdout, "ab".repeat(15) + "\n");
    let bounded = run("--json --thinking-budget 4");
    assert_eq!(streamed(&bounded, "reasoning").trim(), "abab");
    assert!(!streamed(&bounded, "text").is_empty());
    Home::with_model(Checkpoint::greeting())
        .run("generate Hello --thinking on")
        .fails(1, &["no thinking mode"]);
}

#[test]
fn a_model_cannot_command_the_terminal() {
    let home = Home::with_model(Checkpoint::saying("\x1b[2J\x07"));
    assert_eq!(home.run("generate Hello").succeeds().stdout, "\\u001b[2J\\u0007\n");
    assert_eq!(home.run("--json generate Hello").last_record()["text"], "\x1b[2J\x07");
}

#[test]
fn a_prompt_or_context_that_is_too_long_is_refused_with_both_sizes() {
    let home = Home::with_model(Checkpoint::greeting());
    home.run_with_input("generate --raw", &[b'x'; 3000]).fails(1, &["3000", &CONTEXT.to_string()]);
    home.run("generate Hello --context-tokens 5000").fails(1, &["5000", &CONTEXT.to_string()]);
}

#[test]
fn the_context_is_the_declared_one_under_any_configured_ceiling() {
    let home = Home::with_model(Checkpoint::greeting());
    let context = |flags: &str| {
        home.run(&format!("--json generate Hello {flags}")).succeeds().last_record()["context_tokens"].clone()
    };
    assert_eq!(context(""), CONTEXT);
    home.configure("inference.context_tokens = 100");
    assert_eq!([context(""), context("--context-tokens 200")], [100, 200]);
}

#[test]
fn bad_flags_are_usage_errors() {
    let home = Home::new();
    for flags in [
        "--temperature -1",
        "--temperature nan",
        "--top-p 2",
        "--max-tokens 0",
        "--model ../x",
        "--device gpu",
        "--threads 0",
    ] {
        home.run(&format!("generate Hello {flags}")).fails(2, &["error"]);
    }
}

#[test]
fn json_errors_are_records_on_stderr() {
    let outcome = Home::new().run("--json generate Hello --model local:absent").fails(1, &[]);
    let record: serde_json::Value = serde_json::from_str(&outcome.stderr).unwrap();
    assert_eq!((&record["type"], outcome.stdout.as_str()), (&json!("error"), ""));
    assert!(record["message"].as_str().unwrap().contains("local:absent is not installed"));
}

#[test]
fn a_closed_pipe_ends_quietly_and_ctrl_c_with_130() {
    let home = Home::with_model(
        Checkpoint::endless().with_config("max_position_embeddings", json!(1 << 20)),
    );
    let start = || {
        let mut child = home.command("generate Hello").spawn().unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0; 4]).unwrap();
        child
    };
    let mut child = start();
    drop(child.stdout.take());
    assert_eq!(Outcome::from(child.wait_with_output().unwrap()).succeeds().stderr, "");

    let child = start();
    press_ctrl_c(&child);
    Outcome::from(child.wait_with_output().unwrap()).fails(130, &[]);
}

#[test]
fn a_schema_holds_the_answer_or_the_command_fails() {
    let home = Home::with_model(Checkpoint::greeting());
    let write = |text: &str| std::fs::write(home.work().join("s.json"), text).unwrap();
    write("\u{feff}{\r\n\"const\": 12\r\n}\r\n");
    assert_eq!(home.run("generate Hello --schema s.json").succeeds().stdout, "12\n");
    home.run("generate Hello --schema s.json --max-tokens 1").fails(1, &["cut"]);
    for (text, status, cause) in
        [("{", 1, "not JSON"), ("[]", 2, "object"), (r#"{"not": {}}"#, 1, "not")]
    {
        write(text);
        home.run("generate Hello --schema s.json").fails(status, &[cause]);
    }
}

#[test]
fn a_prompt_is_cached_from_one_command_to_the_next_unless_that_is_switched_off() {
    let home = Home::with_model(Checkpoint::greeting());
    let is_cached = || {
        let outcome = home.run(&format!("--json generate {}", "x".repeat(80))).succeeds();
        assert_eq!(streamed(&outcome, "text"), GREETING);
        outcome.last_record()["usage"]["cached_tokens"].as_u64() > Some(80)
    };
    assert_eq!([is_cached(), is_cached()], [false, true]);
    for setting in
        ["prompt_cache = false", "prompt_cache_disk_bytes = 0", "prompt_cache_dir = 'other'"]
    {
        home.configure(&format!("[inference]\n{setting}"));
        assert!(!is_cached(), "{setting}");
    }
    assert!(is_cached() && home.path().join("other").is_dir());
    std::fs::write(home.work().join(".emelex.toml"), "inference.prompt_cache_dir = 'x'").unwrap();
    home.run("generate Hello").fails(1, &["project file", "prompt_cache_dir"]);
}

#[test]
fn a_checkpoints_own_head_drafts_unless_speculation_is_off() {
    let home = Home::with_model(Checkpoint::with_draft_head());
    let accepted = [true, false].map(|speculation| {
        home.configure(&format!("inference.speculation = {speculation}"));
        let outcome = home.run("--json generate Hello").succeeds();
        assert_eq!(streamed(&outcome, "text"), GREETING);
        outcome.last_record()["drafts"]["accepted"].as_u64().unwrap()
    });
    assert!(accepted[0] >= 5 && accepted[1] == 0, "{accepted:?}");
}
