//! What credentials hold at one moment. A connection is opened with one such set from start to end.

use std::io;
use std::path::{Path, PathBuf};

use super::secret_file::{anchor, read_text};
use super::tls::Certificates;
use crate::error::error;
use crate::{Error, Result};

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
        if token.is_empty() {
            return Err(error!(
                InvalidInput,
                "the token is empty; make one with `openssl rand -hex 32`"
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
        let text = read_text(path, MAX_TOKEN_BYTES).map_err(|e| match e.kind() {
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

fn unusable(path: &Path, why: &str) -> Error {
    error!(
        InvalidInput,
        "the token file {} {why}; make one with `openssl rand -hex 32`",
        path.display()
    )
}
