use std::io::Write;

use emelex_sandbox::Mode;
use emelex_workflows::packages::{Compiler, Packages, Routing};
use emelex_workflows::{Confinement, Kind};
use zip::write::SimpleFileOptions;

use crate::rig::{Rig, assert_has, run, shell, text, with_assistant};

fn skill(description: &str) -> String {
    format!("---\nname: index\ndescription: {description}\n---\nRead on.")
}

fn install(rig: &Rig, source: &str) -> Result<String, String> {
    let package =
        Packages::new(&rig.home()).install(rig.path(source).to_str().unwrap(), None, None, false);
    package.map(|package| package.id).map_err(|error| error.to_string())
}

fn archive(rig: &Rig, name: &str, entries: &[(&str, &[u8])]) {
    let mut archive = zip::ZipWriter::new(std::fs::File::create(rig.path(name)).unwrap());
    for (name, bytes) in entries {
        archive.start_file(*name, SimpleFileOptions::default()).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap();
}

#[test]
fn packages_come_from_folders_archives_and_channels_and_requests_find_them() {
    let rig = Rig::new();
    let packages = Packages::new(&rig.home());
    let route = |request, current| {
        packages.route(request, &Routing { pinned: None, current }).unwrap().map(|it| it.package.id)
    };
    assert_eq!(route("molecular dynamics", None), None);

    rig.write("../Meep/skills/index/SKILL.md", skill("Maxwell solver for photonic cavities"));
    rig.sh("cd ../Meep; ln -s /etc/passwd outside; ln -s skills inside; echo key >.env");
    assert_eq!(install(&rig, "../Meep").unwrap(), "meep");
    assert_has(&install(&rig, "../Meep").unwrap_err(), &["--force"]);
    assert_eq!(
        rig.sh("cd ../home/packages/meep/tree; ls -A . inside/"),
        ".:\ninside\nskills\n\ninside/:\nindex"
    );
    archive(
        &rig,
        "../qutip.zip",
        &[("top/skills/index/SKILL.md", skill("Open quantum dynamics in cavities").as_bytes())],
    );
    install(&rig, "../qutip.zip").unwrap();
    rig.write("../channel/lammps/skills/index/SKILL.md", skill("Classical molecular dynamics"));
    let commit = rig
        .sh("cd ../channel/lammps; git init -q; git add .; git commit -qm a; git rev-parse HEAD");
    let channel = format!("file://{}", rig.path("../channel").display());
    assert_eq!(
        packages.install("lammps", None, Some(&channel), false).unwrap().commit,
        Some(commit)
    );

    assert_eq!(route("Molecular dynamics of argon", Some("meep")).unwrap(), "lammps");
    assert_eq!(route("molecular dynamics with QuTiP", None).unwrap(), "qutip");
    assert_eq!(route("now plot it", Some("meep")).unwrap(), "meep");
    assert_eq!(route("fix the dynamics of this menu", None), None);
    packages.activate(Some("lammps")).unwrap();
    assert_eq!(route("now plot it", None).unwrap(), "lammps");

    let mut workflow = rig.workflow(Kind::Exec);
    workflow.second_opinion = true;
    let script = [
        text(r#"{"package": "meep"}"#),
        shell("cat projects/package/skills/*/* >seen"),
        text("Read."),
    ];
    run(&workflow, script).succeeds();
    assert_has(
        &(rig.read("seen") + &rig.read("AGENTS.md")),
        &["Maxwell", "projects/package/skills/index/SKILL.md"],
    );
    assert!(!rig.sh("git ls-files").contains("package"));
    packages.remove("lammps").unwrap();
    assert_eq!((packages.list().unwrap().len(), packages.active()), (2, None));
}

#[test]
fn an_archive_cannot_leave_its_folder_or_expand_without_bound() {
    let rig = Rig::new();
    archive(&rig, "out.zip", &[("../../../../escaped", b"x")]);
    assert_has(&install(&rig, "out.zip").unwrap_err(), &["leads out"]);
    archive(&rig, "bomb.zip", &[("zeros", &vec![0; 33 << 20])]);
    assert_has(&install(&rig, "bomb.zip").unwrap_err(), &["expands to more than 32 MiB"]);
    assert_eq!(rig.sh("find .. -name escaped; ls -A ../home/packages"), "");
}

#[test]
fn compiling_drafts_skills_and_recompiling_takes_in_the_memorys_suggestions() {
    let rig = Rig::new();
    rig.write("code/README.md", "# Fizz\n\nA lattice Boltzmann solver.");
    rig.write("code/examples/pipe/in.flow", "# Poiseuille flow");
    rig.write("memory.md", "### Suggested skills updates\n- Keep tau above 0.5");
    let packages = &Packages::new(&rig.home());
    let confinement = &Confinement { mode: Mode::DangerFullAccess, ..Confinement::default() };
    let package = Compiler { packages, confinement, assistant: None }
        .compile("fizz", &rig.path("code"), false)
        .unwrap();
    assert_has(&format!("{:?}", package.skills), &["lattice Boltzmann", "Poiseuille flow"]);
    assert!(!rig.path("code/skills").exists());

    let script = [
        shell("mkdir skills/tau; echo tau >skills/tau/SKILL.md"),
        text("Added."),
        shell("printf -- '---\\ndescription: tau\\n---' >skills/tau/SKILL.md"),
        text("Mended."),
    ];
    let ran = with_assistant(script, |assistant| {
        Compiler { packages, confinement, assistant: Some(assistant) }
            .recompile("fizz", Some(&rig.path("memory.md")))
    });
    assert_has(
        &ran.prompts.concat(),
        &["Keep tau above 0.5", "skills/tau/SKILL.md must start with front matter"],
    );
    assert_eq!(ran.result.unwrap().skills.len(), 3);
}
