//! A Hub on the loopback interface that serves one repository, and misbehaves on request.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};

use super::Checkpoint;

pub const REPO: &str = "acme/tiny";
const PAGE_ENTRIES: usize = 4;

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    pub from: usize,
    pub authorization: Option<String>,
}

#[derive(Clone)]
pub enum Fault {
    Status(u16, Vec<(&'static str, String)>),
    /// Closes the connection after this many bytes of the body.
    Cut(usize),
    /// Sends this many bytes of the body, then waits for the client to leave.
    Stall(usize),
    IgnoreRange,
    FlipByte,
}

#[derive(Default)]
struct State {
    commit: String,
    files: BTreeMap<String, Vec<u8>>,
    faults: Vec<(String, Fault)>,
    requests: Vec<Request>,
}

pub struct Hub {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn serving(checkpoint: Checkpoint) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            state: Arc::default(),
        };
        hub.publish(checkpoint);
        let state = hub.state.clone();
        thread::spawn(move || {
            for stream in listener.incoming() {
                let state = state.clone();
                thread::spawn(move || answer(stream?, &state));
            }
        });
        hub
    }

    /// Replaces the repository's files, as a new commit.
    pub fn publish(&self, checkpoint: Checkpoint) {
        let mut state = self.state.lock().unwrap();
        let contents: Vec<_> = checkpoint.files.values().map(Vec::as_slice).collect();
        state.commit = hex::encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, &contents.concat()));
        state.files = checkpoint.files;
    }

    pub fn commit(&self) -> String {
        self.state.lock().unwrap().commit.clone()
    }

    /// Spoils the next requests whose path holds `part`, one fault each.
    pub fn inject(&self, part: &str, faults: impl IntoIterator<Item = Fault>) {
        self.state
            .lock()
            .unwrap()
            .faults
            .extend(faults.into_iter().map(|fault| (part.into(), fault)));
    }

    /// The requests so far whose path holds `part`.
    pub fn requests(&self, part: &str) -> Vec<Request> {
        self.state
            .lock()
            .unwrap()
            .requests
            .iter()
            .filter(|request| request.path.contains(part))
            .cloned()
            .collect()
    }
}

impl State {
    fn route(&self, request: &Request) -> (u16, Vec<(&'static str, String)>, Vec<u8>) {
        let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
        let commit = &self.commit;
        let file = path
            .strip_prefix(&format!("/{REPO}/resolve/{commit}/"))
            .and_then(|name| self.files.get(name));
        if path == format!("/api/models/{REPO}") {
            (200, vec![], json!({"id": REPO, "sha": commit}).to_string().into())
        } else if path == format!("/api/models/{REPO}/tree/{commit}") {
            let start = query.strip_prefix("cursor=").map_or(0, |cursor| cursor.parse().unwrap());
            let entries: Vec<_> = self
                .files
                .iter()
                .skip(start)
                .take(PAGE_ENTRIES)
                .map(|(name, bytes)| entry(name, bytes))
                .collect();
            let end = start + entries.len();
            let next = (end < self.files.len())
                .then(|| ("Link", format!("<{path}?cursor={end}>; rel=\"next\"")));
            (200, next.into_iter().collect(), json!(entries).to_string().into())
        } else if let Some(bytes) = file {
            (if request.from > 0 { 206 } else { 200 }, vec![], bytes[request.from..].into())
        } else {
            (401, vec![], vec![])
        }
    }
}

fn entry(name: &str, bytes: &[u8]) -> Value {
    let blob = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
    let mut entry = json!({"type": "file", "path": name, "size": bytes.len(), "oid": hex::encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, &blob))});
    if !name.ends_with(".json") {
        entry["lfs"] = json!({"oid": hex::encode(digest(&SHA256, bytes)), "size": bytes.len()});
    }
    entry
}

fn answer(mut stream: TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let head: Vec<_> = BufReader::new(&stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { return Ok(()) };
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
    let mut request = Request {
        path: path.into(),
        from: header("range: bytes=")
            .map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
        authorization: header("authorization: ").map(String::from),
    };

    let mut state = state.lock().unwrap();
    state.requests.push(request.clone());
    let fault = state
        .faults
        .iter()
        .position(|(part, _)| path.contains(part))
        .map(|at| state.faults.remove(at).1);
    if matches!(fault, Some(Fault::IgnoreRange)) {
        request.from = 0;
    }
    let (mut status, mut headers, mut body) = state.route(&request);
    drop(state);

    match &fault {
        // A careless server quotes the request in its errors.
        Some(Fault::Status(code, extra)) => {
            (status, headers, body) = (*code, extra.clone(), head.join("\n").into())
        }
        Some(Fault::FlipByte) => *body.last_mut().unwrap() ^= 1,
        _ => {}
    }
    let headers: String =
        headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    write!(
        stream,
        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n",
        body.len()
    )?;
    match fault {
        Some(Fault::Cut(bytes)) => stream.write_all(&body[..bytes]),
        Some(Fault::Stall(bytes)) => {
            stream.write_all(&body[..bytes]).and_then(|()| stream.read(&mut [0]).map(drop))
        }
        _ => stream.write_all(&body),
    }
}
