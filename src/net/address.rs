use std::net::ToSocketAddrs;

use socket2::SockAddr;

use crate::error::error;
use crate::{Error, ErrorKind, Result};

/// A writer drops a handshake that takes too long, as it does if either end stalls.
const TRIES_PER_CANDIDATE: u32 = 3;

/// `host:port`, or a socket's path if it has a slash.
#[derive(Clone, Debug)]
pub(crate) struct Address {
    pub(crate) text: String,
    /// What it resolved to; never empty.
    pub(crate) candidates: Vec<SockAddr>,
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
        Ok(Self {
            text: text.into(),
            candidates,
        })
    }

    pub(crate) fn is_unix(&self) -> bool {
        self.candidates[0].is_unix()
    }
}

/// One try at opening a connection. Nothing is lost by starting again before the handshake is over.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attempt {
    candidate: usize,
    failures: u32,
}

impl Attempt {
    pub(crate) fn target(self, address: &Address) -> &SockAddr {
        // The name may have been resolved afresh, to fewer candidates.
        &address.candidates[self.candidate % address.candidates.len()]
    }

    /// What to try after `error`. Any kind but `Unreachable` is an answer, which stands. A candidate
    /// that `was_silent` has had a whole timeout, and gets no second one.
    pub(crate) fn next(self, address: &Address, error: &Error, was_silent: bool) -> Option<Self> {
        let next = match self.failures + 1 {
            failures if failures < TRIES_PER_CANDIDATE && !was_silent => Self { failures, ..self },
            _ => Self {
                candidate: self.candidate + 1,
                failures: 0,
            },
        };
        (error.kind() == ErrorKind::Unreachable && next.candidate < address.candidates.len())
            .then_some(next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unreachable_candidate_is_tried_again_or_passed_over() {
        let candidates = ["/a", "/b"]
            .map(|path| SockAddr::unix(path).unwrap())
            .into();
        let address = Address {
            text: "both".into(),
            candidates,
        };
        let tried = |kind, was_silent| {
            let next = |last: &Attempt| last.next(&address, &Error::new(kind, ""), was_silent);
            let attempts = std::iter::successors(Some(Attempt::default()), next);
            Vec::from_iter(attempts.map(|attempt| attempt.candidate))
        };
        assert_eq!(tried(ErrorKind::Unreachable, false), [0, 0, 0, 1, 1, 1]);
        assert_eq!(tried(ErrorKind::Unreachable, true), [0, 1]);
        assert_eq!(tried(ErrorKind::Denied, false), [0]);
    }
}
