use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::{Checkpoint, GREETING, Home, Outcome, Pty};

fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

fn rewrite(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::remove_file(path).unwrap();
    fs::write(path, bytes).unwrap();
}

fn edit_manifest(home: &Home, key: &str, value: Value) -> PathBuf {
    let path = home.model_path("local:tiny").with_file_name("manifest.json");
    rewrite(&path, |bytes| {
        let mut manifest: Value = serde_json::from_slice(bytes).unwrap();
        manifest[key] = value;
        *bytes = manifest.to_string().into();
    });
    path
}

#[test]
fn an_import_is_a_private_read_only_copy_of_the_runtime_files() {
    let checkpoint = Checkpoint::greeting();
    let home = Home::with_model(
        checkpoint.clone().with_file("README.md", "x").with_file("adapter.safetensors", "x"),
    );
    fs::remove_dir_all(home.work().join("tiny")).unwrap();
    let folder = home.model_path("local:tiny");
    assert_eq!(names(&folder), checkpoint.files.into_keys().collect::<Vec<_>>());
    assert!(folder.join("model.safetensors").metadata().unwrap().permissions().readonly());
    assert_eq!(home.path().metadata().unwrap().permissions().mode() & 0o777, 0o700);
    assert_eq!(home.run("generate Hello").succeeds().stdout, format!("{GREETING}\n"));
}

#[test]
fn linked_files_are_copied_and_a_name_can_be_given() {
    let home = Home::new();
    Checkpoint::greeting().write(&home.work().join("blobs"));
    let linked = home.work().join("my model");
    fs::create_dir(&linked).unwrap();
    for name in names(&home.work().join("blobs")) {
        symlink(Path::new("../blobs").join(&name), linked.join(name)).unwrap();
    }
    Outcome::from(home.command("model import").arg(&linked).output().unwrap())
        .fails(1, &["my model", "--name"]);
    Outcome::from(home.command("models import mine").arg(&linked).output().unwrap()).succeeds();
    assert!(!home.model_path("local:mine").join("config.json").is_symlink());
}

#[test]
fn a_reference_means_the_newest_install_and_an_id_means_one() {
    let home = Home::with_model(Checkpoint::saying("one"));
    let first = home.snapshots().remove(0);
    home.import("tiny", &Checkpoint::saying("two")).succeeds();
    let answer =
        |model: &str| home.run(&format!("generate Hello --model {model}")).succeeds().stdout;
    assert_eq!([answer("local:tiny"), answer(&first)], ["two\n", "one\n"]);

    home.import("tiny", &Checkpoint::saying("one")).succeeds();
    assert_eq!((answer("local:TINY").as_str(), home.snapshots().len()), ("one\n", 2));
    home.run("models remove local:tiny").fails(2, &["models list"]);
    home.run(&format!("models remove {first}")).succeeds();
    assert_eq!(answer("local:tiny"), "two\n");
}

#[test]
fn a_checkpoint_that_cannot_run_is_refused_by_its_cause_and_leaves_nothing() {
    let good = Checkpoint::greeting;
    let cut = good().files["model.safetensors"][..100_000].to_vec();
    let home = Home::new();
    for (checkpoint, phrase) in [
        (good().with_file("model.safetensors", cut), "cut short"),
        (good().with_config("model_type", json!("gpt9")), "gpt9"),
        (good().with_config("rope_scaling", json!({"rope_type": "spiral"})), "spiral"),
        (good().with_config("num_hidden_layers", json!(2)), "layers.1"),
        (good().with_file("tokenizer.json", "{"), "tokenizer.json"),
    ] {
        home.import("tiny", &checkpoint).fails(1, &[phrase]);
    }
    home.run("model import absent").fails(1, &["absent"]);
    assert!(!home.path().exists());
}

#[test]
fn damage_is_found_and_the_snapshot_can_be_removed() {
    let home = Home::with_model(Checkpoint::greeting());
    let (id, folder) = (home.snapshots().remove(0), home.model_path("local:tiny"));
    home.run("models verify").succeeds();
    fs::write(folder.join("chat_template.jinja"), "x").unwrap();
    home.run("models verify").fails(1, &["chat_template.jinja does not belong"]);
    fs::remove_file(folder.join("chat_template.jinja")).unwrap();

    rewrite(&folder.join("model.safetensors"), |bytes| *bytes.last_mut().unwrap() ^= 1);
    home.run("models verify local:tiny").fails(1, &["model.safetensors has changed"]);

    rewrite(&folder.join("model.safetensors"), |bytes| bytes.truncate(10));
    home.run("generate Hello --model local:tiny")
        .fails(1, &["has 10 bytes", &format!("models remove {id}")]);
    fs::write(folder.with_file_name("manifest.json"), "{").unwrap();
    home.run(&format!("models remove {id}")).succeeds();
    assert_eq!(names(&home.path().join("models/snapshots")), [""; 0]);
}

#[test]
fn what_a_newer_release_wrote_is_refused_untouched() {
    for (key, value) in
        [("version", json!(2)), ("storage", json!({"kind": "remote", "target": "/elsewhere"}))]
    {
        let home = Home::with_model(Checkpoint::greeting());
        let id = home.snapshots().remove(0);
        let manifest = edit_manifest(&home, key, value);
        let written = fs::read(&manifest).unwrap();
        for command in [
            "generate Hello --model local:tiny",
            "model import tiny",
            "models verify",
            &format!("models remove {id}"),
        ] {
            home.run(command).fails(1, &["newer Emelex"]);
        }
        assert_eq!(fs::read(&manifest).unwrap(), written);
        home.import("other", &Checkpoint::greeting()).succeeds();
        assert_eq!(home.snapshots().len(), 1);
    }
}

#[test]
fn a_first_version_manifest_opens_and_keeps_fields_that_it_does_not_know() {
    let home = Home::with_model(Checkpoint::greeting());
    let path = edit_manifest(&home, "later", json!([1]));
    home.run("model import tiny").succeeds();
    let manifest: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    assert_eq!(
        manifest.as_object().unwrap().keys().collect::<Vec<_>>(),
        ["version", "id", "installed_at_ms", "storage", "files", "later"]
    );
    assert_eq!(
        (&manifest["version"], &manifest["storage"]),
        (&json!(1), &json!({"kind": "owned"}))
    );
    assert_eq!(
        manifest["files"][0].as_object().unwrap().keys().collect::<Vec<_>>(),
        ["name", "bytes", "sha256"]
    );
}

#[test]
fn a_loaded_snapshot_is_not_removed() {
    let home = Home::with_model(Checkpoint::greeting());
    let remove = format!("models remove {}", home.snapshots()[0]);
    let mut terminal = Pty::run(home.command("chat"));
    terminal.say("/model");
    home.run(&remove).fails(1, &["loaded by a running program"]);
    terminal.say("/quit");
    assert_eq!(terminal.exit_status(), Some(0));
    home.run(&remove).succeeds();
}

#[test]
fn a_quantized_copy_is_smaller_and_says_the_same() {
    let home = Home::with_model(Checkpoint::greeting());
    home.run("models quantize local:tiny --bits 7 --name small").fails(2, &["7"]);
    home.run("models quantize local:tiny --bits 4 --name small").succeeds();
    let listed = home.run("--json models list").records();
    assert_eq!(
        (&listed[0]["model"], &listed[0]["weights"]),
        (&json!("local:small"), &json!("4-bit"))
    );
    assert!(4 * listed[0]["bytes"].as_u64().unwrap() < listed[1]["bytes"].as_u64().unwrap());
    assert_eq!(
        home.run("generate Hello --model local:small").succeeds().stdout,
        format!("{GREETING}\n")
    );
    home.run("models verify").succeeds();
}
