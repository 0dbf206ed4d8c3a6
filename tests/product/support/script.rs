//! A scripted model behind a chat completions endpoint on the loopback interface.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};

use super::Home;

/// One response.
#[derive(Clone)]
pub enum Step {
    Say(String),
    Calls(Vec<(&'static str, Value)>),
    /// Says this much, then waits for the client to leave.
    Stall(&'static str),
    /// Says this much, then hangs up.
    Break(&'static str),
    Status(u16, &'static str),
}

pub struct Script {
    pub url: String,
    requests: Arc<Mutex<Vec<Value>>>,
}

pub fn say(text: &str) -> Step {
    Step::Say(text.into())
}

pub fn call(name: &'static str, arguments: Value) -> Step {
    Step::Calls(vec![(name, arguments)])
}

pub fn shell(command: &str) -> Step {
    call("shell", json!({"command": command}))
}

impl Script {
    /// Gives these responses in order.
    pub fn of(steps: impl IntoIterator<Item = Step>) -> Self {
        let steps = Mutex::new(steps.into_iter().collect::<Vec<_>>().into_iter());
        Self::deciding(move |_| {
            steps.lock().unwrap().next().unwrap_or(Step::Status(400, "the script has ended"))
        })
    }

    pub fn deciding(decide: impl Fn(&Value) -> Step + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/v1", listener.local_addr().unwrap());
        let (script, decide) = (Self { url, requests: Arc::default() }, Arc::new(decide));
        let requests = script.requests.clone();
        thread::spawn(move || {
            for stream in listener.incoming() {
                let (requests, decide) = (requests.clone(), decide.clone());
                thread::spawn(move || {
                    let stream = stream?;
                    let request = read_request(&stream)?;
                    requests.lock().unwrap().push(request.clone());
                    respond(stream, decide(&request))
                });
            }
        });
        script
    }

    /// A new home whose provider this is.
    pub fn home(&self) -> Home {
        let home = Home::new().with_variable("PATH", "/usr/bin:/bin");
        self.serve(&home);
        home
    }

    pub fn serve(&self, home: &Home) {
        home.run(&format!("agent endpoint --url {} --model scripted", self.url)).succeeds();
    }

    /// The bodies so far, each with its `authorization` header as a field.
    pub fn requests(&self) -> Vec<Value> {
        self.requests.lock().unwrap().clone()
    }

    /// The text of the last message of the latest request.
    pub fn last_heard(&self) -> String {
        last_message(self.requests().last().unwrap())["content"].as_str().unwrap().into()
    }
}

pub fn last_message(request: &Value) -> &Value {
    request["messages"].as_array().unwrap().last().unwrap()
}

fn read_request(stream: &TcpStream) -> io::Result<Value> {
    let (mut reader, mut length, mut authorization) = (BufReader::new(stream), 0, None);
    for line in reader.by_ref().lines() {
        match line?.split_once(' ') {
            Some(("content-length:", value)) => length = value.parse().unwrap(),
            Some(("authorization:", value)) => authorization = Some(value.to_owned()),
            Some(_) => {}
            None => break,
        }
    }
    let mut request: Value = serde_json::from_reader(reader.take(length))?;
    request["authorization"] = authorization.into();
    Ok(request)
}

fn respond(mut stream: TcpStream, step: Step) -> io::Result<()> {
    let event = |delta: Value, finish_reason: Option<&str>| {
        format!(
            "data: {}\n\n",
            json!({"choices": [{"delta": delta, "finish_reason": finish_reason}]})
        )
    };
    let text = |text: &str| -> String {
        text.split_inclusive(' ').map(|word| event(json!({"content": word}), None)).collect()
    };
    let end = |reason| event(json!({}), Some(reason)) + "data: [DONE]\n\n";
    let (status, body) = match &step {
        Step::Say(said) => (200, text(said) + &end("stop")),
        Step::Stall(said) | Step::Break(said) => (200, text(said)),
        Step::Status(status, message) => {
            (*status, json!({"error": {"message": message}}).to_string())
        }
        Step::Calls(calls) => {
            let parts = calls.iter().enumerate().flat_map(|(index, (name, arguments))| {
                let arguments = arguments.to_string();
                let (head, tail) = arguments.split_at(1);
                let function = json!({"name": name, "arguments": head});
                [
                    json!({"index": index, "id": format!("call_{index}"), "function": function}),
                    json!({"index": index, "function": {"arguments": tail}}),
                ]
            });
            let events: String =
                parts.map(|part| event(json!({"tool_calls": [part]}), None)).collect();
            (200, events + &end("tool_calls"))
        }
    };
    let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\nretry-after: 0\r\n\r\n");
    stream.write_all((head + &body).as_bytes())?;
    if matches!(step, Step::Stall(_)) {
        io::copy(&mut stream, &mut io::sink())?;
    }
    Ok(())
}
