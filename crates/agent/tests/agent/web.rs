use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread;

use emelex_agent::Toolbox;
use serde_json::json;

use crate::rig::{Rig, assert_has};

const RESULTS: &str = r#"<a class="result__a" href="/l/?uddg=https%3A%2F%2Fexample.com%2Fy.js">Ad</a>
    <a class="result__snippet">Buy</a>
    <a rel="nofollow" class="result__a" href="/l/?uddg=https%3A%2F%2Fexample.org%2Fa%3Fb%3D1&amp;rut=x">Salt &amp; <b>ice</b></a>
    <a class="result__snippet" href="x">It <b>melts</b>.</a>"#;

/// Serves pages on the loopback interface, and gives its address.
fn site() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for stream in listener.incoming() {
            let mut stream = stream?;
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = head[0].split(' ').nth(1).unwrap();
            let html = "200 OK\r\ncontent-type: text/html";
            let (status, body) = match path.strip_prefix("/to/") {
                Some(target) => {
                    (format!("302 Found\r\nset-cookie: a=b\r\nlocation: {target}"), String::new())
                }
                None => match path {
                    "/page" => {
                        (html.into(), "<script>x()</script><h1>Title</h1><p>A &lt; b</p>".into())
                    }
                    "/loop" => ("302 Found\r\nlocation: /loop".into(), String::new()),
                    "/?q=salt" => (html.into(), RESULTS.into()),
                    "/?q=robot" => (html.into(), "<form id=\"challenge-form\">".into()),
                    "/?q=new" => {
                        (html.into(), "<a href=\"https://example.org\">Other markup</a>".into())
                    }
                    _ => ("200 OK".into(), head.join("\n")),
                },
            };
            write!(stream, "HTTP/1.1 {status}\r\nconnection: close\r\n\r\n{body}")?;
        }
        io::Result::Ok(())
    });
    address
}

#[test]
fn pages_come_as_text_and_an_approval_covers_one_site() {
    let (mut rig, site, other) = (Rig::new(), site(), site());
    let mut fetch = |path: &str| rig.call("web_fetch", json!({"url": format!("{site}{path}")}));
    assert_eq!(fetch("/to//page"), "# Title\n\nA < b");
    let headers = fetch("/to//headers");
    assert!(
        headers.contains("user-agent")
            && !headers.contains("cookie")
            && !headers.contains("referer")
    );
    assert_has(&fetch("/loop"), &["more than 5 times"]);
    assert_has(&fetch(&format!("/to/{other}/page")), &["Error", "Fetch that"]);
    assert_has(&fetch("/to/file:///page"), &["not a web page"]);
    assert_eq!(rig.asked.len(), 1);
}

#[test]
fn a_search_gives_results_or_none_or_says_that_it_was_turned_away() {
    let toolbox = Toolbox { web_search: site().parse().ok(), ..Toolbox::default() };
    let mut rig = Rig::with(toolbox, |workspace| workspace, |agent| agent);
    let mut search = |query| rig.call("web_search", json!({"query": query}));
    assert_eq!(search("salt"), "Salt & ice\nhttps://example.org/a?b=1\nIt melts.");
    assert_eq!(search("new"), "No results.");
    assert_has(&search("robot"), &["unavailable"]);
    assert_eq!(rig.asked[0].preview, "robot");
}
