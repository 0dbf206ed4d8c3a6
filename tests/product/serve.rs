//! `emelex serve`. The routes themselves are tested in the server's crate.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::Child;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{Checkpoint, GREETING, Home, Hub, Outcome, REPO};

struct Server {
    child: Option<Child>,
    url: String,
    key: String,
}

impl Server {
    fn start(home: &Home, flags: &str) -> Self {
        let mut child = home.command(&format!("--json serve --port 0 {flags}")).spawn().unwrap();
        let line = BufReader::new(child.stdout.as_mut().unwrap()).lines().next();
        let Some(line) = line else {
            panic!("{:?}", Outcome::from(child.wait_with_output().unwrap()))
        };
        let record: Value = serde_json::from_str(&line.unwrap()).unwrap();
        let key = record["key_file"].as_str().map(|path| fs::read_to_string(path).unwrap());
        let url = record["url"].as_str().unwrap().into();
        Self { child: Some(child), url, key: key.unwrap_or_default().trim().into() }
    }

    fn ask(&self, model: Option<&str>, text: &str) -> (u16, Value) {
        let body = json!({"model": model, "temperature": 0, "messages": [{"role": "user", "content": text}]});
        let request = ureq::post(format!("{}/v1/chat/completions", self.url));
        let request = request.config().http_status_as_error(false).proxy(None).build();
        let response = request.header("x-api-key", &self.key).send(body.to_string()).unwrap();
        let status = response.status().as_u16();
        (status, serde_json::from_reader(response.into_body().into_reader()).unwrap())
    }

    /// The model that answered and what it said, or else the status.
    fn answer(&self, model: Option<&str>) -> String {
        let (status, reply) = self.ask(model, "Hello");
        match (reply["model"].as_str(), reply["choices"][0]["message"]["content"].as_str()) {
            (Some(model), Some(text)) => format!("{model} {text}"),
            _ => status.to_string(),
        }
    }

    fn stop(mut self, signal: Signal) -> Outcome {
        let child = self.child.take().unwrap();
        kill_process(Pid::from_child(&child), signal).unwrap();
        child.wait_with_output().unwrap().into()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.take().map(|mut child| child.kill().and_then(|()| child.wait()));
    }
}

#[test]
fn a_private_key_is_made_once_and_never_logged() {
    let home = Home::with_model(Checkpoint::greeting());
    let mut server = Server::start(&home, "");
    assert!(server.url.starts_with("http://127.0.0.1:"));
    assert_eq!(server.answer(None), format!("local:tiny {GREETING}"));
    let key = std::mem::replace(&mut server.key, "wrong".into());
    assert_eq!(server.answer(None), "401");
    let log = server.stop(Signal::TERM).succeeds().stderr;
    let kinds = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["type"].take());
    assert_eq!(kinds.collect::<Vec<_>>(), ["loaded", "answered", "refused", "unloaded"]);
    assert!(!log.contains(&key) && !log.contains("Hello"));
    assert_eq!(home.path().join("api_key").metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let again = Server::start(&home, "");
    assert_eq!(again.key, key);
    again.stop(Signal::INT).fails(130, &[]);
}

#[test]
fn the_environment_can_give_the_key() {
    let home = Home::with_model(Checkpoint::greeting()).with_variable("EMELEX_API_KEY", "sesame");
    let mut server = Server::start(&home, "");
    server.key = "sesame".into();
    assert_eq!(server.answer(None), format!("local:tiny {GREETING}"));
    assert!(!home.path().join("api_key").exists());
    let port = server.url.rsplit(':').next().unwrap();
    home.run(&format!("serve --port {port}")).fails(1, &["cannot listen", "--port"]);
    home.with_variable("EMELEX_API_KEY", "two words").run("serve").fails(1, &["EMELEX_API_KEY"]);
}

#[test]
fn requests_choose_among_installed_models_and_download_none() {
    let hub = Hub::serving(Checkpoint::greeting());
    let home = Home::with_hub(&hub);
    home.import("a", &Checkpoint::saying("one")).succeeds();
    home.import("b", &Checkpoint::saying("two")).succeeds();
    let names =
        [Some("local:a"), Some("local:b"), None, Some("gpt-5"), Some("local:c"), Some(REPO)];
    for (flags, unnamed) in [("", "404"), ("--model local:b", "local:b two")] {
        let server = Server::start(&home, flags);
        let expected = ["local:a one", "local:b two", unnamed, unnamed, "404", "404"];
        assert_eq!(names.map(|name| server.answer(name)), expected);
    }
    assert_eq!(home.snapshots().len(), 2);
}

#[test]
fn the_cache_outlasts_a_restart() {
    let home = Home::with_model(Checkpoint::greeting());
    let cached = [(); 2].map(|()| {
        let server = Server::start(&home, "--model local:tiny");
        let (_, reply) = server.ask(None, &"text ".repeat(40));
        server.stop(Signal::TERM).succeeds();
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    });
    assert!(cached[0] == 0 && cached[1] > 200, "{cached:?}");
}
