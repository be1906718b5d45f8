use std::io::Read;
use std::path::Path;

use socket2::SockAddr;

use super::Address;
use crate::error::error;
use crate::{Error, Result};

const MAX_TOKEN_BYTES: usize = 4096;

/// What one end of a TCP connection shows and expects. A Unix socket needs none: it relies on its
/// permissions.
///
/// Every TCP connection authenticates, with a shared token or a client certificate. A token is never
/// sent, only proof of it. Without TLS, though, the traffic that follows is neither secret nor safe
/// from tampering, and an eavesdropper can try guesses, so make the token long and random.
///
/// ```
/// let credentials = plancast::Credentials::new().token(b"3fa85f6457174562b3fc2c963f66afa6")?;
/// # Ok::<(), plancast::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Credentials {
    pub(crate) token: Option<[u8; 32]>,
    allow_plaintext: bool,
    #[cfg(feature = "tls")]
    pub(crate) tls: super::tls::Material,
}

impl Credentials {
    /// None yet, which is enough for Unix sockets.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the shared token.
    ///
    /// # Errors
    /// `InvalidInput` if it is empty.
    pub fn token(mut self, token: &[u8]) -> Result<Self> {
        if token.is_empty() {
            return Err(error!(
                InvalidInput,
                "the token is empty; make one with `openssl rand -hex 32`"
            ));
        }
        self.token = Some(blake3::derive_key("plancast 1 connection token", token));
        Ok(self)
    }

    /// Reads the shared token from a text file. White space around it and a byte order mark do not
    /// count, so the file means the same however an editor saved it.
    ///
    /// # Errors
    /// `NotFound` or `Denied`; `InvalidInput` unless it is one line of UTF-8, of at most 4 KiB.
    pub fn token_file(self, path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        std::fs::File::open(path)
            .and_then(|file| {
                file.take(MAX_TOKEN_BYTES as u64 + 1)
                    .read_to_end(&mut bytes)
            })
            .map_err(|e| Error::os(format_args!("read the token file {}", path.display()), e))?;
        let refuse = |why| {
            error!(
                InvalidInput,
                "the token file {} {why}; make one with `openssl rand -hex 32`",
                path.display()
            )
        };
        if bytes.len() > MAX_TOKEN_BYTES {
            return Err(refuse("is longer than 4 KiB"));
        }
        let text = str::from_utf8(&bytes).map_err(|_| refuse("is not UTF-8 text"))?;
        match text.trim_start_matches('\u{feff}').trim() {
            "" => Err(refuse("is empty")),
            token if token.contains(char::is_control) => {
                Err(refuse("is not one line of UTF-8 text"))
            }
            token => self.token(token.as_bytes()),
        }
    }

    /// Lets a server listen beyond loopback without TLS, for a network that is trusted.
    pub fn allow_plaintext(mut self) -> Self {
        self.allow_plaintext = true;
        self
    }

    /// Fails if these could not get a client in at `address`.
    pub(crate) fn check_for_client(&self, address: &Address) -> Result<()> {
        let (has_identity, has_roots) = self.tls_parts();
        if has_identity && !has_roots && !address.is_unix() {
            return Err(error!(
                InvalidInput,
                "a client certificate needs TLS; give the authority that signed the writer's too"
            ));
        }
        if address.is_unix() || self.token.is_some() || has_identity {
            Ok(())
        } else {
            Err(unauthenticated(address))
        }
    }

    /// Fails if a server with these should not listen at `address`.
    pub(crate) fn check_for_server(&self, address: &Address, at: &SockAddr) -> Result<()> {
        let Some(socket) = at.as_socket() else {
            return Ok(());
        };
        let (has_identity, has_roots) = self.tls_parts();
        if has_roots && !has_identity {
            return Err(error!(
                InvalidInput,
                "client certificates need TLS; give the writer a certificate and key too"
            ));
        }
        if self.token.is_none() && !has_roots {
            return Err(unauthenticated(address));
        }
        if !(has_identity || self.allow_plaintext || socket.ip().to_canonical().is_loopback()) {
            return Err(error!(
                InvalidInput,
                "{} is beyond loopback, and there is no TLS; give the writer a certificate, or allow plaintext explicitly",
                address.text()
            ));
        }
        Ok(())
    }

    /// Whether there is a certificate, and whether there are trusted authorities.
    fn tls_parts(&self) -> (bool, bool) {
        #[cfg(feature = "tls")]
        return self.tls.parts();
        #[cfg(not(feature = "tls"))]
        (false, false)
    }
}

fn unauthenticated(address: &Address) -> Error {
    error!(
        InvalidInput,
        "{} is a TCP address, which needs a token or client certificates; or use a Unix socket",
        address.text()
    )
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}
