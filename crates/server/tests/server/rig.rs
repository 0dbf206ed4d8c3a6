//! Starts a server, and talks to it.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use emelex_engine::{Engine, Request};
use emelex_server::{ApiKey, Catalog, CatalogError, Entry, Loaded, Notice, Server, Settings};
use serde_json::{Value, json};
use tokio::sync::oneshot;
use ureq::http::Response;

use crate::model::{self, Gate};

pub const KEY: &str = "dummy-key";
pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
pub const CALL: &str =
    r#"<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>"#;

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(60);
const MODELS: [&str; 3] = ["local:a", "local:b", "local:c"];

/// Three models, each of which takes one byte of `memory`.
#[derive(Clone)]
pub struct Setup {
    pub context: usize,
    pub queue: usize,
    pub memory: u64,
    pub gate: Gate,
    pub settings: Settings,
}

impl Default for Setup {
    fn default() -> Self {
        let settings = Settings::default();
        Self { context: 2000, queue: 256, memory: 2, gate: Gate::default(), settings }
    }
}

struct Model(Engine);

impl Loaded for Model {
    fn engine(&self) -> &Engine {
        &self.0
    }

    fn state_budget(&self) -> u64 {
        1
    }
}

impl Catalog for Setup {
    fn list(&self) -> Result<Vec<Entry>, CatalogError> {
        let (installed, context) = (SystemTime::UNIX_EPOCH, self.context);
        Ok(MODELS
            .map(|name| Entry { name: name.into(), id: name.into(), installed, context })
            .into())
    }

    fn resolve(&self, name: Option<&str>) -> Result<(String, String), CatalogError> {
        match name.unwrap_or(MODELS[0]) {
            name if MODELS.contains(&name) => Ok((name.into(), name.into())),
            name => Err(CatalogError::Unknown(format!("{name} is not installed"))),
        }
    }

    fn load(&self, _: &str, promised: u64) -> Result<Box<dyn Loaded>, CatalogError> {
        if promised >= self.memory {
            return Err(CatalogError::NoRoom("it does not fit".into()));
        }
        Ok(Box::new(Model(model::start(self.gate.clone(), self.context, self.queue))))
    }

    fn is_short_of_memory(&self) -> bool {
        false
    }

    fn apply_defaults(&self, request: Request) -> Request {
        request
    }
}

pub struct Rig {
    pub address: SocketAddr,
    notices: Arc<Mutex<Vec<Notice>>>,
    stop: Option<oneshot::Sender<()>>,
    thread: JoinHandle<()>,
}

impl Setup {
    pub fn start(&self) -> Rig {
        let notices = Arc::<Mutex<Vec<_>>>::default();
        let log = notices.clone();
        let observer = move |notice| log.lock().unwrap().push(notice);
        let server = Server::new(self.clone(), ApiKey::new(KEY).unwrap(), self.settings, observer);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let (address, (stop, stopped)) = (listener.local_addr().unwrap(), oneshot::channel());
        let serve = server.run(listener, async { drop(stopped.await) });
        Rig {
            address,
            notices,
            stop: Some(stop),
            thread: thread::spawn(move || runtime.block_on(serve)),
        }
    }
}

impl Rig {
    pub fn new() -> Self {
        Setup::default().start()
    }

    /// Sends `body` with exactly these headers.
    pub fn raw(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Answer {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("http://{}{path}", self.address));
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        Answer(agent.run(request.body(body).unwrap()).unwrap())
    }

    pub fn get(&self, path: &str) -> Answer {
        self.raw("GET", path, &[("x-api-key", KEY)], b"")
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        self.raw("POST", path, &[("x-api-key", KEY)], body.to_string().as_bytes())
    }

    pub fn stream(&self, path: &str, body: &Value) -> impl Iterator<Item = Value> + use<> {
        let Answer(response) = self.post(path, &with(body, json!({"stream": true})));
        assert_eq!(response.status(), 200, "{}", Answer(response).text());
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        let mut name = None;
        let lines = BufReader::new(response.into_body().into_reader()).lines();
        lines.map(Result::unwrap).filter_map(move |line| {
            name = line.strip_prefix("event: ").map(String::from).or(name.take());
            let data = line.strip_prefix("data: ")?;
            let event = if data == "[DONE]" { data.into() } else { data.parse::<Value>().unwrap() };
            assert_eq!(name.take().as_deref(), event["type"].as_str());
            Some(event)
        })
    }

    /// Sends a request and reads nothing.
    pub fn send_only(&self, path: &str, body: &Value) -> TcpStream {
        let (mut socket, body) = (TcpStream::connect(self.address).unwrap(), body.to_string());
        let head = format!("host: test\r\nx-api-key: {KEY}\r\ncontent-length: {}", body.len());
        write!(socket, "POST {path} HTTP/1.1\r\n{head}\r\n\r\n{body}").unwrap();
        socket
    }

    pub fn metric(&self, name: &str) -> f64 {
        let (text, prefix) = (self.get("/metrics").text(), format!("emelex_{name} "));
        text.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap().parse().unwrap()
    }

    #[track_caller]
    pub fn wait_for(&self, metric: &str, value: usize) {
        wait_until(|| self.metric(metric) == value as f64);
    }

    /// Loads and unloads so far, as in `+a -a`.
    pub fn changes(&self) -> String {
        let notices = self.notices.lock().unwrap();
        let changes = notices.iter().filter_map(|notice| match notice {
            Notice::Loaded { id, .. } => Some(id.replace("local:", "+")),
            Notice::Unloaded { id, .. } => Some(id.replace("local:", "-")),
            _ => None,
        });
        changes.collect::<Vec<_>>().join(" ")
    }

    pub fn stop(&mut self) {
        self.stop = None;
        wait_until(|| TcpStream::connect(self.address).is_err());
    }

    pub fn has_stopped(&self) -> bool {
        self.thread.is_finished()
    }
}

pub struct Answer(pub Response<ureq::Body>);

impl Answer {
    pub fn text(self) -> String {
        self.0.into_body().read_to_string().unwrap()
    }

    #[track_caller]
    pub fn json(self, status: u16) -> Value {
        let (actual, kind) = (self.0.status(), self.0.headers()["content-type"].clone());
        let text = self.text();
        assert_eq!(
            (actual.as_u16(), kind.to_str().unwrap()),
            (status, "application/json"),
            "{text}"
        );
        text.parse().unwrap()
    }
}

#[track_caller]
pub fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "the condition never held");
        thread::sleep(Duration::from_millis(5));
    }
}

pub fn with(body: &Value, more: Value) -> Value {
    let mut fields = body.as_object().unwrap().clone();
    fields.extend(more.as_object().unwrap().clone());
    fields.into()
}

/// A request that each API understands, and to which the model answers `script` without thinking.
pub fn saying(script: &str) -> Value {
    let text = format!("«{script}»");
    json!({
        "messages": [{"role": "user", "content": text}], "input": text, "max_tokens": 1000,
        "reasoning_effort": "none", "reasoning": {"effort": "none"},
    })
}

pub fn continuing(script: &str) -> Value {
    json!({"prompt": format!("«{script}»<|im_start|>assistant\n"), "max_tokens": 1000})
}

/// A request to each route that generates.
pub fn every_api(script: &str) -> [(&'static str, Value); 4] {
    [CHAT, COMPLETIONS, RESPONSES, MESSAGES]
        .map(|path| (path, if path == COMPLETIONS { continuing(script) } else { saying(script) }))
}

pub fn city_schema() -> Value {
    json!({
        "type": "object", "properties": {"city": {"type": "string"}},
        "required": ["city"], "additionalProperties": false,
    })
}

/// The strings at one place in each event, joined.
pub fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

/// The events' types, each run of one type given once.
pub fn types(events: &[Value]) -> Vec<&str> {
    let mut types: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    types.dedup();
    types
}
