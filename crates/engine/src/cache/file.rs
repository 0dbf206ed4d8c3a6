//! One saved state: a magic string, its tokens, the backend's bytes, and a checksum of all that.

use std::io::{self, BufReader, BufWriter, Read, Write};

use emelex_plan::{Error, Program, Result, StateId};
use xxhash_rust::xxh3::Xxh3;

const MAGIC: &[u8; 16] = b"emelex state v1\n";
const BUFFER_BYTES: usize = 1 << 18;

/// Hashes what passes through it.
struct Hashed<T> {
    inner: T,
    hasher: Xxh3,
}

struct Interruptible<'a, W> {
    inner: W,
    is_work: &'a dyn Fn() -> bool,
}

/// The start of a file. Its hash names the file, so each sequence has one name.
pub(super) fn header(key: u128, tokens: &[u32]) -> Vec<u8> {
    let mut header =
        [&MAGIC[..], &key.to_le_bytes(), &(tokens.len() as u64).to_le_bytes()].concat();
    header.extend(tokens.iter().flat_map(|token| token.to_le_bytes()));
    header
}

/// The tokens that a file claims to hold, if there are at most `context`.
pub(super) fn read_tokens(mut file: impl Read, context: usize) -> Option<Vec<u32>> {
    let mut start = [0; 40];
    file.read_exact(&mut start).ok()?;
    let count = usize::try_from(u64::from_le_bytes(*start.last_chunk()?)).ok();
    let mut tokens = vec![[0; 4]; count.filter(|&count| count <= context)?];
    file.read_exact(tokens.as_flattened_mut()).ok()?;
    Some(tokens.into_iter().map(u32::from_le_bytes).collect())
}

pub(super) fn write(
    file: impl Write,
    header: &[u8],
    program: &mut dyn Program,
    state: StateId,
    is_work: &dyn Fn() -> bool,
) -> Result<()> {
    let inner = BufWriter::with_capacity(BUFFER_BYTES, Interruptible { inner: file, is_work });
    let mut sink = Hashed { inner, hasher: Xxh3::new() };
    sink.write_all(header)?;
    program.export(state, &mut sink)?;
    sink.inner.write_all(&sink.hasher.digest128().to_le_bytes())?;
    Ok(sink.flush()?)
}

/// Imports a file that must begin with `header`. No state is left behind if it is damaged.
pub(super) fn read(file: impl Read, header: &[u8], program: &mut dyn Program) -> Result<StateId> {
    let inner = BufReader::with_capacity(BUFFER_BYTES, file);
    let mut source = Hashed { inner, hasher: Xxh3::new() };
    if !continues_with(&mut source, header) {
        return Err(Error::ForeignState);
    }
    let state = program.import(&mut source)?;
    if !continues_with(&mut source.inner, &source.hasher.digest128().to_le_bytes()) {
        program.release(state);
        return Err(Error::ForeignState);
    }
    Ok(state)
}

fn continues_with(source: &mut impl Read, expected: &[u8]) -> bool {
    let mut found = vec![0; expected.len()];
    source.read_exact(&mut found).is_ok() && found == expected
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.inner.read(buffer).inspect(|&count| self.hasher.update(&buffer[..count]))
    }
}

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).inspect(|&count| self.hasher.update(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl<W: Write> Write for Interruptible<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if (self.is_work)() {
            return Err(io::Error::other("a request is waiting"));
        }
        self.inner.write(&bytes[..bytes.len().min(BUFFER_BYTES)])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
