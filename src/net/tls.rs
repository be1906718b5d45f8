//! TLS 1.3, through rustls. None of its types are public, so it can be upgraded freely.

use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{
    ClientConfig, ClientConnection, Connection, RootCertStore, ServerConfig, ServerConnection,
};

use super::{Address, Credentials};
use crate::error::error;
use crate::{Error, Result};

#[derive(Clone, Default)]
pub(crate) struct Material {
    identity: Option<Arc<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)>>,
    roots: Option<Arc<RootCertStore>>,
    client: OnceLock<Result<Arc<ClientConfig>>>,
    server: OnceLock<Result<Arc<ServerConfig>>>,
}

impl Credentials {
    /// Trusts the authorities in a PEM file. A client then uses TLS, and checks the writer's
    /// certificate against the host in its address. A server lets in clients with a certificate
    /// from one of them.
    ///
    /// # Errors
    /// `InvalidInput` if the file cannot be read or holds no certificate.
    pub fn trust_file(mut self, authorities: impl AsRef<Path>) -> Result<Self> {
        let (path, mut roots) = (authorities.as_ref(), RootCertStore::empty());
        certificates(path)?
            .into_iter()
            .try_for_each(|root| roots.add(root))
            .map_err(|e| unreadable(path, e))?;
        self.tls = Material {
            identity: self.tls.identity,
            roots: Some(Arc::new(roots)),
            ..Material::default()
        };
        Ok(self)
    }

    /// Sets this end's certificate chain and private key, from PEM files. A server then uses TLS.
    ///
    /// # Errors
    /// `InvalidInput` if a file cannot be read or holds no such thing.
    pub fn identity_files(
        mut self,
        chain: impl AsRef<Path>,
        key: impl AsRef<Path>,
    ) -> Result<Self> {
        let key = PrivateKeyDer::from_pem_file(&key).map_err(|e| unreadable(key.as_ref(), e))?;
        let identity = Some(Arc::new((certificates(chain.as_ref())?, key)));
        self.tls = Material {
            identity,
            roots: self.tls.roots,
            ..Material::default()
        };
        Ok(self)
    }
}

/// The provider that the engine has installed, or else ring's. rustls deprecates that for having no
/// post-quantum key exchange, but it builds in seconds and needs only a C compiler.
#[allow(deprecated)]
fn provider() -> Arc<CryptoProvider> {
    CryptoProvider::get_default()
        .cloned()
        .unwrap_or_else(|| rustls::crypto::ring::default_provider().into())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => Err(unreadable(path, "it holds no certificate")),
        found => found.map_err(|e| unreadable(path, e)),
    }
}

fn unreadable(path: &Path, why: impl std::fmt::Display) -> Error {
    error!(
        InvalidInput,
        "cannot use {} as a PEM file: {why}",
        path.display()
    )
}

fn unusable(why: impl std::fmt::Display) -> Error {
    error!(InvalidInput, "cannot use the TLS certificates: {why}")
}

impl Material {
    pub(crate) fn parts(&self) -> (bool, bool) {
        (self.identity.is_some(), self.roots.is_some())
    }

    /// `None` without TLS.
    pub(crate) fn client(&self, address: &Address) -> Result<Option<Session>> {
        let Some(roots) = self.roots.as_ref().filter(|_| !address.is_unix()) else {
            return Ok(None);
        };
        let config = self.client.get_or_init(|| {
            let builder = ClientConfig::builder_with_provider(provider());
            let builder = builder
                .with_safe_default_protocol_versions()
                .map_err(unusable)?
                .with_root_certificates(Arc::clone(roots));
            Ok(Arc::new(match self.identity.as_deref() {
                Some((chain, key)) => builder
                    .with_client_auth_cert(chain.clone(), key.clone_key())
                    .map_err(unusable)?,
                None => builder.with_no_client_auth(),
            }))
        });
        let name = ServerName::try_from(address.host().to_owned()).map_err(unusable)?;
        Ok(Some(Session(Box::new(
            ClientConnection::new(config.clone()?, name)
                .map_err(unusable)?
                .into(),
        ))))
    }

    /// `None` without TLS.
    pub(crate) fn server(&self) -> Result<Option<Session>> {
        let Some((chain, key)) = self.identity.as_deref() else {
            return Ok(None);
        };
        let config = self.server.get_or_init(|| {
            let provider = provider();
            // A client without a certificate may still have the token; the handshake decides.
            let verifier = match &self.roots {
                Some(roots) => WebPkiClientVerifier::builder_with_provider(
                    Arc::clone(roots),
                    Arc::clone(&provider),
                )
                .allow_unauthenticated()
                .build()
                .map_err(unusable)?,
                None => WebPkiClientVerifier::no_client_auth(),
            };
            let builder = ServerConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()
                .map_err(unusable)?;
            Ok(Arc::new(
                builder
                    .with_client_cert_verifier(verifier)
                    .with_single_cert(chain.clone(), key.clone_key())
                    .map_err(unusable)?,
            ))
        });
        Ok(Some(Session(Box::new(
            ServerConnection::new(config.clone()?)
                .map_err(unusable)?
                .into(),
        ))))
    }
}

/// One connection's TLS state, over a socket that never blocks.
pub(crate) struct Session(Box<Connection>);

impl Session {
    pub(crate) fn peer_is_certified(&self) -> bool {
        !self.0.is_handshaking() && self.0.peer_certificates().is_some()
    }

    pub(crate) fn has_unsent(&self) -> bool {
        self.0.wants_write()
    }

    pub(crate) fn flush(&mut self, socket: &mut impl Write) -> io::Result<()> {
        while self.0.wants_write() {
            self.0.write_tls(socket)?;
        }
        Ok(())
    }

    pub(crate) fn read(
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
            if self.0.read_tls(socket)? == 0 && self.0.is_handshaking() {
                let why = "it hung up in the TLS handshake, as one without a certificate does";
                return Err(io::Error::new(io::ErrorKind::ConnectionAborted, why));
            }
            let processed = self.0.process_new_packets();
            // An answer or an alert; what does not fit now goes with the next flush.
            let _ = self.flush(socket);
            processed.map_err(|e| {
                io::Error::new(io::ErrorKind::PermissionDenied, format!("TLS: {e}"))
            })?;
        }
    }

    pub(crate) fn write(
        &mut self,
        socket: &mut impl Write,
        slices: &[io::IoSlice<'_>],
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
