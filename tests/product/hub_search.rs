use serde_json::{Value, json};

use crate::support::{Checkpoint, Fault, Home, Hub, Pty, REPO, gguf, wait_until};

const TEMPLATE: &str = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}\
    {% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}\
    <tool_call>\n{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}\n</tool_call>\
    {% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
const LONG_NAME: &str = "zoo/model-9-with-a-name-that-is-longer-than-a-narrow-line";
const DOWN: &str = "\x1b[B";
const RIGHT: &str = "\x1b[C";
const LEFT: &str = "\x1b[D";

fn with_tools(reply: &str) -> Checkpoint {
    Checkpoint::saying(reply).with_config("max_position_embeddings", json!(32_768)).with_setting(
        "tokenizer_config.json",
        "chat_template",
        json!(TEMPLATE),
    )
}

/// Ten models, of which a page has eight.
fn zoo() -> (Hub, Home) {
    let hub = Hub::serving(with_tools("tiny"));
    for index in 0..9 {
        hub.publish_as(&format!("zoo/model-{index}"), with_tools(&format!("No.{index}")));
    }
    hub.publish_as(LONG_NAME, with_tools("Last!"));
    let home = Home::with_hub(&hub);
    home.configure("hub.results = 8");
    (hub, home)
}

fn search(home: &Home, arguments: &str) -> Value {
    home.run(&format!("--json hub search {arguments}")).succeeds().last_record()
}

fn names(page: &Value) -> Vec<&str> {
    let results = page["results"].as_array().unwrap().iter();
    results.map(|found| found["id"].as_str().unwrap().split('@').next().unwrap()).collect()
}

/// Presses a key, and gives the screen once it has been drawn again.
fn after(terminal: &mut Pty, key: &str) -> String {
    terminal.press(key);
    terminal.expect("q quit");
    terminal.screen()
}

#[test]
fn only_what_runs_fits_and_uses_tools_is_listed() {
    let hub = Hub::serving(with_tools("tiny"));
    let huge = with_tools("x").with_config("num_hidden_layers", json!(24));
    let huge = huge.with_config("hidden_size", json!(1 << 16)).with_config("head_dim", json!(32));
    hub.publish_as("a/huge", huge.with_config("intermediate_size", json!(1 << 20)));
    hub.publish_as("a/odd", with_tools("x").with_config("model_type", json!("gpt9")));
    hub.publish_as("a/plain", Checkpoint::greeting());
    hub.publish_as("a/\x1b[2J", with_tools("x"));
    let quant = || gguf::saying("one", "llama", 1, 0).concat();
    let quants = Checkpoint { files: Default::default() };
    hub.publish_as(
        "a/quants",
        quants.with_file("q-Q2_K.gguf", "x").with_file("q-Q4_0.gguf", quant()),
    );
    let home = Home::with_hub(&hub);

    let page = search(&home, "");
    assert_eq!((names(&page), &page["next_cursor"]), (vec![REPO], &Value::Null));
    let skipped = page["skipped"].as_array().unwrap();
    let reasons =
        ["not a model reference", "fewer bits", "gpt9", "interaction:tools", "interaction:tools"];
    assert_eq!(skipped.len(), reasons.len());
    for (skipped, reason) in skipped.iter().zip(reasons) {
        assert!(skipped["reason"].as_str().unwrap().contains(reason), "{skipped}");
    }
    assert!(hub.requests(".safetensors").is_empty() && hub.requests("Q2_K").is_empty());

    let plain = home.run("hub search").fails(0, &["5 skipped; --verbose"]);
    for fact in ["acme/tiny\n", "weights", "memory", "context 32768", "tokens/s", "chat, tools"] {
        assert!(plain.stdout.contains(fact), "{plain:#?}");
    }
    let verbose = home.run("hub search --verbose").fails(0, &["Skipped a/odd"]);
    assert!(!verbose.stderr.contains('\x1b'));
}

#[test]
fn filters_are_those_that_capabilities_lists() {
    let hub = Hub::serving(with_tools("tiny"));
    let home = Home::with_hub(&hub);
    let (mut met, listed) = (Vec::new(), home.run("--json hub capabilities").succeeds().records());
    for filter in &listed {
        let name = filter["name"].as_str().unwrap();
        let bound = if filter["bound"] == true { ">=32k" } else { "" };
        if !names(&search(&home, &format!("--require {name}{bound}"))).is_empty() {
            met.push(name);
        }
    }
    assert_eq!(
        met.join(" "),
        "input:text task:text_generation task:chat interaction:tools interaction:system_prompt \
        interaction:structured_output acceleration:mlx weights_bytes residency_bytes context_tokens"
    );
    assert!(names(&search(&home, "--require task:chat,context_tokens>=32769")).is_empty());
    assert!(names(&search(&home, "--require weights_bytes<=1kB")).is_empty());
    home.run("hub search --require acceleration:mtp").fails(2, &["hub capabilities"]);
}

#[test]
fn a_cursor_leads_to_the_next_page_and_text_stays_text() {
    let (hub, home) = zoo();
    hub.inject("/api/models?", [Fault::Status(429, vec![("Retry-After", "1".into())])]);
    let first = search(&home, "zoo");
    let second = search(&home, &format!("zoo --cursor {}", first["next_cursor"].as_str().unwrap()));
    assert_eq!((names(&first).len(), names(&second)), (8, vec!["zoo/model-8", LONG_NAME]));
    home.run("hub search zoo --cursor odd").fails(1, &["does not know that cursor"]);
    home.run("hub search a&limit=1 b").fails(0, &["No model"]);
    assert_eq!(hub.requests("search=a%26limit%3D1+b&").len(), 1);
}

#[test]
fn each_result_says_how_much_of_it_is_here() {
    let hub = Hub::serving(with_tools("tiny"));
    let home = Home::with_hub(&hub);
    let status = || search(&home, "")["results"][0]["status"].clone();
    assert_eq!(status(), "absent");
    hub.inject(".safetensors", [Fault::Stall(10)]);
    let mut download = home.command("hub download acme/tiny").spawn().unwrap();
    wait_until(|| !hub.requests(".safetensors").is_empty());
    assert_eq!(status(), "downloading");
    download.kill().and_then(|()| download.wait()).unwrap();
    assert_eq!(status(), "paused");
    home.run("hub download acme/tiny").succeeds();
    assert_eq!(status(), "installed");
    hub.publish(with_tools("new"));
    assert_eq!(status(), "absent");
}

#[test]
fn the_browser_pages_downloads_and_opens_a_chat() {
    for columns in [40, 120] {
        let (hub, home) = zoo();
        let mut terminal = Pty::sized(home.command("hub search zoo"), columns);
        let first = after(&mut terminal, "");
        assert!(first.starts_with("▌ zoo/model-0\n") && !first.contains("model-7"), "{first}");
        assert!(first.contains("< Prev | Page 1 | Next>") && !first.contains('…'), "{first}");
        let scrolled = [DOWN; 8].map(|key| after(&mut terminal, key))[7].clone();
        assert!(scrolled.contains("▌ zoo/model-7") && !scrolled.contains("model-0"), "{scrolled}");

        let second = after(&mut terminal, RIGHT);
        assert!(second.starts_with("▌ zoo/model-8\n") && second.contains("Page 2"), "{second}");
        assert!(second.replace([' ', '\n'], "").contains(LONG_NAME), "{second}");
        assert_eq!(after(&mut terminal, LEFT), first);
        assert_eq!(after(&mut terminal, RIGHT), second);
        assert_eq!(hub.requests("/api/models?").len(), 2, "pages are kept");

        after(&mut terminal, DOWN);
        hub.inject(".safetensors", [Fault::Status(403, vec![])]);
        assert!(after(&mut terminal, "\r").contains("error: cannot download"));
        terminal.press("\r");
        terminal.expect("Start a chat?");
        assert!(!terminal.screen().contains("Page") && !terminal.screen().contains('%'));
        terminal.press("y");
        terminal.say("Hello");
        terminal.expect("Last!");
        terminal.say("/quit");
        assert_eq!(terminal.exit_status(), Some(0));

        let mut terminal = Pty::sized(home.command("hub search narrow"), columns);
        assert!(after(&mut terminal, "").contains("✓ installed"));
        terminal.press("\r");
        terminal.say("Hello");
        terminal.expect("Last!");
    }
}

#[test]
fn the_browser_follows_a_resize_and_leaves_nothing_behind() {
    let (_hub, home) = zoo();
    for (key, status) in [("q", 0), ("\x1b", 0), ("\x03", 130)] {
        let mut terminal = Pty::sized(home.command("hub search model-9"), 120);
        after(&mut terminal, "");
        terminal.resize(40);
        let narrow = after(&mut terminal, DOWN);
        assert!(narrow.matches("Page 1").count() == 1 && !narrow.contains('…'), "{narrow}");
        terminal.wait_for_raw_mode();
        terminal.press(key);
        terminal.expect("\x1b[J\x1b[?25h");
        assert_eq!((terminal.screen().trim(), terminal.exit_status()), ("", Some(status)));
    }
}

#[test]
fn a_first_model_is_recommended_even_when_search_fails() {
    let (hub, home) = zoo();
    let mut terminal = Pty::run(home.command("chat Hello"));
    terminal.expect("Download ");
    let recommended = terminal.expect("-4bit") + "-4bit";
    assert!(recommended.starts_with("mlx-community/Qwen3.5-") && hub.requests("").is_empty());
    hub.publish_as(&recommended, with_tools("Qwen"));
    hub.inject("/api/models?", [Fault::Status(404, vec![])]);
    terminal.press(&format!("{DOWN}\r"));
    terminal.expect("if any");
    terminal.press("\r");
    terminal.expect("offers no search");
    terminal.expect("Search the Hub");
    terminal.press("\r");
    terminal.expect("machine-fit");
    terminal.expect("Qwen");
    assert!(home.snapshots()[0].starts_with(&recommended));
}

#[test]
fn a_first_model_can_be_found_by_search() {
    let (_hub, home) = zoo();
    let mut terminal = Pty::run(home.command("chat Hello"));
    terminal.expect("Search the Hub");
    terminal.press(&format!("{DOWN}\r"));
    terminal.expect("if any");
    after(&mut terminal, "model-3\r");
    terminal.press("\r");
    terminal.expect("No.3");
}
