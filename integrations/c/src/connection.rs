//! What both ends of a TCP connection are configured with.

use std::time::Duration;

use plancast::{Credentials, Result, Server, ServerBuilder};

use crate::args::{Growable, Text, check_flags, invalid, plancast_bytes};

/// Let a server listen beyond loopback without TLS, on a network that is trusted.
pub const PLANCAST_TCP_ALLOW_PLAINTEXT: u32 = 1;

/// TCP needs a token or a client certificate. A Unix socket needs none of this.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_tcp_options {
    struct_size: usize,
    /// PLANCAST_TCP_ flags.
    flags: u32,
    /// How long the other machine may be silent. The default is 10,000, and the least 2,000.
    peer_timeout_ms: u32,
    /// The shared token, of at least 16 bytes.
    token: plancast_bytes,
    /// A text file with the shared token, in place of `token`. Other users must not have access.
    token_file: Text,
    /// A PEM file of the authorities to trust.
    tls_ca_file: Text,
    /// PEM files of this end's certificate and its key.
    tls_cert_file: Text,
    tls_key_file: Text,
    /// A text file with a second token that a server lets in, so that a cluster can change its token
    /// one process at a time. It may be empty until then.
    accept_token_file: Text,
}

// SAFETY: it starts with its size and ends with a whole word, and its pointers may be null.
unsafe impl Growable for plancast_tcp_options {}

impl plancast_tcp_options {
    pub(crate) fn peer_timeout(&self) -> Option<Duration> {
        match self.peer_timeout_ms {
            0 => None,
            ms => Some(Duration::from_millis(ms.into())),
        }
    }

    pub(crate) fn server_builder(&self, credentials: &Credentials) -> ServerBuilder {
        let builder = Server::builder().credentials(credentials.clone());
        match self.peer_timeout() {
            Some(timeout) => builder.peer_timeout(timeout),
            None => builder,
        }
    }

    pub(crate) fn credentials(&self) -> Result<Credentials> {
        check_flags(self.flags, PLANCAST_TCP_ALLOW_PLAINTEXT)?;

        let mut credentials = match (self.token.get("token")?, self.token_file.path()) {
            ([], None) => Credentials::new(),
            ([], Some(file)) => Credentials::new().token_file(file)?,
            (token, None) => Credentials::new().token(token)?,
            (_, Some(_)) => return Err(invalid("set `token` or `token_file`, not both")),
        };

        if let Some(file) = self.accept_token_file.path() {
            credentials = credentials.accept_token_file(file)?;
        }

        if let Some(file) = self.tls_ca_file.path() {
            credentials = credentials.trust_file(file)?;
        }
        match (self.tls_cert_file.path(), self.tls_key_file.path()) {
            (Some(cert), Some(key)) => credentials = credentials.identity_files(cert, key)?,
            (None, None) => {}
            _ => {
                return Err(invalid(
                    "set both `tls_cert_file` and `tls_key_file`, or neither",
                ));
            }
        }

        if self.flags & PLANCAST_TCP_ALLOW_PLAINTEXT != 0 {
            credentials = credentials.allow_plaintext();
        }
        Ok(credentials)
    }
}
