use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::{Checkpoint, Home, Hub, REPO};

#[test]
fn flags_win_and_a_project_can_only_lower_a_limit() {
    let home = Home::with_model(Checkpoint::endless());
    let answer = |flags: &str| home.run(&format!("generate Hello {flags}")).succeeds().stdout;
    let project = |limit: usize| {
        fs::write(home.work().join(".emelex.toml"), format!("inference.max_tokens = {limit}"))
            .unwrap()
    };
    home.configure("\u{feff}[inference]\r\nmax_tokens = 4\r\ntemperature = 0\r\n");
    assert_eq!(answer(""), "abab\n");
    project(6);
    assert_eq!(answer(""), "abab\n");
    project(2);
    assert_eq!(answer(""), "ab\n");
    assert_eq!(answer("--no-project-config"), "abab\n");
    assert_eq!(answer("--max-tokens 5"), "ababa\n");

    assert_eq!(answer("-C tiny"), "abab\n", "outside a repository, parents are not searched");
    fs::create_dir(home.work().join(".git")).unwrap();
    assert_eq!(answer("-C tiny"), "ab\n");
    home.run("generate Hello -C absent").fails(1, &["absent"]);
}

#[test]
fn a_mistake_names_the_file_the_key_and_the_fix() {
    let home = Home::new();
    for (text, phrase) in [
        ("[inference]\ntemprature = 1", "did you mean `inference.temperature`?"),
        ("max_tokens = 1", "did you mean `inference.max_tokens`?"),
        ("[infrence]", "did you mean `inference`?"),
        ("zzz = 1", "the keys are default_model"),
        ("[inference]\ntop_p = 1.5", "`inference.top_p` must be a number from 0 to 1"),
        ("[inference]\nthinking = true", r#""auto", "on" or "off""#),
        ("default_model = '../x'", "not a model reference"),
        ("\n\nseed = = 1", "line 3"),
    ] {
        home.configure(text);
        home.run("models list").fails(1, &["config.toml", phrase]);
    }
}

#[test]
fn no_error_quotes_the_token() {
    let home = Home::new();
    for text in [
        "[hub]\ntoken = hf_secret",
        "[hub]\ntoken = \"hf_secret",
        "hub = 'hf_secret'",
        "[hub]\ntokn = 'hf_secret'",
    ] {
        home.configure(text);
        assert!(!home.run("models list").fails(1, &[]).stderr.contains("hf_secret"), "{text}");
    }
}

#[test]
fn a_project_holds_no_token_and_starts_no_download() {
    let hub = Hub::serving(Checkpoint::greeting());
    let home = Home::with_hub(&hub);
    let project = home.work().join(".emelex.toml");
    fs::write(&project, "[hub]\ntoken = 'x'").unwrap();
    home.run("models list").fails(1, &[".emelex.toml", "cannot hold `hub.token`"]);
    fs::write(&project, format!("default_model = '{REPO}'")).unwrap();
    home.run("generate Hello").fails(1, &["default_model", "not installed"]);
    assert!(hub.requests("").is_empty());
}

#[test]
fn setting_the_default_keeps_the_rest_of_the_file_and_makes_it_private() {
    let home = Home::with_model(Checkpoint::greeting());
    let (path, original) =
        (home.path().join("config.toml"), "# Mine.\n[hub]\ntoken = 'x' # Secret.\n");
    home.configure(original);
    home.run("models default local:absent").fails(1, &["not installed"]);
    home.run("models default local:tiny").succeeds();
    assert_eq!(home.run("models default").stdout, "local:tiny\n");
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    home.run("models default --clear").succeeds();
    assert_eq!(fs::read_to_string(path).unwrap(), original);
}

#[test]
fn the_home_is_the_flag_then_the_variable_then_the_users() {
    let home_of = |home: Home, flags: &str| {
        home.run(&format!("--json models path local:a {flags}")).last_record()["path"].to_string()
    };
    let imported = |home: Home, flags: &str| {
        Checkpoint::greeting().write(&home.work().join("a"));
        home.run(&format!("model import a {flags}")).succeeds();
        home_of(home, flags)
    };
    assert!(imported(Home::new(), "--home elsewhere").contains("/work/elsewhere/models/"));
    assert!(imported(Home::new(), "").contains("/home/models/"));
    assert!(
        imported(Home::new().with_variable("EMELEX_HOME", ""), "").contains("/.emelex/models/")
    );
}
