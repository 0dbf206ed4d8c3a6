use std::fs;

use crate::support::{Checkpoint, Home, Hub, gguf};

/// A header this long takes a second read to see whole.
const LONG_HEADER: usize = 1 << 20;

fn repository() -> Checkpoint {
    let [first, second] = gguf::saying("split", "llama", 2, LONG_HEADER).try_into().unwrap();
    Checkpoint { files: Default::default() }
        .with_file("tiny-Q4_0.gguf", gguf::saying("one", "llama", 1, 0).concat())
        .with_file(
            "tiny-Q2_K.gguf",
            [gguf::saying("odd", "gpt9", 1, 0).concat(), vec![0; LONG_HEADER]].concat(),
        )
        .with_file("F32/tiny-F32-00001-of-00002.gguf", first)
        .with_file("F32/tiny-F32-00002-of-00002.gguf", second)
        .with_file("mmproj-F32.gguf", "x")
}

#[test]
fn a_label_downloads_its_file_or_split_set_alone() {
    let hub = Hub::serving(repository());
    let home = Home::with_hub(&hub);
    home.run("hub download acme/tiny").fails(1, &["F32, Q2_K, Q4_0"]);
    assert_eq!(home.run("generate Hello --model acme/tiny:q4_0").succeeds().stdout, "one\n");
    assert_eq!(hub.requests("/resolve/").len(), 1);
    assert_eq!(home.run("generate Hello --model acme/tiny:F32").succeeds().stdout, "split\n");
    assert!(hub.requests("mmproj").is_empty());
    home.run("models verify").succeeds();
}

#[test]
fn a_header_describes_or_refuses_a_model() {
    let hub = Hub::serving(repository());
    let home = Home::with_hub(&hub);
    let record = home.run("--json hub inspect acme/tiny:F32").succeeds().last_record();
    assert!(
        record["family"] == "llama" && record["capabilities"].to_string().contains("task:chat"),
        "{record}"
    );
    let refusal = home.run("--json hub download acme/tiny:Q2_K").fails(1, &["gpt9"]);
    assert_eq!((refusal.stdout.as_str(), hub.requests("Q2_K").len()), ("", 1));
}

#[test]
fn a_file_or_any_part_of_a_split_one_is_imported() {
    let home = Home::new();
    fs::create_dir(home.work().join("F32")).unwrap();
    repository().write(&home.work());
    fs::copy(home.work().join("tiny-Q4_0.gguf"), home.work().join("blob")).unwrap();
    for (path, name, answer) in [
        ("tiny-Q4_0.gguf", "tiny-Q4_0", "one\n"),
        ("blob", "blob", "one\n"),
        ("F32/tiny-F32-00002-of-00002.gguf", "tiny-F32", "split\n"),
    ] {
        home.run(&format!("model import {path}")).succeeds();
        assert_eq!(
            home.run(&format!("generate Hello --model local:{name}")).succeeds().stdout,
            answer
        );
    }
}
