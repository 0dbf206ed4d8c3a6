//! The prompt cache across restarts.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use emelex_engine::{DiskCache, Options, Prompt, Reply, Request};
use emelex_prompt::{Chat, Message};

use crate::agreement::{KINDS, cold};
use crate::rig::*;

fn rig(kind: Kind, folder: &Path, key: &str, bytes: Option<u64>) -> Rig {
    let mut rig = Rig::reference(kind, LIMITS);
    rig.settings.disk = Some(DiskCache { folder: folder.into(), key: key.into(), bytes });
    rig
}

/// Starts an engine for one request, as a one-shot command does.
fn once(rig: Rig, request: Request) -> Reply {
    run(&rig.start().0, request)
}

fn counting(from: u32, count: u32) -> Request {
    let options = Options { logprobs: Some(3), ..up_to(4) };
    tokens(&Vec::from_iter(from..from + count), options)
}

fn named(from: u32, name: &str) -> Request {
    let mut request = counting(from, 70);
    request.options.conversation = Some(name.into());
    request
}

fn cached(rig: Rig, request: Request) -> usize {
    once(rig, request).completion.usage.cached_tokens
}

fn files(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_restored_conversation_agrees_with_a_cold_one() {
    for kind in KINDS {
        let (folder, cold) = (tempfile::tempdir().unwrap(), cold(kind));
        let opening = vec![Message::system("rules ".repeat(12)), Message::user("text ".repeat(15))];
        let longer =
            [&opening[..], &[Message::assistant("rewritten"), Message::user("more")]].concat();
        let other = vec![opening[0].clone(), Message::user("other")];
        for (messages, least) in [(opening, 0), (longer, 165), (other, 82)] {
            let options = Options { logprobs: Some(3), ..up_to(5) };
            let request = Request { prompt: Prompt::Chat(Chat::new(messages)), options };
            let found = once(rig(kind, folder.path(), "a", None), request.clone());
            assert!(
                found.completion.usage.cached_tokens >= least,
                "{kind:?}: {:?}",
                found.completion
            );
            assert_eq!(found.logprobs, run(&cold, request).logprobs, "{kind:?}");
        }
    }
}

#[test]
fn files_are_private_keyed_and_replaced_by_longer_ones() {
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join("new");
    let dense = |key| rig(Kind::Dense, &folder, key, None);
    assert_eq!(cached(dense("a"), counting(0, 100)), 0);
    assert_eq!(cached(dense("a"), counting(0, 200)), 100);
    let [file] = &files(&folder)[..] else { panic!("{:?}", files(&folder)) };
    assert_eq!(
        [&folder, file].map(|path| path.metadata().unwrap().permissions().mode() & 0o777),
        [0o700, 0o600]
    );
    assert_eq!(cached(dense("b"), counting(0, 200)), 0);
    assert_eq!(cached(rig(Kind::Hybrid, &folder, "b", None), counting(0, 200)), 0);
}

#[test]
fn a_damaged_file_is_a_miss() {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(8));
    let dense = || rig(Kind::Dense, folder.path(), "a", None);
    let expected = once(dense(), counting(0, 70)).logprobs;
    for case in 0..12 {
        let file = files(folder.path()).remove(0);
        let mut bytes = fs::read(&file).unwrap();
        let place =
            [3, 33, 39, 50, bytes.len() - 1].get(case).copied().unwrap_or(rng.usize(..bytes.len()));
        if case < 9 {
            bytes[place] ^= 0x10
        } else {
            bytes.truncate(place)
        }
        fs::write(&file, bytes).unwrap();
        let found = once(dense(), counting(0, 70));
        assert_eq!(
            (found.completion.usage.cached_tokens, &found.logprobs),
            (0, &expected),
            "{case}"
        );
    }
    assert_eq!(cached(dense(), counting(0, 70)), 69);
}

#[test]
fn the_least_recently_used_files_make_room_and_others_are_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let unbounded = || rig(Kind::Dense, folder.path(), "a", None);
    once(unbounded(), counting(0, 70));
    let size = files(folder.path())[0].metadata().unwrap().len();
    fs::write(folder.path().join("notes.state"), vec![0; 3 * size as usize]).unwrap();
    // Room is made for a state of full size, though the reference backend saves only tokens.
    let limit = plan(Kind::Dense).footprint().state(74) + size * 3 / 2;
    let hits = [1, 0, 2, 0, 1].map(|from| {
        // File times are only as fine as the kernel's tick.
        std::thread::sleep(Duration::from_millis(15));
        cached(rig(Kind::Dense, folder.path(), "a", Some(limit)), counting(from, 70))
    });
    assert_eq!((hits, files(folder.path()).len()), ([0, 69, 0, 69, 0], 3));
}

#[test]
fn engines_that_share_a_small_folder_stay_right() {
    let (folder, cold) = (tempfile::tempdir().unwrap(), cold(Kind::Dense));
    let expected = [0, 1, 2].map(|from| run(&cold, counting(from, 70)).logprobs);
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let (folder, expected) = (folder.path(), &expected);
            scope.spawn(move || {
                for from in (thread..thread + 9).map(|turn| turn % 3) {
                    let found =
                        once(rig(Kind::Dense, folder, "a", Some(5_500)), counting(from, 70));
                    assert_eq!(
                        (&found.logprobs, found.warnings),
                        (&expected[from as usize], vec![])
                    );
                }
            });
        }
    });
    assert!(
        files(folder.path()).iter().map(|file| file.metadata().unwrap().len()).sum::<u64>()
            <= 5_500
    );
}

#[test]
fn an_idle_engine_saves_without_being_dropped() {
    let folder = tempfile::tempdir().unwrap();
    let (engine, _) = rig(Kind::Dense, folder.path(), "a", None).start();
    run(&engine, counting(0, 70));
    while !files(folder.path()).iter().any(|file| file.extension().unwrap() == "state") {
        std::thread::sleep(Duration::from_millis(50));
    }
    assert_eq!(cached(rig(Kind::Dense, folder.path(), "a", None), counting(0, 70)), 69);
}

#[test]
fn a_forgotten_conversation_leaves_the_disk_and_is_not_saved_again() {
    let folder = tempfile::tempdir().unwrap();
    let dense = |key| rig(Kind::Dense, folder.path(), key, None);
    once(dense("a"), named(0, "gone"));
    once(dense("b"), named(0, "gone"));
    once(dense("a"), named(1, "kept"));
    let (running, _) = dense("a").start();
    run(&running, named(2, "gone"));
    DiskCache::forget(folder.path(), "gone").unwrap();
    drop(running);
    let hits = [("a", 0), ("b", 0), ("a", 1), ("a", 2)]
        .map(|(key, from)| cached(dense(key), named(from, "gone")));
    assert_eq!(hits, [0, 0, 69, 0]);
    // The name may be used again.
    assert_eq!(cached(dense("a"), named(0, "gone")), 69);
    DiskCache::forget(&folder.path().join("absent"), "gone").unwrap();
}

#[test]
fn a_conversation_that_is_forgotten_during_a_save_is_left_out_alone() {
    for names in [["gone", "kept"], ["kept", "gone"]] {
        let folder = tempfile::tempdir().unwrap();
        let dense = || rig(Kind::Dense, folder.path(), "a", None);
        let (mut saving, mut path) = (dense(), Some(folder.path().to_owned()));
        saving.on_export = Box::new(move || {
            path.take().into_iter().for_each(|path| DiskCache::forget(&path, "gone").unwrap());
        });
        let (engine, _) = saving.start();
        let requests = [0, 1].map(|from| named(from, names[from as usize]));
        let replies = requests.clone().map(|request| engine.submit(request).unwrap());
        replies.into_iter().for_each(|reply| drop(reply.blocking_reply().unwrap()));
        drop(engine);
        let hits = requests.map(|request| cached(dense(), request));
        assert_eq!(hits, names.map(|name| if name == "kept" { 69 } else { 0 }), "{names:?}");
    }
}

#[test]
fn a_file_with_damaged_tokens_is_replaced_once() {
    let folder = tempfile::tempdir().unwrap();
    let dense = || rig(Kind::Dense, folder.path(), "a", None);
    once(dense(), counting(0, 70));
    fs::write(&files(folder.path())[0], "torn").unwrap();
    let (mut saving, (sender, exports)) = (dense(), flume::unbounded());
    saving.on_export = Box::new(move || sender.send(()).unwrap());
    let (engine, _) = saving.start();
    run(&engine, counting(0, 70));
    exports.recv().unwrap();
    drop(engine);
    assert_eq!((exports.len(), cached(dense(), counting(0, 70))), (0, 69));
}

#[test]
fn a_folder_that_cannot_be_made_is_one_warning() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let (engine, _) = rig(Kind::Dense, &file.path().join("below"), "a", None).start();
    assert!(run(&engine, counting(0, 70)).warnings[0].contains("prompt_cache_dir"));
    assert_eq!(run(&engine, counting(0, 70)).warnings, [""; 0]);
}
