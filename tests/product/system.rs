use crate::support::{Checkpoint, GREETING, Home};

#[test]
fn doctor_checks_every_instruction_set_and_model() {
    let home = Home::with_model(Checkpoint::greeting());
    home.import("damaged", &Checkpoint::endless()).succeeds();
    std::fs::write(home.model_path("local:damaged").join("stray"), "").unwrap();
    let records = home
        .run("--json doctor --models")
        .fails(1, &["stray does not belong", "1 of the checks failed"])
        .records();
    let tables: Vec<_> = records.iter().filter(|record| record["type"] == "conformance").collect();
    assert_eq!(tables.len(), emelex_cpu::Isa::available().len());
    assert!(tables.iter().all(|table| table["cases"] != 0 && table["passed"] == table["cases"]));
    assert_eq!(
        (&records[0]["snapshots"], &records.last().unwrap()["type"]),
        (&2.into(), &"verified".into())
    );
}

#[test]
fn every_device_answers_or_is_refused_by_name() {
    let home = Home::with_model(Checkpoint::greeting());
    for flags in ["--device cpu --threads 3", "--device reference"] {
        assert_eq!(
            home.run(&format!("generate Hello {flags}")).succeeds().stdout,
            format!("{GREETING}\n")
        );
    }
    if !emelex_mlx::IS_BUILT {
        home.run("generate Hello --device mlx").fails(1, &["no MLX", "--device cpu"]);
    }

    let home = home.with_variable("EMELEX_CPU_ISA", "portable");
    assert!(
        home.run("bench --device cpu --prompt-tokens 2 --output-tokens 2")
            .succeeds()
            .stderr
            .contains("portable")
    );
    home.with_variable("EMELEX_CPU_ISA", "mmx")
        .run("generate Hello --device cpu")
        .fails(1, &["mmx", "portable"]);
}

#[test]
fn completions_need_no_home() {
    let home = Home::new();
    home.configure("not toml");
    assert!(home.run("completions bash").succeeds().stdout.contains("--thinking-budget"));
}
