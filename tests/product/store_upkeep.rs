//! Moved and linked imports, the load test, and what removal spares.

use std::fs;
use std::os::unix::fs::symlink;

use crate::support::{Checkpoint, Fault, GREETING, Home, Hub, REPO, gguf};

const WEIGHTS: &str = "model.safetensors";

#[test]
fn a_move_deletes_the_models_files_and_names_those_that_stay() {
    let home = Home::new();
    let (bare, full) = (home.work().join("bare"), home.work().join("full"));
    Checkpoint::greeting().write(&bare);
    Checkpoint::greeting().with_file("notes.txt", "mine").write(&full);
    home.run("model import bare --move --symlink").fails(2, &[]);
    assert_eq!(home.run("model import bare --move").succeeds().stderr, "");
    home.run("model import full --move").fails(0, &["notes.txt stays"]);
    assert!(!bare.exists() && fs::read_dir(&full).unwrap().count() == 1);
    assert_eq!(home.run("generate Hello --model local:bare").succeeds().stdout.trim(), GREETING);

    let own = home.model_path("local:bare");
    home.run(&format!("model import {} --move", own.display())).fails(1, &["the store depends"]);
    home.run("models verify").succeeds();
}

#[test]
fn a_move_keeps_its_source_if_the_copy_is_damaged_or_a_link_needs_it() {
    let home = Home::with_model(Checkpoint::greeting());
    let copy = home.model_path("local:tiny").join(WEIGHTS);
    let len = copy.metadata().unwrap().len() as usize;
    fs::remove_file(&copy).and_then(|()| fs::write(&copy, vec![0; len])).unwrap();
    home.run("model import tiny --move").fails(1, &["damaged"]);
    home.run("model import tiny --symlink --name linked").succeeds();
    home.run("model import tiny --move --name other").fails(1, &["local:linked@"]);
    assert!(home.work().join("tiny").join(WEIGHTS).exists());
}

#[test]
fn a_move_spares_the_files_that_a_snapshot_reaches_by_another_path() {
    let home = Home::with_model(Checkpoint::greeting());
    let (snapshots, elsewhere) = (home.path().join("models/snapshots"), home.work().join("disk"));
    fs::rename(&snapshots, &elsewhere).and_then(|()| symlink(&elsewhere, &snapshots)).unwrap();
    let own = home.model_path("local:tiny");
    home.run(&format!("model import {} --move --name tiny", own.display()))
        .fails(1, &["local:tiny@", "depends"]);

    let view = home.work().join("view");
    fs::create_dir(&view).unwrap();
    for name in Checkpoint::greeting().files.keys() {
        symlink(home.work().join("tiny").join(name), view.join(name)).unwrap();
    }
    home.run("model import view --symlink").succeeds();
    home.run("model import tiny --move").fails(1, &["local:view@", "depends"]);
    assert_eq!(home.run("models verify").succeeds().stdout.lines().count(), 2);
}

#[test]
fn a_file_that_no_manifest_can_name_is_refused_and_stays() {
    let (home, odd) = (Home::new(), r"odd\shard.safetensors");
    let source = home.work().join("tiny");
    let index = serde_json::json!({"weight_map": {"model.norm.weight": odd}}).to_string();
    Checkpoint::greeting().with_file("model.safetensors.index.json", index).write(&source);
    fs::rename(source.join(WEIGHTS), source.join(odd)).unwrap();
    for flag in ["--move", "--symlink", ""] {
        home.run(&format!("model import tiny {flag}")).fails(1, &[odd, "rename it"]);
    }
    assert!(home.snapshots().is_empty() && source.join(odd).exists());
}

#[test]
fn a_link_is_checked_at_each_use_and_only_its_record_is_removed() {
    let home = Home::new();
    let source = home.work().join("tiny");
    Checkpoint::saying("one").write(&source);
    home.run("model import tiny --symlink").succeeds();
    let (id, generate) = (home.snapshots().remove(0), "generate Hello --model local:tiny");
    assert_eq!(home.model_path("local:tiny"), source.canonicalize().unwrap());
    assert!(!source.join(WEIGHTS).metadata().unwrap().permissions().readonly());

    Checkpoint::saying("two").write(&source);
    home.run(generate).fails(1, &["model.safetensors has changed"]);
    Checkpoint::saying("one").with_file("chat_template.jinja", "x").write(&source);
    home.run("generate Hello").fails(1, &["chat_template.jinja has joined"]);
    fs::rename(source.join("chat_template.jinja"), source.join("notes.txt")).unwrap();
    assert_eq!(home.run(generate).succeeds().stdout, "one\n");
    let away = home.work().join("away");
    fs::rename(&source, &away).unwrap();
    home.run("models path local:tiny").fails(1, &["cannot be read"]);
    fs::rename(&away, &source).unwrap();

    home.run(&format!("models remove {id}")).succeeds();
    assert!(home.snapshots().is_empty() && source.join(WEIGHTS).exists());
}

#[test]
fn a_gguf_file_is_linked_or_moved_without_its_neighbours() {
    let home = Home::new();
    for name in ["one", "two"] {
        let file = gguf::saying(name, "llama", 1, 0).concat();
        fs::write(home.work().join(format!("{name}.gguf")), file).unwrap();
    }
    home.run("model import one.gguf --symlink").succeeds();
    assert_eq!(home.run("model import two.gguf --move").succeeds().stderr, "");
    assert!(!home.work().join("two.gguf").exists());
    for name in ["one", "two"] {
        let answer = home.run(&format!("generate Hello --model local:{name}")).succeeds().stdout;
        assert_eq!(answer.trim(), name);
    }
}

#[test]
fn weights_that_compute_no_numbers_are_not_published() {
    let mut broken = Checkpoint::greeting();
    let weights = broken.files.get_mut(WEIGHTS).unwrap();
    weights.last_chunk_mut().map(|last| *last = f32::NAN.to_le_bytes()).unwrap();
    let hub = Hub::serving(broken.clone());
    let home = Home::with_hub(&hub);
    home.run("hub download acme/tiny").fails(1, &["load test"]);
    home.import("tiny", &broken).fails(1, &["load test"]);
    home.run("model import tiny --symlink").fails(1, &["load test"]);
    assert!(home.snapshots().is_empty());
}

#[test]
fn gc_and_remove_spare_what_a_session_or_a_setting_names() {
    let hub = Hub::serving(Checkpoint::greeting());
    let home = Home::with_hub(&hub);
    let [chatted, pinned, replaced, newest] = ["a", "b", "c", "d"].map(|reply| {
        hub.publish(Checkpoint::saying(reply));
        home.run("hub download acme/tiny").succeeds();
        format!("{REPO}@{}", hub.commit())
    });
    home.run(&format!("chat Hello --model {chatted}")).succeeds();
    home.run(&format!("models default {pinned}")).succeeds();
    fs::write(home.work().join(".emelex.toml"), "default_model = 'local:mine'").unwrap();
    home.import("mine", &Checkpoint::saying("old")).succeeds();
    home.import("mine", &Checkpoint::saying("new")).succeeds();
    hub.publish(Checkpoint::saying("e"));
    hub.inject(WEIGHTS, [Fault::Status(403, vec![])]);
    home.run("models update").fails(1, &["403"]);

    let planned = home.run("--json models gc --dry-run").succeeds().records();
    assert!(planned.len() == 3 && planned[0]["id"].is_null() && planned[1]["id"] == replaced);
    assert_eq!(home.run("--json models gc").succeeds().records()[..2], planned[..2]);
    assert_eq!(home.run("--json models gc").succeeds().last_record()["bytes"], 0);
    let left = home.snapshots();
    assert_eq!((&left[..3], left.len()), (&[newest, pinned, chatted.clone()][..], 5));
    home.run("models verify").succeeds();

    home.run(&format!("models remove {chatted}")).fails(1, &["1 stored Session", "--force"]);
    assert_eq!(home.run("resume Hello").succeeds().stdout, "a\n");
    home.run(&format!("models remove {chatted} --force")).succeeds();
}
