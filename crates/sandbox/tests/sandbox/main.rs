//! Real commands in the real sandbox.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::Command;

use emelex_sandbox::process::{self, Identity};
use emelex_sandbox::{Access, Folder, Mode, Sandbox};
use tempfile::TempDir;

struct Place {
    root: TempDir,
    sandbox: Sandbox,
}

impl Place {
    fn new(mode: Mode) -> Self {
        let root = TempDir::new().unwrap();
        for folder in ["my work/.git", "my work/deep/er", "outside", "private", "temporary"] {
            fs::create_dir_all(root.path().join(folder)).unwrap();
        }
        for file in ["my work/deep/er/.env", "private/key", "outside/data"] {
            fs::write(root.path().join(file), "content").unwrap();
        }
        let mut sandbox = Sandbox::new(mode, &root.path().join("my work"));
        sandbox.set(root.path(), Access::ReadOnly);
        sandbox.set(&root.path().join("private"), Access::Hidden);
        sandbox.hide_secrets(|path| path.ends_with(".env"));
        sandbox.withhold(["A_TOKEN".into()]);
        Self { root, sandbox }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().canonicalize().unwrap().join(name)
    }

    fn allows(&self, script: &str) -> bool {
        let mut command = self.sandbox.command("bash", &self.path("temporary"));
        command.args(["-c", script]).env("A_TOKEN", "secret").output().unwrap().status.success()
    }
}

#[test]
#[ignore = "needs the sandbox that .ci/sandbox installs"]
fn commands_and_tools_get_the_same_answers() {
    let place = Place::new(Mode::WorkspaceWrite);
    place.sandbox.probe(&place.path("temporary")).unwrap();
    for (name, access) in [
        ("my work/deep/new", Access::Writable),
        ("my work/.git/config", Access::ReadOnly),
        ("my work/deep/er/.env", Access::Hidden),
        ("outside/data", Access::ReadOnly),
        ("private/key", Access::Hidden),
    ] {
        let path = place.path(name);
        fs::write(&path, "content").unwrap();
        assert_eq!(place.sandbox.access(&path), access, "{name}");
        assert_eq!(place.allows(&format!("grep content {path:?}")), access != Access::Hidden);
        place.allows(&format!("echo changed >{path:?}"));
        let is_changed = fs::read_to_string(&path).unwrap() != "content";
        assert_eq!(is_changed, access == Access::Writable, "{name}");
    }
    assert!(!place.allows("touch ../private/lost"));
    assert!(!place.allows("mv deep moved") && !place.allows("mv .git moved"));
    assert!(place.allows(r#"[[ -z $A_TOKEN ]] && touch "$TMPDIR/kept" /dev/shm/x"#));
    assert!(place.path("temporary/kept").exists());
    assert!(!Place::new(Mode::ReadOnly).allows("touch new"));
    assert!(Place::new(Mode::DangerFullAccess).allows("touch ../outside/new; [[ -z $A_TOKEN ]]"));
}

#[test]
#[ignore = "needs the sandbox that .ci/sandbox installs"]
fn the_network_and_the_hosts_sockets_are_out_of_reach() {
    let mut place = Place::new(Mode::WorkspaceWrite);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let connect = format!(": </dev/tcp/127.0.0.1/{}", listener.local_addr().unwrap().port());
    let _socket = UnixListener::bind(place.path("outside/a socket")).unwrap();
    assert!(!place.allows(&connect));
    place.sandbox.set_network(true);
    assert!(place.allows(&connect));
    assert!(!place.allows("[[ -S '../outside/a socket' ]]"));
}

#[test]
fn a_folder_is_not_left_through_links() {
    let place = Place::new(Mode::WorkspaceWrite);
    let folder = Folder::open(&place.path("my work")).unwrap();
    symlink(place.path("outside"), place.path("my work/door")).unwrap();
    symlink(place.path("outside/data"), place.path("my work/file")).unwrap();
    symlink("deep/er/.env", place.path("my work/log")).unwrap();
    assert!(folder.write("door/data", "lost").is_err());
    assert!(folder.read("door/data").is_err() && folder.read("../outside/data").is_err());
    assert_eq!(folder.tail("log", 5, 100), "");
    folder.write("file", "one\ntwo\nthree\n").unwrap();
    assert_eq!(folder.tail("file", 2, 100), "two\nthree");
    assert_eq!(fs::read_to_string(place.path("outside/data")).unwrap(), "content");
}

#[test]
fn a_process_ends_with_its_whole_tree() {
    let mut command = Command::new("sh");
    let mut child = process::detach(command.args(["-c", "sleep 60 & sleep 60"])).spawn().unwrap();
    let root = [Identity::of(child.id()).unwrap()];
    let mut tree = Vec::new();
    let has_grown = || {
        tree = Identity::tree(&root);
        tree.len() > 1
    };
    assert_eq!(process::wait(&mut child, has_grown).unwrap(), None);
    assert!(tree.iter().all(|process| process.is_alive() == Some(false)));
}
