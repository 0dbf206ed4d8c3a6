//! SHA-256, in hexadecimal.

use std::io::{self, BufRead, BufReader, Read};

use ring::digest::{Context, SHA256, digest};

pub fn of(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(digest(&SHA256, bytes.as_ref()))
}

pub fn of_stream(source: impl Read) -> io::Result<String> {
    let (mut source, mut context) =
        (BufReader::with_capacity(1 << 20, source), Context::new(&SHA256));
    while let bytes @ [_, ..] = source.fill_buf()? {
        context.update(bytes);
        let length = bytes.len();
        source.consume(length);
    }
    Ok(hex::encode(context.finish()))
}
