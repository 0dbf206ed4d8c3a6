use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::json;

use crate::rig::{Rig, assert_has, calls, say};

fn edit(rig: &mut Rig, old: &str, new: &str) -> String {
    rig.call("edit_file", json!({"path": "f", "old_text": old, "new_text": new}))
}

#[test]
fn edits_keep_line_ends_encoding_and_mode() {
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let cases: [(Vec<u8>, Vec<u8>); 5] = [
        ("x\r\na\r\nb\r\n".into(), "x\r\né\r\n1\r\n2\r\n".into()),
        ("x\r\ny\na\nb".into(), "x\r\ny\né\n1\n2".into()),
        ("\u{feff}a\nb\n".into(), "\u{feff}é\n1\n2\n".into()),
        (b"\xfc\xe9\na\nb\n".into(), b"\xfc\xe9\n\xe9\n1\n2\n".into()),
        (utf16("\u{feff}a\r\nb\r\n"), utf16("\u{feff}é\r\n1\r\n2\r\n")),
    ];
    let mut rig = Rig::new();
    for (before, after) in cases {
        rig.write("f", before);
        fs::set_permissions(rig.path("f"), Permissions::from_mode(0o750)).unwrap();
        edit(&mut rig, "a\nb", "é\n1\n2");
        assert_eq!(fs::read(rig.path("f")).unwrap(), after);
        assert_eq!(fs::metadata(rig.path("f")).unwrap().permissions().mode() & 0o777, 0o750);
    }
}

#[test]
fn an_edit_changes_only_what_it_names_whatever_the_line_ends() {
    let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(1));
    for _ in 0..40 {
        let count = random.usize(1..8);
        let lines = (0..count)
            .map(|line| format!("é{line}{}", ["\n", "\r\n", "\r\r\n"][random.usize(..3)]));
        let (before, line) = (lines.collect::<String>(), random.usize(..count));
        rig.write("f", &before);
        edit(&mut rig, &format!("é{line}"), "new");
        assert_eq!(rig.read("f"), before.replace(&format!("é{line}"), "new"));
    }
}

#[test]
fn white_space_may_differ_and_the_file_keeps_its_own() {
    let mut rig = Rig::new();
    rig.write("f", "def f():\n\tif a:\n\t\treturn  1\n\tend\n");
    edit(&mut rig, "if a:\n    return 1\n", "if a:\n    log()\n    return 2\n");
    assert_eq!(rig.read("f"), "def f():\n\tif a:\n\t\tlog()\n\t\treturn 2\n\tend\n");
}

#[test]
fn a_miss_shows_the_text_and_several_matches_are_numbered() {
    let mut rig = Rig::new();
    let filler: String = (0..50).map(|line| format!("other {line}\n")).collect();
    rig.write("f", format!("{filler}speed = 10\nx = 1\nx = 1\n"));
    assert_has(&edit(&mut rig, "speed: 12", "speed = 3"), &["not in f", "speed = 10"]);
    assert_has(&edit(&mut rig, "x = 1", "x = 2"), &["2 times", "line 52", "line 53", "start_line"]);
    assert!(rig.asked.is_empty());
    rig.call(
        "edit_file",
        json!({"path": "f", "old_text": "x = 1", "new_text": "x = 2", "start_line": "53"}),
    );
    edit(&mut rig, "", "last");
    assert!(rig.read("f").ends_with("speed = 10\nx = 1\nx = 2\nlast\n"));
}

#[test]
fn placeholders_are_refused_and_shrinking_is_pointed_out() {
    let mut rig = Rig::new();
    rig.write("f", "code\n".repeat(30));
    let mut write = |content| rig.call("write_file", json!({"path": "f", "content": content}));
    assert_has(&write("new\n    // ... rest of the code\n"), &["Error", "placeholder"]);
    assert_has(&write("new\n"), &["would erase f", "code\ncode"]);
    assert_has(&write("new\n"), &["had 30 lines"]);
}

#[test]
fn what_is_written_is_what_was_approved() {
    let mut rig = Rig::new();
    rig.write("sub/f", "old\n");
    rig.write("../outside/f", "old\n");
    let (sub, outside) = (rig.path("sub"), rig.path("../outside"));
    let write = json!({"path": "sub/f", "content": "new\n"});
    let told =
        rig.call_while("write_file", write.clone(), || fs::write(sub.join("f"), "mine\n").unwrap());
    assert_eq!(rig.asked[0].preview, "--- sub/f\n+++ sub/f\n@@ -1 +1 @@\n-old\n+new\n");
    assert_has(&told, &["changed in the meantime"]);
    assert_eq!(rig.read("sub/f"), "mine\n");

    rig.write("sub/f", "old\n");
    let swap = || fs::remove_dir_all(&sub).and_then(|()| symlink(&outside, &sub)).unwrap();
    assert_has(&rig.call_while("write_file", write, swap), &["Error"]);
    assert_eq!(rig.read("../outside/f"), "old\n");
}

#[test]
fn undo_goes_back_a_turn_at_a_time_and_spares_later_changes() {
    let mut rig = Rig::new();
    rig.write("a", "0");
    let write = |path, content| ("write_file", json!({"path": path, "content": content}));
    rig.turn([calls([write("a", "1")]), say("")]).unwrap();
    rig.turn([
        calls([write("a", "2"), write("a", "3"), write("new/b", "1"), write("c", "1")]),
        say(""),
    ])
    .unwrap();
    rig.write("c", "mine");
    let undone = rig.workspace.undo();
    assert_eq!((undone.restored, &*undone.kept[0].0), (vec!["new/b".into(), "a".into()], "c"));
    assert_eq!(
        (rig.read("a"), rig.read("c"), rig.path("new/b").exists()),
        ("1".into(), "mine".into(), false)
    );
    rig.workspace.undo();
    assert_eq!(rig.read("a"), "0");
}

#[test]
fn a_file_of_unknown_encoding_is_not_given_guessed_bytes() {
    let cases: [(&[u8], &str); 3] = [
        (b"caf\xc3\xa9 \xff\nx\n", "not UTF-8"),
        (b"\xe4\xe0\nx\n", "not UTF-8"),
        (b"\xff\xfe\0\0x\0\0\0", "not a text file"),
    ];
    let mut rig = Rig::new();
    for (bytes, complaint) in cases {
        rig.write("f", bytes);
        assert_has(&edit(&mut rig, "x", "é"), &[complaint]);
        assert_eq!(fs::read(rig.path("f")).unwrap(), bytes);
    }
}
