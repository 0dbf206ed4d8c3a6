//! A Hub on the loopback interface that follows the documented API, and misbehaves on request.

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
    /// The last byte of the range, if one was asked for.
    pub to: Option<usize>,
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

struct Repository {
    commit: String,
    files: BTreeMap<String, Vec<u8>>,
}

type Answer = (u16, Vec<(&'static str, String)>, Vec<u8>);

#[derive(Default)]
struct State {
    repositories: BTreeMap<String, Repository>,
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

    /// Replaces the files of [`REPO`], as a new commit.
    pub fn publish(&self, checkpoint: Checkpoint) {
        self.publish_as(REPO, checkpoint);
    }

    pub fn publish_as(&self, repo: &str, checkpoint: Checkpoint) {
        let contents: Vec<_> = checkpoint.files.values().map(Vec::as_slice).collect();
        let commit = sha256(&contents.concat())[..40].into();
        let repository = Repository { commit, files: checkpoint.files };
        self.state.lock().unwrap().repositories.insert(repo.into(), repository);
    }

    pub fn commit(&self) -> String {
        self.state.lock().unwrap().repositories[REPO].commit.clone()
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
    fn route(&self, request: &Request) -> Answer {
        let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
        let parameter = |name| query.split('&').find_map(|pair| pair.strip_prefix(name));
        let page = |entries: Vec<Value>, size: usize| -> Answer {
            let Ok(start) = parameter("cursor=").map_or(Ok(0), str::parse::<usize>) else {
                return (400, vec![], vec![]);
            };
            let end = entries.len().min(start + size);
            let next = (end < entries.len())
                .then(|| ("Link", format!("<{path}?cursor={end}>; rel=\"next\"")));
            (200, next.into_iter().collect(), json!(entries[start..end]).to_string().into())
        };
        let info = |(name, repository): (&String, &Repository)| json!({"id": name, "sha": repository.commit, "tags": ["mlx", "conversational"]});
        if path == "/api/models" {
            let words = parameter("search=").unwrap_or_default();
            let found = self.repositories.iter().filter(|(name, _)| name.contains(words));
            return page(found.map(info).collect(), parameter("limit=").unwrap().parse().unwrap());
        }
        for (name, repository @ Repository { commit, files }) in &self.repositories {
            let file = path.strip_prefix(&format!("/{name}/resolve/{commit}/"));
            if path == format!("/api/models/{name}") {
                return (200, vec![], info((name, repository)).to_string().into());
            } else if path == format!("/api/models/{name}/tree/{commit}") {
                return page(
                    files.iter().map(|(name, bytes)| entry(name, bytes)).collect(),
                    PAGE_ENTRIES,
                );
            } else if let Some(bytes) = file.and_then(|name| files.get(name)) {
                return match request.to {
                    Some(to) => (206, vec![], bytes[request.from..=to].into()),
                    None => (200, vec![], bytes.clone()),
                };
            }
        }
        (401, vec![], vec![])
    }
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}

/// The hash that the Hub lists for a file: Git's for a small one, and otherwise its SHA-256.
pub fn listed_hash(name: &str, bytes: &[u8]) -> String {
    if !name.ends_with(".json") {
        return sha256(bytes);
    }
    let blob = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
    hex::encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, &blob))
}

fn entry(name: &str, bytes: &[u8]) -> Value {
    let hash = listed_hash(name, bytes);
    let mut entry = json!({"type": "file", "path": name, "size": bytes.len(), "oid": hash[..40]});
    if !name.ends_with(".json") {
        entry["lfs"] = json!({"oid": hash, "size": bytes.len()});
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
    let range = header("range: bytes=").and_then(|range| range.split_once('-'));
    let mut request = Request {
        path: path.into(),
        from: range.map_or(0, |(from, _)| from.parse().unwrap()),
        to: range.map(|(_, to)| to.parse().unwrap()),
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
        (request.from, request.to) = (0, None);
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
