//! Where a writer listens, as text and as socket addresses.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use socket2::SockAddr;

use crate::error::error;
use crate::{Error, Result};

/// `host:port`, or a socket's path if it has a slash.
#[derive(Clone, Debug)]
pub(crate) struct Address {
    text: String,
    /// Where it leads, if that takes no name server to say.
    fixed: Option<SockAddr>,
}

impl Address {
    /// Checks the form of `text`. No name is looked up.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        // That would be an abstract socket, which has no permissions to keep other users out.
        if text.contains('\0') {
            return Err(malformed(text, "it has a NUL"));
        }

        let fixed = if text.contains('/') {
            Some(SockAddr::unix(text).map_err(|e| malformed(text, e))?)
        } else if let Ok(numeric) = text.parse::<SocketAddr>() {
            Some(numeric.into())
        } else {
            split_port(text)?;
            None
        };
        Ok(Self {
            text: text.into(),
            fixed,
        })
    }

    /// The same address with its name taken to mean `ip`, so that dialing it needs no lookup. TLS
    /// still checks the certificate against the name. A socket's path stays as it is.
    pub(crate) fn at_ip(self, ip: IpAddr) -> Self {
        match split_port(&self.text) {
            Ok((_, port)) if self.fixed.is_none() => Self {
                fixed: Some(SocketAddr::new(ip, port).into()),
                ..self
            },
            _ => self,
        }
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    /// The name or IP address before the port.
    pub(crate) fn host(&self) -> &str {
        let host = split_port(&self.text).map_or("", |(host, _)| host);
        host.trim_matches(['[', ']'])
    }

    /// Where it leads, unless that takes a lookup.
    pub(crate) fn fixed(&self) -> Option<&SockAddr> {
        self.fixed.as_ref()
    }

    pub(crate) fn is_unix(&self) -> bool {
        self.fixed().is_some_and(SockAddr::is_unix)
    }

    /// Whether it leads somewhere else on each machine.
    pub(crate) fn is_of_one_machine(&self) -> bool {
        let ip = self.host().parse::<IpAddr>().map(|ip| ip.to_canonical());
        self.is_unix()
            || self.host().eq_ignore_ascii_case("localhost")
            || ip.is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified())
    }

    /// Where it leads now, best first, and never nowhere.
    ///
    /// For a name this waits for the system's resolver, which has its own time limit and cannot be
    /// interrupted. Hold no lock.
    pub(crate) fn resolve(&self) -> Result<Vec<SockAddr>> {
        if let Some(fixed) = &self.fixed {
            return Ok(vec![fixed.clone()]);
        }

        let found = self.text.to_socket_addrs().map_err(|e| match e.kind() {
            io::ErrorKind::InvalidInput => malformed(&self.text, e),
            _ => error!(
                Unreachable,
                "cannot resolve its name: {e}; check the name and the name server"
            )
            .caused_by(e),
        })?;
        let candidates: Vec<_> = found.map(SockAddr::from).collect();
        if candidates.is_empty() {
            return Err(error!(Unreachable, "its name has no address"));
        }
        Ok(candidates)
    }
}

fn split_port(text: &str) -> Result<(&str, u16)> {
    let Some((host, port)) = text.rsplit_once(':') else {
        return Err(malformed(text, "it has no port"));
    };
    match port.parse() {
        Ok(port) => Ok((host, port)),
        Err(_) => Err(malformed(text, "its port is not a number up to 65535")),
    }
}

fn malformed(text: &str, why: impl std::fmt::Display) -> Error {
    error!(
        InvalidInput,
        "{text:?} is not an address ({why}); write host:port, or a socket path with a slash"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_with_a_supplied_ip_is_not_looked_up() {
        let address = Address::parse("writer.invalid:7070").unwrap();
        let found = address.at_ip([127, 0, 0, 9].into()).resolve().unwrap();
        assert_eq!(found, [SocketAddr::from(([127, 0, 0, 9], 7070)).into()]);
    }
}
