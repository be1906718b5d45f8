//! What credentials hold at one moment, and the files that it comes from. A connection is opened
//! with one such set from start to end.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::tls::Certificates;
use crate::error::error;
use crate::{Error, Result};

/// Whoever sees one handshake can try guesses at leisure. This many random bytes are 128 bits.
const MIN_TOKEN_BYTES: usize = 16;
/// Far more than any token, so a longer file is some other file.
const MAX_TOKEN_BYTES: u64 = 4096;

/// What proofs of a token are keyed with.
pub(super) type TokenKey = [u8; 32];

#[derive(Clone, Default)]
pub(super) struct Secrets {
    /// The token that a client shows.
    pub(super) token: Option<Token>,
    /// Those that a server accepts besides.
    pub(super) other_tokens: Vec<Token>,
    pub(super) certificates: Certificates,
}

impl Secrets {
    pub(super) fn own_key(&self) -> Option<&TokenKey> {
        self.token.as_ref()?.key.as_ref()
    }

    pub(super) fn accepted_keys(&self) -> impl Iterator<Item = &TokenKey> {
        let tokens = self.token.iter().chain(&self.other_tokens);
        tokens.filter_map(|token| token.key.as_ref())
    }

    pub(super) fn has_same_content(&self, other: &Self) -> bool {
        self.own_key() == other.own_key()
            && self.accepted_keys().eq(other.accepted_keys())
            && self.certificates.has_same_content(&other.certificates)
    }

    /// Whether a server lets clients in by their certificates. One that has a token does not: its
    /// authorities are for the writers that it dials, and must not open a second way in.
    pub(super) fn admits_certificates(&self) -> bool {
        self.token.is_none()
    }

    /// What the same files hold now.
    pub(super) fn reread(&self) -> Result<Self> {
        let token = self.token.as_ref();
        let others = self.other_tokens.iter();
        Ok(Self {
            token: token.map(|it| it.reread(Token::read)).transpose()?,
            other_tokens: others
                .map(|it| it.reread(Token::read_if_any))
                .collect::<Result<_>>()?,
            certificates: self.certificates.reread()?,
        })
    }
}

#[derive(Clone)]
pub(super) struct Token {
    /// `None` while its file is empty.
    key: Option<TokenKey>,
    file: Option<PathBuf>,
}

impl Token {
    pub(super) fn new(token: &[u8]) -> Result<Self> {
        if token.len() < MIN_TOKEN_BYTES {
            return Err(error!(
                InvalidInput,
                "the token {}; make one with `openssl rand -hex 32`",
                too_short(token)
            ));
        }
        Ok(Self {
            key: Some(derive_key(token)),
            file: None,
        })
    }

    pub(super) fn read(path: &Path) -> Result<Self> {
        let token = Self::read_if_any(path)?;
        match token.key {
            Some(_) => Ok(token),
            None => Err(unusable(path, "is empty")),
        }
    }

    /// As [`read`](Self::read), but the file may be empty.
    pub(super) fn read_if_any(path: &Path) -> Result<Self> {
        let file = open_private(path, "token")?;
        let text = read_text(file, MAX_TOKEN_BYTES).map_err(|e| match e.kind() {
            io::ErrorKind::FileTooLarge => unusable(path, "is longer than 4 KiB"),
            _ => Error::os(format_args!("read the token file {}", path.display()), e),
        })?;

        let key = match text.trim_start_matches('\u{feff}').trim() {
            "" => None,
            token if token.contains(char::REPLACEMENT_CHARACTER) => {
                return Err(unusable(path, "is not UTF-8 text"));
            }
            token if token.contains(char::is_control) => {
                return Err(unusable(path, "is not one line of UTF-8 text"));
            }
            token if token.len() < MIN_TOKEN_BYTES => {
                return Err(unusable(path, &too_short(token.as_bytes())));
            }
            token => Some(derive_key(token.as_bytes())),
        };
        Ok(Self {
            key,
            file: Some(anchor(path)),
        })
    }

    fn reread(&self, read: fn(&Path) -> Result<Self>) -> Result<Self> {
        match &self.file {
            Some(file) => read(file),
            None => Ok(self.clone()),
        }
    }
}

fn derive_key(token: &[u8]) -> TokenKey {
    blake3::derive_key("plancast 1 connection token", token)
}

fn too_short(token: &[u8]) -> String {
    match token.len() {
        0 => "is empty".into(),
        len => {
            format!("has only {len} of the {MIN_TOKEN_BYTES} bytes that it needs against guessing")
        }
    }
}

fn unusable(path: &Path, why: &str) -> Error {
    error!(
        InvalidInput,
        "the token file {} {why}; make one with `openssl rand -hex 32`",
        path.display()
    )
}

/// Opens a file that holds a secret, unless other users can read or write it.
///
/// The rule is PostgreSQL's for key files: the file is this user's and closed to all others, or it
/// is root's, and then its group may read it.
pub(super) fn open_private(path: &Path, what: &str) -> Result<File> {
    let shown = path.display();
    let failed = |e| Error::os(format_args!("read the {what} file {shown}"), e);
    let file = File::open(path).map_err(failed)?;
    let found = file.metadata().map_err(failed)?;

    // `/dev/null` and a terminal keep nothing, and reading a directory has an error of its own.
    if found.file_type().is_char_device() || found.is_dir() {
        return Ok(file);
    }

    let user = rustix::process::geteuid().as_raw();
    let forbidden = match found.uid() {
        0 => 0o037,
        owner if owner == user => 0o077,
        owner => {
            return Err(error!(
                Denied,
                "the {what} file {shown} belongs to user {owner}, and not to this one ({user}) or \
                 root; change its owner with `chown`, or use a copy of your own"
            ));
        }
    };
    if found.mode() & forbidden != 0 {
        return Err(error!(
            Denied,
            "the {what} file {shown} is open to other users (mode {:03o}); run `chmod 600` on it, \
             or give it to root with mode 640",
            found.mode() & 0o777
        ));
    }
    Ok(file)
}

/// Reads UTF-8, or UTF-16 with a byte order mark, which is what Windows PowerShell's `>` writes.
/// What is not text becomes U+FFFD. A file of more than `max_bytes` is `FileTooLarge`.
pub(super) fn read_text(file: File, max_bytes: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.take(max_bytes + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > max_bytes {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
}

/// The path under which to read a file again, whatever the working directory is by then. Symbolic
/// links stay, since secrets are often renewed by replacing one.
pub(super) fn anchor(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.into())
}
