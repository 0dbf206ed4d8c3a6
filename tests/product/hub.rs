use std::fs;
use std::process::Child;

use serde_json::json;

use crate::support::{
    Checkpoint, Fault, GREETING, Home, Hub, Outcome, REPO, press_ctrl_c, wait_until,
};

const WEIGHTS: &str = "/model.safetensors";
const DOWNLOAD: &str = "hub download acme/tiny";

fn setup() -> (Hub, Home) {
    let hub = Hub::serving(Checkpoint::greeting());
    let home = Home::with_hub(&hub);
    (hub, home)
}

fn status(code: u16, headers: &[(&'static str, &str)]) -> Fault {
    Fault::Status(code, headers.iter().map(|&(name, value)| (name, value.into())).collect())
}

fn offsets(hub: &Hub, file: &str) -> Vec<usize> {
    hub.requests(file).iter().map(|request| request.from).collect()
}

/// Starts a download, and returns once it is stuck with `bytes` of the weights on disk.
fn stalled_download(hub: &Hub, home: &Home, more: usize, bytes: u64) -> Child {
    hub.inject(WEIGHTS, [Fault::Stall(more)]);
    let child = home.command(DOWNLOAD).spawn().unwrap();
    let partial =
        home.path().join(format!("models/staging/hub+acme--tiny/{}/files{WEIGHTS}", hub.commit()));
    wait_until(|| partial.metadata().is_ok_and(|found| found.len() == bytes));
    child
}

#[test]
fn a_missing_model_is_downloaded_once_and_only_its_runtime_files() {
    let extras = [
        "README.md",
        "pytorch_model.bin",
        "onnx/model.safetensors",
        "consolidated.safetensors",
        "../model.safetensors",
    ];
    let hub = Hub::serving(
        extras
            .iter()
            .fold(Checkpoint::greeting(), |checkpoint, name| checkpoint.with_file(name, "x")),
    );
    let home = Home::with_hub(&hub);
    let generate = || home.run(&format!("generate Hello --model {REPO}")).succeeds();
    let first = generate();
    assert_eq!(first.stdout, format!("{GREETING}\n"));
    assert!(first.stderr.starts_with("Downloading acme/tiny"), "{first:?}");
    assert_eq!(home.snapshots(), [format!("{REPO}@{}", hub.commit())]);
    assert_eq!(hub.requests("/resolve/").len(), Checkpoint::greeting().files.len());

    let requests = hub.requests("").len();
    assert_eq!(generate().stderr, "");
    assert_eq!(hub.requests("").len(), requests, "an installed model needs no network");
    home.run(DOWNLOAD).succeeds();
    assert_eq!(hub.requests(WEIGHTS).len(), 1);
}

#[test]
fn a_new_commit_is_a_new_snapshot() {
    let (hub, home) = setup();
    let records = home.run(&format!("--json {DOWNLOAD}@{}", hub.commit())).succeeds().records();
    assert_eq!(
        (&records[0]["event"], &records.last().unwrap()["type"]),
        (&json!("planned"), &json!("installed"))
    );
    hub.publish(Checkpoint::saying("new"));
    home.run(DOWNLOAD).succeeds();
    assert_eq!((home.run("generate Hello").stdout.as_str(), home.snapshots().len()), ("new\n", 2));
}

#[test]
fn no_name_in_an_index_leaves_the_store() {
    let index = json!({"weight_map": {"w": "../../../../../../escape.safetensors"}}).to_string();
    let checkpoint = Checkpoint::greeting().with_file("../../../../../../escape.safetensors", "x");
    let hub = Hub::serving(checkpoint.with_file("model.safetensors.index.json", index));
    let home = Home::with_hub(&hub);
    home.run(DOWNLOAD).succeeds();
    assert!(hub.requests("escape").is_empty());
    home.run("models verify").succeeds();
}

#[test]
fn inspect_describes_a_model_without_its_weights() {
    let (hub, home) = setup();
    let record = home.run("--json hub inspect acme/tiny").succeeds().last_record();
    assert_eq!(
        (&record["family"], &record["fits"], &record["fit"]["context_tokens"]),
        (&json!("llama"), &json!(true), &json!(1024))
    );
    assert_eq!(
        record["download_bytes"],
        Checkpoint::greeting().files.values().map(Vec::len).sum::<usize>()
    );
    assert_eq!(
        record["capabilities"],
        json!([
            "input:text",
            "task:text_generation",
            "task:chat",
            "interaction:system_prompt",
            "interaction:structured_output"
        ])
    );
    assert!(hub.requests(WEIGHTS).is_empty() && !home.path().join("models").exists());
    assert!(record["estimated_decode_tokens_per_second"].as_f64().unwrap() > 0.0);
}

#[test]
fn what_cannot_run_or_fit_is_refused_before_its_weights() {
    let (hub, home) = setup();
    let huge = Checkpoint::greeting()
        .with_config("vocab_size", json!(1 << 20))
        .with_config("hidden_size", json!(1 << 16));
    let huge = huge
        .with_config("intermediate_size", json!(1 << 20))
        .with_config("num_hidden_layers", json!(24))
        .with_config("head_dim", json!(32));
    for (checkpoint, phrase) in [
        (Checkpoint::greeting().with_config("model_type", json!("gpt9")), "gpt9"),
        (
            Checkpoint::greeting().with_config("rope_scaling", json!({"rope_type": "spiral"})),
            "spiral",
        ),
        (huge, "fewer bits"),
    ] {
        hub.publish(checkpoint);
        home.run(DOWNLOAD).fails(1, &[phrase]);
    }
    assert_eq!(home.run("--json hub inspect acme/tiny").succeeds().last_record()["fits"], false);
    assert!(hub.requests(WEIGHTS).is_empty());

    home.run(&format!("{DOWNLOAD} --ignore-fit")).fails(1, &["tensor"]);
    assert!(home.snapshots().is_empty(), "weights that contradict the config are not published");
}

#[test]
fn transfers_resume_after_cuts_and_restart_when_a_range_is_ignored() {
    let (hub, home) = setup();
    home.configure("hub.retries = 1");
    hub.inject(WEIGHTS, [Fault::Cut(1000), Fault::Cut(2000), Fault::Cut(4000), Fault::IgnoreRange]);
    hub.inject("/api/models", [status(503, &[])]);
    hub.inject("/config.json", [status(429, &[("Retry-After", "1")])]);
    assert!(home.run(DOWNLOAD).succeeds().stderr.contains("Trying again in 1.0 s"));
    assert_eq!(offsets(&hub, WEIGHTS), [0, 1000, 3000, 7000]);
    home.run("models verify").succeeds();
}

#[test]
fn a_paused_or_killed_download_resumes() {
    let (hub, home) = setup();
    let paused = stalled_download(&hub, &home, 5000, 5000);
    press_ctrl_c(&paused);
    Outcome::from(paused.wait_with_output().unwrap()).fails(130, &["resumes"]);
    let mut killed = stalled_download(&hub, &home, 1000, 6000);
    killed.kill().and_then(|()| killed.wait()).unwrap();
    assert!(home.snapshots().is_empty());

    home.run(DOWNLOAD).succeeds();
    assert_eq!(offsets(&hub, WEIGHTS), [0, 5000, 6000]);
    assert_eq!(
        fs::read(home.model_path(REPO).join(&WEIGHTS[1..])).unwrap(),
        Checkpoint::greeting().files[&WEIGHTS[1..]]
    );
}

#[test]
fn two_processes_fetch_a_model_once() {
    let (hub, home) = setup();
    let children = [(); 2].map(|()| home.command(DOWNLOAD).spawn().unwrap());
    for child in children {
        Outcome::from(child.wait_with_output().unwrap()).succeeds();
    }
    assert_eq!((hub.requests(WEIGHTS).len(), home.snapshots().len()), (1, 1));
}

#[test]
fn wrong_bytes_are_fetched_again_and_never_installed() {
    for file in [WEIGHTS, "/tokenizer.json"] {
        let (hub, home) = setup();
        hub.inject(file, vec![Fault::FlipByte; 3]);
        home.run(DOWNLOAD).fails(1, &[&file[1..], "hash"]);
        assert!(home.snapshots().is_empty());
        home.run(DOWNLOAD).succeeds();
        assert_eq!(hub.requests(file).len(), 4);
    }
}

#[test]
fn each_refusal_has_its_own_message_and_none_shows_the_token() {
    let gated = [("X-Error-Code", "GatedRepo")];
    for (token, fault, phrase) in [
        ("", status(401, &[]), "no public repository acme/tiny"),
        ("", status(401, &gated), "is gated; accept its licence"),
        ("hf_secret", status(403, &gated), "your token has no access"),
        ("hf_secret", status(401, &[]), "rejected the token"),
        ("hf_secret", status(404, &[]), "that your token can read"),
        ("hf_secret", status(429, &[("RateLimit", "\"api\";r=0;t=900")]), "try again in 900 s"),
    ] {
        let (hub, home) = setup();
        hub.inject("/api/models", [fault]);
        let outcome = home.with_variable("HF_TOKEN", token).run(DOWNLOAD).fails(1, &[phrase]);
        assert!(!outcome.stderr.contains("hf_secret") && hub.requests("").len() == 1);
    }
    Home::new().run(DOWNLOAD).fails(1, &["HF_HUB_OFFLINE"]);
}

#[test]
fn a_token_reaches_its_endpoint_and_no_other_origin() {
    let (hub, home) = setup();
    let cdn = Hub::serving(Checkpoint::greeting());
    let signed = format!("{}/{REPO}/resolve/{}{WEIGHTS}?signature=sealed", cdn.url, cdn.commit());
    let redirect = status(302, &[("Location", &signed)]);
    hub.inject(WEIGHTS, vec![redirect.clone(); 2]);
    cdn.inject(WEIGHTS, [redirect, Fault::Cut(1000)]);
    let proxy = Hub::serving(Checkpoint::greeting());
    let home = home.with_variable("HF_TOKEN", "hf_secret").with_variable("HTTP_PROXY", &proxy.url);
    let outcome = home.run(DOWNLOAD).succeeds();
    assert!(proxy.requests("").is_empty());
    assert!(
        outcome.stderr.contains("Trying again") && !outcome.stderr.contains("sealed"),
        "{outcome:?}"
    );
    assert!(
        hub.requests("")
            .iter()
            .all(|request| request.authorization.as_deref() == Some("Bearer hf_secret"))
    );
    assert!(cdn.requests("").iter().all(|request| request.authorization.is_none()));
    assert_eq!(offsets(&cdn, WEIGHTS), [0, 0, 1000]);
}

#[test]
fn a_mirror_never_gets_the_stored_token() {
    let (hub, home) = setup();
    home.configure("hub.token = 'hf_stored'");
    home.run(DOWNLOAD).succeeds();
    assert!(hub.requests("").iter().all(|request| request.authorization.is_none()));
}
