use emelex_workflows::{Error, Kind, Workspace};

use crate::rig::{Rig, assert_has, run, shell, text};

#[test]
fn the_users_work_is_saved_apart_and_stays_theirs() {
    let rig = Rig::new();
    rig.sh("git init -q; echo 1 >edited; echo 1 >staged; echo 1 >doomed; git add .; git commit -qm first
        echo 2 >edited; echo 2 >staged; git add staged; echo mine >'new *'; echo key >.env
        for hook in pre-commit post-commit reference-transaction post-index-change; do
            printf '#!/bin/sh\ntouch hooked' >.git/hooks/$hook; chmod +x .git/hooks/$hook
        done");
    let work = "rm doomed 'new *'; echo 1 >result; head -c 20000001 /dev/zero >big; echo x >id_rsa; printf 'a 1\\nb 2\\n' >tinker.key";
    let ran = run(&rig.workflow(Kind::Exec), [shell(work), text("Done.")]).succeeds();
    assert!(!rig.path("hooked").exists());
    rig.sh("rm -r .git/hooks");
    assert_eq!(
        rig.sh("git show --format= --name-only --no-renames"),
        "AGENTS.md\ndoomed\nprojects/memory.md\nresult\ntinker.key"
    );
    assert_eq!(rig.sh("git status --short"), " M edited\nM  staged\n?? .env\n?? big\n?? id_rsa");
    let saved = rig.sh("git for-each-ref --format='%(refname)' refs/emelex");
    assert_eq!(
        rig.sh(&format!("git show '{saved}:new *' {saved}:edited; ! git show {saved}:.env")),
        "mine\n2"
    );
    let named = [
        r#"".env","reason":"a likely secret"#,
        r#""big","reason":"over 20 MB"#,
        r#""edited","reason":"your uncommitted"#,
    ];
    assert_has(&ran.log(), &named);
}

#[test]
fn a_run_in_a_subfolder_uses_the_enclosing_repository() {
    let rig = Rig::new();
    let mut workflow = rig.workflow(Kind::Exec);
    workflow.init_git = false;
    assert!(matches!(run(&workflow, []).result, Err(Error::NoRepository(_))));
    rig.sh("git init -q; mkdir sub; echo mine >elsewhere");
    workflow.workspace = Workspace::new(&rig.home(), &rig.path("sub")).unwrap();
    run(&workflow, [shell("touch out"), text("Done.")]).succeeds();
    assert_eq!(
        rig.sh("test ! -e sub/.git; git ls-files"),
        "sub/AGENTS.md\nsub/out\nsub/projects/memory.md"
    );
    rig.sh("git init -q sub");
    assert!(matches!(run(&workflow, []).result, Err(Error::NewRepository { .. })));
}

#[test]
fn a_submodule_is_named_as_not_saved() {
    let rig = Rig::new();
    rig.sh("git init -q; git init -q solver; (cd solver; echo 1 >a; git add a; git commit -qm a)
        git add solver; git commit -qm first; echo 2 >solver/a");
    let ran = run(&rig.workflow(Kind::Exec), [text("Done.")]).succeeds();
    assert_has(&ran.log(), &[r#""solver","reason":"a submodule"#]);
}
