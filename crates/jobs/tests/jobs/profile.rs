use emelex_jobs::{Profile, json};

fn read(defaults: &str, extra: &str) -> Result<Profile, String> {
    let text = format!(
        "\u{feff}{{\r\n\"slurm_default_partition\": \"a\",\r\n\"slurm_resource_policy\": \"\",\r\n\
        \"slurm_defaults\": \"{defaults}\"{extra}\r\n}}"
    );
    json::parse("hpc.json".as_ref(), &text).map_err(|error| error.to_string())
}

#[test]
fn a_profile_has_its_defaults() {
    let profile =
        read("--exclusive -t 5", ", \"setup\": \"module load a\\nmodule load b\"").unwrap();
    assert_eq!(profile.setup, ["module load a", "module load b"]);
    assert_eq!((profile.max_jobs.get(), profile.max_core_hours), (100, 1000.0));
    assert!(!profile.allow_unconfined_jobs);
}

#[test]
fn an_error_names_the_file_the_line_and_the_field() {
    for (defaults, extra, expected) in [
        ("--time=soon", "", "hpc.json:4: `slurm_defaults`: `--time=soon` must be"),
        ("-N1; rm x", "", "hpc.json:4: `slurm_defaults`: `rm` is not an sbatch option"),
        ("", ",\n\"max_jobs\": 0", "hpc.json:5: `max_jobs`: invalid value"),
        ("", ",\n\"max_job\": 1", "hpc.json:5: `max_job`: unknown field"),
        ("", ",", "hpc.json:5: trailing comma"),
    ] {
        let error = read(defaults, extra).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}
