//! Opens and quantizes small files, sound and unsound.

#![expect(clippy::unwrap_used, reason = "a failure in a test's helper is the test's failure")]

mod folders;
mod gguf;
mod quantizing;

use std::path::Path;

use emelex_checkpoint::Checkpoint;

fn assert_refused(path: &Path, cause: &str) {
    let message = Checkpoint::open(path).err().unwrap().to_string();
    assert!(message.contains(cause), "{message}");
}
