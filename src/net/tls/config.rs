//! One end's certificates, and the sessions that are made from them.
//!
//! No session is ever resumed. A resumed one checks no certificate, so it would let in a peer whose
//! certificate has expired since.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection};

use super::pem;
use super::session::Session;
use crate::error::error;
use crate::net::secret_file::anchor;
use crate::{Error, Result};

#[derive(Clone, Default)]
pub(in crate::net) struct Certificates {
    identity: Option<Arc<Identity>>,
    authorities: Option<Authorities>,
    // Built at their first use, by which time the engine has installed its provider.
    client: OnceLock<Arc<ClientConfig>>,
    server: OnceLock<Arc<ServerConfig>>,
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
            fresh.server_session()?;
        }
        Ok(fresh)
    }

    /// A session that expects the certificate of `host`, or `None` without TLS.
    pub(in crate::net) fn client_session(&self, host: &str) -> Result<Option<Session>> {
        let Some(authorities) = &self.authorities else {
            return Ok(None);
        };
        let config = cached(&self.client, || self.client_config(authorities))?;
        let name = ServerName::try_from(host.to_owned()).map_err(unusable)?;
        let connection = ClientConnection::new(config, name).map_err(unusable)?;
        Ok(Some(Session::new(connection)))
    }

    /// `None` without TLS.
    pub(in crate::net) fn server_session(&self) -> Result<Option<Session>> {
        let Some(identity) = &self.identity else {
            return Ok(None);
        };
        let config = cached(&self.server, || self.server_config(identity))?;
        let connection = ServerConnection::new(config).map_err(unusable)?;
        Ok(Some(Session::new(connection)))
    }

    fn client_config(&self, authorities: &Authorities) -> Result<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(provider()?)
            .with_safe_default_protocol_versions()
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

    fn server_config(&self, identity: &Identity) -> Result<ServerConfig> {
        let provider = provider()?;
        let verifier = match &self.authorities {
            // A client without a certificate may still have the token; the handshake decides.
            Some(Authorities { roots, .. }) => {
                WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone())
                    .allow_unauthenticated()
                    .build()
                    .map_err(unusable)?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(unusable)?
            .with_client_cert_verifier(verifier)
            .with_single_cert(identity.chain.clone(), identity.key.clone_key())
            .map_err(|e| identity.unusable(e))?;

        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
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
