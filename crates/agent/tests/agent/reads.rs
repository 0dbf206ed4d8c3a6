use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::sync::Arc;

use emelex_agent::{Access, DenyAll, Policy, Toolbox, Verdict, system_prompt};
use serde_json::json;

use crate::rig::{Rig, assert_has};

#[test]
fn nothing_outside_or_secret_is_read_unapproved() {
    let mut rig =
        Rig::with(Toolbox::default(), |workspace| workspace, |agent| agent.approver(DenyAll));
    rig.write("../outside/private", "hunter2");
    rig.write(".env", "hunter2");
    rig.write("sub/plain", "hunter1");
    for (target, link) in
        [("../outside", "out"), (".env", "harmless"), ("../outside/private", "AGENTS.md")]
    {
        symlink(target, rig.path(link)).unwrap();
    }
    let absolute = rig.path("../outside/private").display().to_string();
    for path in [
        "../outside/private",
        "sub/../../outside/private",
        "out/private",
        &absolute,
        ".env",
        "harmless",
    ] {
        let attempts = [
            ("read_file", json!({"path": path})),
            ("grep", json!({"pattern": "hunter", "path": path})),
            ("edit_file", json!({"path": path, "old_text": "guess", "new_text": "x"})),
            ("edit_file", json!({"path": path, "old_text": "", "new_text": "x"})),
            ("edit_file", json!({"path": path, "old_text": "guess", "new_text": "x".repeat(3000)})),
            ("write_file", json!({"path": path, "content": "x"})),
        ];
        for (tool, arguments) in attempts {
            assert_has(&rig.call(tool, arguments), &["Error: Denied: it needs approval"]);
            assert!(!rig.asked[0].preview.contains("hunter2"));
        }
    }
    assert_has(&rig.call("list_directory", json!({"path": "out"})), &["Denied"]);
    assert_eq!(
        rig.call("grep", json!({"pattern": "hunter"})),
        "sub/plain:1: hunter1\n[Skipped 1 as likely secrets or off limits: .env]"
    );
    assert!(!rig.call("find_files", json!({"pattern": "*"})).contains("private"));
    assert!(!system_prompt(&rig.workspace, &[], None).unwrap().contains("hunter2"));
    assert_eq!(rig.call("read_file", json!({"path": "../work/sub/plain"})), "hunter1");
}

#[test]
fn whoever_can_approve_a_change_to_a_secret_sees_its_diff() {
    let mut rig = Rig::new();
    rig.write(".env", "A=1\n");
    rig.call("edit_file", json!({"path": ".env", "old_text": "1", "new_text": "2"}));
    assert_has(&rig.asked[0].preview, &["-A=1\n+A=2"]);
}

#[test]
fn a_swapped_workspace_is_not_used() {
    let mut rig = Rig::new();
    fs::rename(rig.path(""), rig.path("../moved")).unwrap();
    rig.write("f", "impostor");
    assert_has(&rig.call("read_file", json!({"path": "f"})), &["moved or replaced"]);
    assert_has(&rig.call("shell", json!({"command": "cat f"})), &["moved or replaced"]);
}

#[test]
fn a_policy_decides_without_the_approver() {
    struct ReadOnly;
    impl Policy for ReadOnly {
        fn judge(&self, access: Access<'_>) -> Verdict {
            match access {
                Access::Read(_) => Verdict::Allow,
                _ => Verdict::Deny("only reading is allowed".into()),
            }
        }
    }
    let mut rig = Rig::with(
        Toolbox::default(),
        |workspace| workspace.policy(Arc::new(ReadOnly)),
        |agent| agent,
    );
    rig.write("../outside", "text");
    assert_eq!(rig.call("read_file", json!({"path": "../outside"})), "text");
    assert_has(&rig.call("write_file", json!({"path": "f", "content": ""})), &["only reading"]);
    assert_has(&rig.call("shell", json!({"command": "touch f"})), &["only reading"]);
    assert!(rig.asked.is_empty() && !rig.path("f").exists());
}

#[test]
fn searches_honour_gitignore_and_take_patterns_as_they_are_meant() {
    let mut rig = Rig::new();
    rig.write(".gitignore", "build/\r\n");
    for path in ["src/a b.py", "src/deep/c.rs", "build/d.py", ".git/e"] {
        rig.write(path, "x\r\ncall(1)\r\n");
    }
    rig.write("image.bin", "call(1)\0");
    let both = "src/a b.py:2: call(1)\nsrc/deep/c.rs:2: call(1)";
    assert_eq!(rig.call("grep", json!({"pattern": "call("})), both);
    assert_eq!(rig.call("grep", json!({"pattern": r"^c\w+\(\d\)$", "path": "src"})), both);
    assert_eq!(
        rig.call("grep", json!({"pattern": "call", "path": "src/*.rs"})),
        "src/deep/c.rs:2: call(1)"
    );
    assert_has(&rig.call("grep", json!({"pattern": r"(?<=a)b"})), &["Bad pattern"]);
    assert_eq!(rig.call("find_files", json!({"pattern": "*.py"})), "src/a b.py");
    assert_eq!(rig.call("find_files", json!({"pattern": "c.rs"})), "src/deep/c.rs");
    assert_eq!(rig.call("list_directory", json!({"path": "src"})), "a b.py\ndeep/");
}

#[test]
fn a_bad_call_is_answered_with_what_to_fix() {
    let mut rig = Rig::new();
    rig.write("src/main.py", "1\n2\n3\n");
    assert!(Command::new("mkfifo").arg(rig.path("pipe")).status().unwrap().success());
    let cases = [
        ("read_file", json!({"path": "main.py"}), "src/main.py"),
        ("read_file", json!({"path": "src"}), "list_directory"),
        ("read_file", json!({"path": "pipe"}), "not a plain file"),
        ("read_file", json!({"path": "src/main.py", "start_line": 9}), "only 3 lines"),
        ("read_file", json!({"file": "x"}), "path, optionally start_line"),
        ("read_file", json!({"path": "x", "offset": 1}), "`start_line`"),
        ("cat", json!({}), "read_file, write_file"),
    ];
    for (tool, arguments, advice) in cases {
        assert_has(&rig.call(tool, arguments), &["Error: ", advice]);
    }
    let range = json!({"path": "/path/to/src/main.py", "start_line": 2, "end_line": 2});
    assert_eq!(rig.call("read_file", range), "2\n[Lines 2-2 of 3. For more, use start_line 3.]");
}
