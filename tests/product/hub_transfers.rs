//! Large files, silent servers, and files that need no transfer.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use crate::support::hub::listed_hash;
use crate::support::{Checkpoint, Fault, GREETING, Home, Hub, REPO, wait_until};

const WEIGHTS: &str = "model.safetensors";
const DOWNLOAD: &str = "hub download acme/tiny";
const PIECE: usize = 16 << 20;

/// Weights of two pieces, thanks to a header that ends in a pattern of white space.
fn large() -> Checkpoint {
    let checkpoint = Checkpoint::greeting();
    let (len, rest) = checkpoint.files[WEIGHTS].split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
    let padding = b"  \n \t  ".repeat(PIECE / 56 * 8);
    let len = ((header.len() + padding.len()) as u64).to_le_bytes();
    let weights = [&len, header, &padding, data].concat();
    checkpoint.with_file(WEIGHTS, weights)
}

fn sorted_offsets(hub: &Hub) -> Vec<usize> {
    let mut offsets: Vec<_> = hub.requests(WEIGHTS).iter().map(|request| request.from).collect();
    offsets.sort_unstable();
    offsets
}

fn assert_installed(home: &Home, checkpoint: &Checkpoint) {
    let folder = home.model_path(REPO);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), checkpoint.files.len());
    for (name, contents) in &checkpoint.files {
        assert!(fs::read(folder.join(name)).unwrap() == *contents, "{name} differs");
    }
}

/// Lays a checkpoint out as `hf download` does, and gives the repository's folder.
fn cache(root: &Path, commit: &str, checkpoint: &Checkpoint) -> PathBuf {
    let repository = root.join("models--Acme--Tiny");
    let snapshot = repository.join("snapshots").join(commit);
    for folder in [&snapshot, &repository.join("blobs"), &repository.join("refs")] {
        fs::create_dir_all(folder).unwrap();
    }
    fs::write(repository.join("refs/main"), commit).unwrap();
    for (name, contents) in &checkpoint.files {
        let blob = Path::new("blobs").join(listed_hash(name, contents));
        fs::write(repository.join(&blob), contents).unwrap();
        symlink(Path::new("../..").join(blob), snapshot.join(name)).unwrap();
    }
    repository
}

#[test]
fn ranges_come_at_once_and_each_resumes_after_a_kill() {
    let hub = Hub::serving(large());
    let home = Home::with_hub(&hub);
    hub.inject(WEIGHTS, vec![Fault::Stall(5000); 2]);
    let mut killed = home.command(DOWNLOAD).spawn().unwrap();
    let staged = home.path().join("models/staging/hub+acme--tiny").join(hub.commit());
    let ledger = staged.join("files/.model.safetensors.ledger");
    wait_until(|| fs::read(&ledger).is_ok_and(|counts| counts == 5000_u64.to_le_bytes().repeat(2)));
    killed.kill().and_then(|()| killed.wait()).unwrap();

    home.run(DOWNLOAD).succeeds();
    assert_eq!(sorted_offsets(&hub), [0, 5000, PIECE, PIECE + 5000]);
    assert_installed(&home, &large());
}

#[test]
fn a_server_without_ranges_gets_one_more_request() {
    let hub = Hub::serving(large());
    let home = Home::with_hub(&hub);
    hub.inject(WEIGHTS, vec![Fault::IgnoreRange; 9]);
    home.run(DOWNLOAD).succeeds();
    assert!(hub.requests(WEIGHTS).len() <= 3);
    assert_installed(&home, &large());
}

#[test]
fn a_silent_connection_is_replaced_and_an_expired_address_renewed() {
    let (hub, cdn) = (Hub::serving(Checkpoint::greeting()), Hub::serving(Checkpoint::greeting()));
    let home = Home::with_hub(&hub);
    home.configure("hub.stall_seconds = 3");
    let signed = format!("{}/{REPO}/resolve/{}/{WEIGHTS}?signature=sealed", cdn.url, cdn.commit());
    hub.inject(WEIGHTS, [Fault::Status(302, vec![("Location", signed)])]);
    cdn.inject(WEIGHTS, [Fault::Stall(1000), Fault::Status(403, vec![])]);
    let outcome = home.run(DOWNLOAD).fails(0, &["Trying again"]);
    assert!(!outcome.stderr.contains("sealed"));
    assert_eq!([sorted_offsets(&cdn), sorted_offsets(&hub)], [[0, 1000], [0, 1000]]);
    assert_installed(&home, &Checkpoint::greeting());
}

#[test]
fn an_update_fetches_what_changed_and_shares_the_rest() {
    let hub = Hub::serving(Checkpoint::greeting());
    let home = Home::with_hub(&hub);
    home.run("models update acme/tiny").fails(1, &["not installed"]);
    home.run(DOWNLOAD).succeeds();
    home.import("mine", &Checkpoint::saying("mine")).succeeds();
    assert_eq!(home.run("models update").succeeds().stdout, "acme/tiny is up to date\n");

    let inode = || home.model_path(REPO).join(WEIGHTS).metadata().unwrap().ino();
    let (before, requests) = (inode(), hub.requests("/resolve/").len());
    let changed =
        Checkpoint::greeting().with_file("generation_config.json", r#"{"temperature":0.1}"#);
    hub.publish(changed.clone());
    assert_eq!(home.run("--json models update").succeeds().last_record()["changed"], true);
    assert_eq!((inode(), hub.requests("/resolve/").len()), (before, requests + 1));
    assert_installed(&home, &changed);
    home.run("models verify").succeeds();
}

#[test]
fn a_download_never_adds_to_a_file_that_a_snapshot_shares() {
    let hub = Hub::serving(Checkpoint::greeting());
    let home = Home::with_hub(&hub);
    home.run(DOWNLOAD).succeeds();
    hub.publish(large());
    let staged = home.path().join("models/staging/hub+acme--tiny").join(hub.commit()).join("files");
    fs::create_dir_all(&staged).unwrap();
    fs::hard_link(home.model_path(REPO).join(WEIGHTS), staged.join(WEIGHTS)).unwrap();
    home.run(DOWNLOAD).succeeds();
    assert_eq!(home.run("models verify").succeeds().stdout.lines().count(), 2);
}

#[test]
fn the_hugging_face_cache_is_reused_where_it_is_right_and_never_changed() {
    let checkpoint = Checkpoint::greeting();
    let hub = Hub::serving(checkpoint.clone());
    let home = Home::with_hub(&hub);
    let root = home.work().with_file_name(".cache/huggingface/hub");
    let snapshot = cache(&root, &hub.commit(), &checkpoint).join("snapshots").join(hub.commit());
    let spoiled = vec![b' '; checkpoint.files["config.json"].len()];
    fs::write(snapshot.join("config.json"), &spoiled).unwrap();

    home.run(DOWNLOAD).succeeds();
    assert_eq!([hub.requests("/resolve/").len(), hub.requests("/config.json").len()], [1, 1]);
    assert_installed(&home, &checkpoint);
    assert_eq!(fs::read(snapshot.join("config.json")).unwrap(), spoiled);
    assert!(!snapshot.join(WEIGHTS).metadata().unwrap().permissions().readonly());
}

#[test]
fn a_cached_repository_is_imported_under_its_own_name() {
    for (path, flag) in [("", ""), ("/snapshots/0abc", "--symlink"), ("", "--move")] {
        let home = Home::new();
        let repository = cache(&home.work(), "0abc", &Checkpoint::greeting());
        home.run(&format!("model import models--Acme--Tiny{path} {flag}")).succeeds();
        let answer = home.run("generate Hello --model local:Tiny").succeeds().stdout;
        assert_eq!(answer.trim(), GREETING);
        assert!(repository.join("snapshots/0abc").join(WEIGHTS).exists());
    }
}
