//! Files and variables that probably hold credentials.

use std::env;
use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

const NAMES: &[&str] = &[
    ".aws",
    ".azure",
    ".boto",
    ".claude.json",
    ".credentials.json",
    ".dev.vars",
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
    ".s3cfg",
    ".secrets",
    ".ssh",
    ".vault-token",
    "kaggle.json",
    "oauth_creds.json",
    "rclone.conf",
];
const ENDS: &[&str] = &[
    ".codex/auth.json",
    ".config/gcloud",
    ".config/gh",
    // A remote's address often holds a token.
    ".git/config",
    ".local/share/keyrings",
    "huggingface/stored_tokens",
    "huggingface/token",
];
const EXTENSIONS: &[&str] =
    &["env", "jks", "kdbx", "key", "keystore", "p12", "pem", "pfx", "ppk", "tfstate", "tfvars"];
/// As files or folders, these hold secret data, but ordinary source code.
const STEMS: &[&str] = &["credentials", "secret", "secrets", "service-account", "service_account"];
const STEM_ENDINGS: &[&str] =
    &["access_token", "api_key", "api_token", "apikey", "credentials", "password", "secrets"];
const DATA_EXTENSIONS: &[&str] = &["", "ini", "json", "toml", "txt", "yaml", "yml"];
const PREFIXES: &[&str] =
    &[".env-", ".env.", ".env_", "id_dsa", "id_ecdsa", "id_ed25519", "id_rsa"];
const BACKUPS: &[&str] = &[".backup", ".bak", ".old", ".orig", ".save", ".swp", "~"];
const TEMPLATES: &[&str] = &["dist", "example", "pub", "sample", "template"];

const VARIABLE_WORDS: &[&str] = &["AUTH", "JWT", "KEYS", "PASS", "PAT", "SECRETS", "WEBHOOK"];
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
    let path = BACKUPS.iter().find_map(|end| path.strip_suffix(end)).unwrap_or(&path);
    let (folders, name) = path.rsplit_once('/').unwrap_or(("", path));
    let (stem, extension) = name.rsplit_once('.').unwrap_or((name, ""));
    // Without an extension, a name in such a folder may be a folder of source code.
    let is_secret_as_data = STEMS.contains(&stem)
        || (!extension.is_empty() && folders.split('/').any(|name| STEMS.contains(&name)))
        || STEM_ENDINGS.iter().any(|end| stem.replace('-', "_").ends_with(end))
        || stem.starts_with("client_secret");
    let is_secret_file = EXTENSIONS.contains(&extension)
        || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || (name.starts_with('.') && name.ends_with("_history"))
        || (is_secret_as_data && DATA_EXTENSIONS.contains(&extension));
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
    let name = name.to_string_lossy().to_ascii_uppercase();
    // These values often hold a token, and Git fails unless their keys and count go with them.
    let is_git_setting = name == "GIT_CONFIG_COUNT" || name.starts_with("GIT_CONFIG_VALUE_");
    name.split(['_', '-']).any(is_secret_word)
        || ["_PWD", "CONNECTION_STRING"].iter().any(|end| name.ends_with(end))
        || is_git_setting
        || value.to_str().and_then(|value| value.parse().ok()).is_some_and(has_password)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_told_from_source_code() {
        let secret = ".env a/.ENV.local prod.env .ssh/config id_rsa x/tls.pem secrets.yaml \
            .git/config .cache/huggingface/token .config/gh/hosts.yml .env_local .env~ tls.key.bak \
            terraform.tfstate.backup secrets/db.txt openai-api-key.txt client_secret_12.json \
            .bash_history";
        let plain = "env.rs .env.example id_rsa.pub secrets.rs src/key.rs tokenizer.json \
            .config/ghostty/config secrets/mod.rs secrets/store main.rs.bak reset_password.py loss_history";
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
        for name in ["MYSQL_PWD", "GIT_CONFIG_COUNT", "GIT_CONFIG_KEY_0", "GIT_CONFIG_VALUE_0"] {
            assert!(is_secret(name, "x"), "{name}");
        }
        for name in [
            "PATH",
            "PWD",
            "OLDPWD",
            "TOKENIZERS_PARALLELISM",
            "GIT_AUTHOR_NAME",
            "OMP_NUM_THREADS",
        ] {
            assert!(!is_secret(name, "x"), "{name}");
        }
        assert!(is_secret("DATABASE_URL", "postgres://me:hunter2@localhost/db"));
        assert!(!is_secret("DATABASE_URL", "postgres://me@localhost/db"));
    }
}
