//! Files and variables that probably hold credentials.

use std::env;
use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

const NAMES: &[&str] = &[
    ".aws",
    ".azure",
    ".claude.json",
    ".credentials.json",
    ".docker",
    ".emelex",
    ".env",
    ".envrc",
    ".git-credentials",
    ".gnupg",
    ".htpasswd",
    ".kube",
    ".my.cnf",
    ".netrc",
    ".npmrc",
    ".password-store",
    ".pgpass",
    ".pypirc",
    ".secrets",
    ".ssh",
    ".vault-token",
];
const ENDS: &[&str] = &[
    ".codex/auth.json",
    ".config/gcloud",
    ".config/gh",
    // A remote's address often holds a token.
    ".git/config",
    "huggingface/stored_tokens",
    "huggingface/token",
];
const EXTENSIONS: &[&str] =
    &["env", "jks", "kdbx", "key", "keystore", "p12", "pem", "pfx", "ppk", "tfstate", "tfvars"];
/// These are secret as data, but not as source code.
const STEMS: &[&str] = &["credentials", "secret", "secrets", "service-account", "service_account"];
const DATA_EXTENSIONS: &[&str] = &["", "ini", "json", "toml", "txt", "yaml", "yml"];
const KEY_PREFIXES: &[&str] = &["id_dsa", "id_ecdsa", "id_ed25519", "id_rsa"];
const TEMPLATES: &[&str] = &["dist", "example", "pub", "sample", "template"];

const VARIABLE_WORDS: &[&str] = &["AUTH", "JWT", "KEYS", "PASS", "PAT"];
const VARIABLE_ENDINGS: &[&str] = &[
    "COOKIE",
    "CREDENTIAL",
    "CREDENTIALS",
    "KEY",
    "PASSPHRASE",
    "PASSWD",
    "PASSWORD",
    "SECRET",
    "TOKEN",
];

/// Whether a path's name, or that of a folder on the way, suggests credentials.
pub fn is_likely_secret(path: &Path) -> bool {
    let path = path.to_string_lossy().to_ascii_lowercase();
    let name = path.rsplit('/').next().unwrap_or_default();
    let (stem, extension) = name.rsplit_once('.').unwrap_or((name, ""));
    let is_secret_file = name.starts_with(".env.")
        || EXTENSIONS.contains(&extension)
        || KEY_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || (STEMS.contains(&stem) && DATA_EXTENSIONS.contains(&extension));
    let ends_a_folder = |end: &&str| {
        path.match_indices(end)
            .any(|(at, _)| matches!(path.as_bytes().get(at + end.len()), None | Some(b'/')))
    };
    (is_secret_file && !TEMPLATES.contains(&extension))
        || path.split('/').any(|name| NAMES.contains(&name))
        || ENDS.iter().any(ends_a_folder)
}

/// Keeps a command from inheriting tokens, keys and passwords. What was set on it stays.
pub fn drop_secret_variables(command: &mut Command) {
    for (name, value) in env::vars_os() {
        let is_set = command.get_envs().any(|(set, _)| set == name);
        if !is_set && is_secret_variable(&name, &value) {
            command.env_remove(name);
        }
    }
}

fn is_secret_variable(name: &OsStr, value: &OsStr) -> bool {
    let is_secret_word = |word: &str| {
        VARIABLE_WORDS.contains(&word) || VARIABLE_ENDINGS.iter().any(|end| word.ends_with(end))
    };
    let has_password = |url: crate::Url| url.password().is_some();
    name.to_string_lossy().to_ascii_uppercase().split(['_', '-']).any(is_secret_word)
        || value.to_str().and_then(|value| value.parse().ok()).is_some_and(has_password)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_told_from_source_code() {
        let secret = ".env a/.ENV.local prod.env .ssh/config id_rsa x/tls.pem secrets.yaml \
            .git/config .cache/huggingface/token .config/gh/hosts.yml";
        let plain = "env.rs .env.example id_rsa.pub secrets.rs src/key.rs tokenizer.json \
            .config/ghostty/config secrets/mod.rs";
        for (paths, expected) in [(secret, true), (plain, false)] {
            for path in paths.split_whitespace() {
                assert_eq!(is_likely_secret(path.as_ref()), expected, "{path}");
            }
        }
    }

    #[test]
    fn variables_are_judged_by_name_and_by_passwords_in_addresses() {
        let is_secret = |name: &str, value: &str| is_secret_variable(name.as_ref(), value.as_ref());
        for name in ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "npm_config__authToken"] {
            assert!(is_secret(name, "x"), "{name}");
        }
        for name in ["PATH", "TOKENIZERS_PARALLELISM", "GIT_AUTHOR_NAME", "OMP_NUM_THREADS"] {
            assert!(!is_secret(name, "x"), "{name}");
        }
        assert!(is_secret("DATABASE_URL", "postgres://me:hunter2@localhost/db"));
        assert!(!is_secret("DATABASE_URL", "postgres://me@localhost/db"));
    }
}
