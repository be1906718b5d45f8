//! One connection's TLS state, over a socket that never blocks.

use std::io::{self, IoSlice, Read, Write};

use rustls::Connection;
use rustls::pki_types::CertificateDer;

/// The certificates that a peer has shown, its own first.
pub(in crate::net) type PeerChain = Vec<CertificateDer<'static>>;

pub(in crate::net) struct TlsSession(Box<Connection>);

impl TlsSession {
    pub(super) fn new(connection: impl Into<Connection>) -> Self {
        Self(Box::new(connection.into()))
    }

    /// The peer's certificates, if it has shown some and they have been verified.
    pub(in crate::net) fn peer_chain(&self) -> Option<PeerChain> {
        let chain = self.0.peer_certificates()?;
        (!self.0.is_handshaking()).then(|| chain.to_vec())
    }

    pub(in crate::net) fn has_unsent(&self) -> bool {
        self.0.wants_write()
    }

    pub(in crate::net) fn flush(&mut self, socket: &mut impl Write) -> io::Result<()> {
        while self.0.wants_write() {
            self.0.write_tls(socket)?;
        }
        Ok(())
    }

    pub(in crate::net) fn read(
        &mut self,
        socket: &mut (impl Read + Write),
        buffer: &mut [u8],
    ) -> io::Result<usize> {
        loop {
            match self.0.reader().read(buffer) {
                Err(e) if e.kind() == io::ErrorKind::WouldBlock => {}
                // Frames show truncation by themselves, so an abrupt end is just an end.
                Err(e) if e.kind() == io::ErrorKind::UnexpectedEof => return Ok(0),
                done => return done,
            }

            let received = self.0.read_tls(socket)?;
            if received == 0 && self.0.is_handshaking() {
                let why = "it hung up in the TLS handshake, as one without a certificate does";
                return Err(io::Error::new(io::ErrorKind::ConnectionAborted, why));
            }

            let processed = self.0.process_new_packets();
            // An answer or an alert; what does not fit now goes with the next flush.
            let _ = self.flush(socket);
            if let Err(e) = processed {
                let why = format!("TLS: {e}");
                return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
            }
        }
    }

    pub(in crate::net) fn write(
        &mut self,
        socket: &mut impl Write,
        slices: &[IoSlice<'_>],
    ) -> io::Result<usize> {
        self.flush(socket)?;
        let taken = self.0.writer().write_vectored(slices)?;
        match self.flush(socket) {
            Err(e) if e.kind() != io::ErrorKind::WouldBlock => Err(e),
            _ if taken == 0 => Err(io::ErrorKind::WouldBlock.into()),
            _ => Ok(taken),
        }
    }
}
