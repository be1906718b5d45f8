//! What stands for `tls` in a build without it: there is never a session.

use std::io::{self, IoSlice, Read, Write};

use crate::Result;

#[derive(Clone, Default)]
pub(super) struct Certificates {}

impl Certificates {
    pub(super) fn has_identity(&self) -> bool {
        false
    }

    pub(super) fn has_authorities(&self) -> bool {
        false
    }

    pub(super) fn has_same_content(&self, _: &Self) -> bool {
        true
    }

    pub(super) fn reread(&self) -> Result<Self> {
        Ok(Self {})
    }

    pub(super) fn client_session(&self, _host: &str) -> Result<Option<TlsSession>> {
        Ok(None)
    }

    pub(super) fn server_session(&self, _asks: bool) -> Result<Option<TlsSession>> {
        Ok(None)
    }

    pub(super) fn verify(
        &self,
        chain: &PeerChain,
        _host: Option<&str>,
    ) -> Result<std::time::SystemTime> {
        match *chain {}
    }
}

pub(super) enum PeerChain {}

pub(super) enum TlsSession {}

impl TlsSession {
    pub(super) fn peer_chain(&self) -> Option<PeerChain> {
        match *self {}
    }

    pub(super) fn has_unsent(&self) -> bool {
        match *self {}
    }

    pub(super) fn flush(&mut self, _: &mut impl Write) -> io::Result<()> {
        match *self {}
    }

    pub(super) fn read(&mut self, _: &mut (impl Read + Write), _: &mut [u8]) -> io::Result<usize> {
        match *self {}
    }

    pub(super) fn write(&mut self, _: &mut impl Write, _: &[IoSlice<'_>]) -> io::Result<usize> {
        match *self {}
    }
}
