//! The secret that clients show.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use subtle::ConstantTimeEq;
use tempfile::NamedTempFile;

/// The key that every route but `/health` asks for.
#[derive(Clone)]
pub struct ApiKey(String);

/// Why there is no key. No message holds one.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages explain the variants")]
pub enum KeyError {
    #[error("an API key must be one word of printable ASCII characters")]
    Malformed,
    #[error("cannot use the API key in {}: {cause}; delete the file to get a new key", path.display())]
    File { path: PathBuf, cause: io::Error },
}

impl ApiKey {
    /// Takes a key as it was typed or saved, without the white space around it.
    pub fn new(text: &str) -> Result<Self, KeyError> {
        let key = text.trim_start_matches('\u{feff}').trim();
        let is_word = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        is_word.then(|| Self(key.into())).ok_or(KeyError::Malformed)
    }

    /// Reads the key in a file that only its owner can read, first making one if there is none.
    pub fn stored(path: &Path) -> Result<Self, KeyError> {
        let read = || {
            if !path.try_exists()? {
                create(path)?;
            }
            if fs::metadata(path)?.permissions().mode() & 0o077 != 0 {
                return Err(io::Error::other("other users have access to it"));
            }
            Self::new(&fs::read_to_string(path)?).map_err(io::Error::other)
        };
        read().map_err(|cause| KeyError::File { path: path.into(), cause })
    }

    /// OpenAI's clients send a bearer token, and Anthropic's that or `x-api-key`.
    pub(crate) fn admits(&self, headers: &HeaderMap) -> bool {
        let text = |name| headers.get(name)?.to_str().ok();
        let bearer = text(AUTHORIZATION.as_str())
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let mut shown = bearer.map(|(_, token)| token.trim()).into_iter().chain(text("x-api-key"));
        shown.any(|key| key.as_bytes().ct_eq(self.0.as_bytes()).into())
    }
}

/// Of servers that start together, all get the key of the first.
fn create(path: &Path) -> io::Result<()> {
    let mut secret = [0; 24];
    getrandom::fill(&mut secret).map_err(io::Error::other)?;
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    writeln!(file, "emelex-{}", hex::encode(secret))?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(()),
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ApiKey").finish_non_exhaustive()
    }
}
