//! The text files that hold tokens, certificates and keys.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// Reads UTF-8, or UTF-16 with a byte order mark, which is what Windows PowerShell's `>` writes.
/// What is not text becomes U+FFFD. A file of more than `max_bytes` is `FileTooLarge`.
pub(super) fn read_text(path: &Path, max_bytes: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(max_bytes + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() as u64 > max_bytes {
        return Err(io::ErrorKind::FileTooLarge.into());
    }

    Ok(match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => from_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => from_utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into(),
    })
}

fn from_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    let (pairs, odd_byte) = bytes.as_chunks();
    let units: Vec<_> = pairs.iter().copied().map(unit).collect();
    let mut text = String::from_utf16_lossy(&units);
    if !odd_byte.is_empty() {
        text.push(char::REPLACEMENT_CHARACTER);
    }
    text
}

/// The path under which to read a file again, whatever the working directory is by then. Symbolic
/// links stay, since secrets are often renewed by replacing one.
pub(super) fn anchor(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.into())
}
