use std::net::ToSocketAddrs;

use socket2::SockAddr;

use crate::Result;
use crate::error::error;

/// `host:port`, or a socket's path if it has a slash.
#[derive(Clone, Debug)]
pub(crate) struct Address {
    pub(crate) text: String,
    /// What it resolved to; never empty.
    pub(super) candidates: Vec<SockAddr>,
}

impl Address {
    /// For a host name this waits for the system's resolver, which has its own time limit.
    pub(crate) fn resolve(text: &str) -> Result<Self> {
        let malformed = |e| {
            error!(
                InvalidInput,
                "{text:?} is not an address ({e}); write host:port, or a socket path with a slash"
            )
        };
        let candidates: Vec<_> = if text.contains('/') {
            vec![SockAddr::unix(text).map_err(malformed)?]
        } else {
            match text.to_socket_addrs() {
                Ok(found) => found.map(SockAddr::from).collect(),
                Err(e) if e.kind() == std::io::ErrorKind::InvalidInput => return Err(malformed(e)),
                Err(e) => {
                    return Err(error!(Unreachable, "cannot resolve its name: {e}").on_host(text));
                }
            }
        };
        if candidates.is_empty() {
            return Err(error!(Unreachable, "its name has no address").on_host(text));
        }
        Ok(Self { text: text.into(), candidates })
    }

    pub(super) fn is_unix(&self) -> bool {
        self.candidates[0].is_unix()
    }
}
