//! One end's certificates, and the sessions that are made from them.
//!
//! No session is ever resumed. A resumed one checks no certificate, so it would let in a peer whose
//! certificate has expired since.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use rustls::client::danger::ServerCertVerifier;
use rustls::client::{Resumption, WebPkiServerVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{
    CertificateError, ClientConfig, ClientConnection, RootCertStore, ServerConfig,
    ServerConnection, SupportedProtocolVersion,
};

use super::pem;
use super::session::{PeerChain, TlsSession};
use crate::error::error;
use crate::net::secrets::anchor;
use crate::{Error, Result};

/// Named, because rustls's default would add TLS 1.2 whenever another crate turns that feature on.
const VERSIONS: &[&SupportedProtocolVersion] = &[&rustls::version::TLS13];
/// The end of the year 9999, which is the latest time that a certificate can name (RFC 5280).
const LATEST_EXPIRY: Duration = Duration::from_secs(253_402_300_799);

#[derive(Clone, Default)]
pub(in crate::net) struct Certificates {
    identity: Option<Arc<Identity>>,
    authorities: Option<Authorities>,
    // Built at their first use, by which time the engine has installed its provider.
    client: OnceLock<Arc<ClientConfig>>,
    server: OnceLock<Arc<ServerConfig>>,
    server_that_asks: OnceLock<Arc<ServerConfig>>,
}

struct Identity {
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    chain_file: PathBuf,
    key_file: PathBuf,
}

#[derive(Clone)]
struct Authorities {
    roots: Arc<RootCertStore>,
    file: PathBuf,
}

impl Certificates {
    pub(in crate::net) fn with_identity(&self, chain_file: &Path, key_file: &Path) -> Result<Self> {
        let identity = Identity {
            key: pem::private_key(key_file)?,
            chain: pem::certificates(chain_file)?,
            chain_file: anchor(chain_file),
            key_file: anchor(key_file),
        };
        Ok(Self {
            identity: Some(Arc::new(identity)),
            authorities: self.authorities.clone(),
            ..Self::default()
        })
    }

    pub(in crate::net) fn with_authorities(&self, file: &Path) -> Result<Self> {
        let authorities = Authorities {
            roots: Arc::new(pem::authorities(file)?),
            file: anchor(file),
        };
        Ok(Self {
            identity: self.identity.clone(),
            authorities: Some(authorities),
            ..Self::default()
        })
    }

    pub(in crate::net) fn has_identity(&self) -> bool {
        self.identity.is_some()
    }

    pub(in crate::net) fn has_authorities(&self) -> bool {
        self.authorities.is_some()
    }

    pub(in crate::net) fn has_same_content(&self, other: &Self) -> bool {
        let [identity, other_identity] =
            [self, other].map(|it| it.identity.as_ref().map(|it| (&it.chain, &it.key)));
        let [roots, other_roots] =
            [self, other].map(|it| it.authorities.as_ref().map(|it| &it.roots.roots));
        identity == other_identity && roots == other_roots
    }

    /// What the same files hold now.
    pub(in crate::net) fn reread(&self) -> Result<Self> {
        let mut fresh = Self::default();
        if let Some(authorities) = &self.authorities {
            fresh = fresh.with_authorities(&authorities.file)?;
        }
        if let Some(identity) = &self.identity {
            fresh = fresh.with_identity(&identity.chain_file, &identity.key_file)?;
            // In the middle of a renewal, the key may not be the certificate's.
            fresh.server_session(true)?;
        }
        Ok(fresh)
    }

    /// A session that expects the certificate of `host`, or `None` without TLS.
    pub(in crate::net) fn client_session(&self, host: &str) -> Result<Option<TlsSession>> {
        let Some(authorities) = &self.authorities else {
            return Ok(None);
        };
        let config = cached(&self.client, || self.client_config(authorities))?;
        let name = ServerName::try_from(host.to_owned()).map_err(unusable)?;
        let connection = ClientConnection::new(config, name).map_err(unusable)?;
        Ok(Some(TlsSession::new(connection)))
    }

    /// A session that `asks` the client for a certificate or does not, or `None` without TLS.
    pub(in crate::net) fn server_session(&self, asks: bool) -> Result<Option<TlsSession>> {
        let Some(identity) = &self.identity else {
            return Ok(None);
        };
        let cell = if asks {
            &self.server_that_asks
        } else {
            &self.server
        };
        let config = cached(cell, || self.server_config(identity, asks))?;
        let connection = ServerConnection::new(config).map_err(unusable)?;
        Ok(Some(TlsSession::new(connection)))
    }

    /// Verifies the chain of an open connection again, and returns when it must next be. `host` is
    /// the name of a writer, and `None` for a client.
    pub(in crate::net) fn verify(
        &self,
        chain: &PeerChain,
        host: Option<&str>,
    ) -> Result<SystemTime> {
        let (Some(authorities), [own, issuers @ ..]) = (&self.authorities, &chain[..]) else {
            return Err(unusable("there is no certificate, or no authority"));
        };

        let next = match host {
            Some(host) => {
                let name = ServerName::try_from(host).map_err(unusable)?;
                let roots = Arc::clone(&authorities.roots);
                let builder = WebPkiServerVerifier::builder_with_provider(roots, provider()?);
                let verifier = builder.build().map_err(unusable)?;
                next_expiry(|at| verifier.verify_server_cert(own, issuers, &name, &[], at))
            }
            None => {
                let verifier = authorities.client_verifier()?;
                next_expiry(|at| verifier.verify_client_cert(own, issuers, at))
            }
        };
        next.map_err(|e| error!(Denied, "{e}"))
    }

    fn client_config(&self, authorities: &Authorities) -> Result<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(provider()?)
            .with_protocol_versions(VERSIONS)
            .map_err(unusable)?
            .with_root_certificates(Arc::clone(&authorities.roots));
        let mut config = match &self.identity {
            Some(identity) => builder
                .with_client_auth_cert(identity.chain.clone(), identity.key.clone_key())
                .map_err(|e| identity.unusable(e))?,
            None => builder.with_no_client_auth(),
        };

        config.resumption = Resumption::disabled();
        Ok(config)
    }

    fn server_config(&self, identity: &Identity, asks: bool) -> Result<ServerConfig> {
        let verifier = match &self.authorities {
            Some(authorities) if asks => authorities.client_verifier()?,
            _ => WebPkiClientVerifier::no_client_auth(),
        };
        let mut config = ServerConfig::builder_with_provider(provider()?)
            .with_protocol_versions(VERSIONS)
            .map_err(unusable)?
            .with_client_cert_verifier(verifier)
            .with_single_cert(identity.chain.clone(), identity.key.clone_key())
            .map_err(|e| identity.unusable(e))?;

        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

impl Authorities {
    fn client_verifier(&self) -> Result<Arc<dyn ClientCertVerifier>> {
        // A client without a certificate is refused by the handshake that follows, in plainer words.
        WebPkiClientVerifier::builder_with_provider(Arc::clone(&self.roots), provider()?)
            .allow_unauthenticated()
            .build()
            .map_err(unusable)
    }
}

/// The first moment at which `verify` may fail, or its error if it does now.
///
/// rustls tells a certificate's expiry only to one who asks about a later time. So this asks about
/// the latest time there is, and then about each expiry that it is told, until the chain passes.
fn next_expiry<T>(
    verify: impl Fn(UnixTime) -> Result<T, rustls::Error>,
) -> Result<SystemTime, rustls::Error> {
    let now = UnixTime::now();
    let mut at = UnixTime::since_unix_epoch(LATEST_EXPIRY);
    loop {
        match verify(at) {
            // A certificate is still valid in its last second.
            Ok(_) => return Ok(SystemTime::UNIX_EPOCH + Duration::from_secs(at.as_secs() + 1)),
            Err(error) if at <= now => return Err(error),
            Err(rustls::Error::InvalidCertificate(CertificateError::ExpiredContext {
                not_after,
                ..
            })) if not_after < at => at = not_after.max(now),
            Err(_) => at = now,
        }
    }
}

impl Identity {
    fn unusable(&self, why: rustls::Error) -> Error {
        unusable(format_args!(
            "{why}; {} must be the key of the first certificate in {}",
            self.key_file.display(),
            self.chain_file.display()
        ))
    }
}

/// A failure is not kept, since installing a provider can mend it.
fn cached<T>(cell: &OnceLock<Arc<T>>, build: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
    if let Some(built) = cell.get() {
        return Ok(Arc::clone(built));
    }
    let built = Arc::new(build()?);
    Ok(Arc::clone(cell.get_or_init(|| built)))
}

fn provider() -> Result<Arc<CryptoProvider>> {
    match CryptoProvider::get_default() {
        Some(installed) => Ok(Arc::clone(installed)),
        None => fallback_provider(),
    }
}

/// rustls deprecates ring for having no post-quantum key exchange, but it builds in seconds and
/// needs only a C compiler.
#[cfg(feature = "tls")]
#[allow(deprecated)]
fn fallback_provider() -> Result<Arc<CryptoProvider>> {
    Ok(rustls::crypto::ring::default_provider().into())
}

#[cfg(not(feature = "tls"))]
fn fallback_provider() -> Result<Arc<CryptoProvider>> {
    Err(error!(
        Unsupported,
        "TLS has no cryptography provider; call rustls's `CryptoProvider::install_default` first, \
         or turn on plancast's `tls` feature"
    ))
}

fn unusable(why: impl std::fmt::Display) -> Error {
    error!(InvalidInput, "cannot use the TLS certificates: {why}")
}

#[cfg(all(test, not(feature = "tls")))]
mod tests {
    #[test]
    fn a_missing_provider_is_an_error_that_names_the_remedy() {
        let error = super::provider().unwrap_err();
        assert_eq!(error.kind(), crate::ErrorKind::Unsupported);
        assert!(error.to_string().contains("install_default"));
    }
}
