//! The public handle on secrets: how they are given, renewed, and checked for sense.

use std::net::IpAddr;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use socket2::SockAddr;

use super::address::Address;
use super::secrets::{Secrets, Token};
use crate::error::error;
use crate::sys::fork::without_fork;
use crate::sys::sync::unpoisoned;
use crate::{Error, Result};

/// What one end of a connection shows and expects.
///
/// Every TCP connection authenticates, with a shared token or a client certificate. A server that
/// has a token lets in only those who have it too. A token is never sent, only proof of it. Without
/// TLS, though, the traffic that follows is neither secret nor safe from tampering, and an
/// eavesdropper can try guesses, so make the token random.
///
/// A Unix socket needs none if its writer runs as the client's user or as root. Another user's
/// writer must prove that it has the client's token.
///
/// Keep a clone of what you give to a coordinator, a server or a fetcher, and you can
/// [`reload`](Self::reload) its files while it runs.
///
/// ```
/// let credentials = plancast::Credentials::new().token(b"3fa85f6457174562b3fc2c963f66afa6")?;
/// # Ok::<(), plancast::Error>(())
/// ```
///
/// With the `tls` feature, both ends can show a certificate instead. The writer's names the host in
/// the address that it is dialled at.
///
/// ```no_run
/// # #[cfg(feature = "tls-no-provider")] {
/// use plancast::{Coordinator, Credentials, Server, Service, Store};
///
/// // On the host db1:
/// let credentials = Credentials::new().identity_files("db1.crt", "db1.key")?.trust_file("ca.crt")?;
/// let service = Service::builder().build(&Store::open("engine")?)?;
/// let server = Server::builder().credentials(credentials).bind(service, "0.0.0.0:7070")?;
/// std::thread::spawn(move || server.run());
///
/// // On the coordinator's machine:
/// let credentials = Credentials::new().identity_files("own.crt", "own.key")?.trust_file("ca.crt")?;
/// let coordinator = Coordinator::builder().credentials(credentials).build()?;
/// let host = coordinator.host("db1:7070")?;
/// # }
/// # Ok::<(), plancast::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Credentials {
    /// Shared with clones.
    latest: Arc<LatestSecrets>,
    allow_plaintext: bool,
}

#[derive(Default)]
struct LatestSecrets {
    /// It is locked only for a moment, and never while another thread forks.
    secrets: Mutex<Arc<Secrets>>,
    /// How many reloads have changed them. Relaxed: it rises under the lock, so whoever sees a new
    /// number and then takes the lock finds the new secrets.
    generation: AtomicU64,
}

impl LatestSecrets {
    fn new(secrets: Arc<Secrets>) -> Arc<Self> {
        Arc::new(Self {
            secrets: Mutex::new(secrets),
            generation: AtomicU64::new(0),
        })
    }
}

impl Credentials {
    /// None yet, which is enough for Unix sockets.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the shared token.
    ///
    /// # Errors
    /// `InvalidInput` if it is shorter than 16 bytes.
    pub fn token(self, token: &[u8]) -> Result<Self> {
        let token = Token::new(token)?;
        self.changed(|secrets| secrets.token = Some(token))
    }

    /// Reads the shared token from a text file. White space around it and a byte order mark do not
    /// count, so the file means the same however an editor saved it.
    ///
    /// # Errors
    /// `NotFound`; `Denied` unless it is this user's with mode 600 or less, or root's with 640 or
    /// less; `InvalidInput` unless it is one line of text, of 16 bytes to 4 KiB.
    pub fn token_file(self, path: impl AsRef<Path>) -> Result<Self> {
        let token = Token::read(path.as_ref())?;
        self.changed(|secrets| secrets.token = Some(token))
    }

    /// Has a server also let in clients that show `token`, so that a cluster can change its token
    /// one process at a time.
    ///
    /// # Errors
    /// `InvalidInput` if it is shorter than 16 bytes.
    pub fn accept_token(self, token: &[u8]) -> Result<Self> {
        let token = Token::new(token)?;
        self.changed(|secrets| secrets.other_tokens.push(token))
    }

    /// As [`accept_token`](Self::accept_token), from a file. It may be empty while no change is
    /// under way, and be filled and [reloaded](Self::reload) when one begins.
    ///
    /// # Errors
    /// Otherwise as for [`token_file`](Self::token_file).
    pub fn accept_token_file(self, path: impl AsRef<Path>) -> Result<Self> {
        let token = Token::read_if_any(path.as_ref())?;
        self.changed(|secrets| secrets.other_tokens.push(token))
    }

    /// *Feature `tls` or `tls-no-provider`.*
    /// Trusts the authorities in a PEM file. A client then uses TLS, and checks the writer's
    /// certificate against the host in its address. So does a server, for the writers that it gets
    /// plans from. A server without a token also lets in clients with a certificate from one of them.
    ///
    /// # Errors
    /// `InvalidInput` if the file cannot be read or holds no certificate.
    #[cfg(feature = "tls-no-provider")]
    pub fn trust_file(self, authorities: impl AsRef<Path>) -> Result<Self> {
        let before = &self.current()?.certificates;
        let certificates = before.with_authorities(authorities.as_ref())?;
        self.changed(|secrets| secrets.certificates = certificates)
    }

    /// *Feature `tls` or `tls-no-provider`.*
    /// Sets this end's certificate chain and private key, from PEM files. A server then uses TLS.
    ///
    /// # Errors
    /// `NotFound` or `Denied` for the key, as for a [`token_file`](Self::token_file); `InvalidInput`
    /// if the chain cannot be read, or a file holds no such thing.
    #[cfg(feature = "tls-no-provider")]
    pub fn identity_files(self, chain: impl AsRef<Path>, key: impl AsRef<Path>) -> Result<Self> {
        let before = &self.current()?.certificates;
        let certificates = before.with_identity(chain.as_ref(), key.as_ref())?;
        self.changed(|secrets| secrets.certificates = certificates)
    }

    /// Lets a server listen beyond loopback without TLS, for a network that is trusted.
    pub fn allow_plaintext(mut self) -> Self {
        self.allow_plaintext = true;
        self
    }

    /// Reads all the files again, for these credentials and their clones. A clone that has been
    /// given a token or a file of its own since is no longer a clone.
    ///
    /// A coordinator shows its writers what is new, and keeps its connections. A connection whose
    /// peer has shown only what is no longer accepted gets no new query, and closes after its last.
    ///
    /// ```
    /// # let path = tempfile::NamedTempFile::new()?.into_temp_path();
    /// # std::fs::write(&path, "3fa85f6457174562b3fc2c963f66afa6")?;
    /// let credentials = plancast::Credentials::new().token_file(&path)?;
    /// let coordinator = plancast::Coordinator::builder().credentials(credentials.clone()).build()?;
    ///
    /// std::fs::write(&path, "9b1deb4d3b7d4bad9bdd2b0d7b3dcb6d")?;
    /// credentials.reload()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// Those of the methods that named the files; `InvalidInput` if the key is not the
    /// certificate's. Nothing has changed then.
    pub fn reload(&self) -> Result<()> {
        let fresh = Arc::new(self.current()?.reread()?);
        without_fork(|| {
            let mut secrets = unpoisoned(self.latest.secrets.lock());
            if !secrets.has_same_content(&fresh) {
                *secrets = fresh;
                self.latest.generation.fetch_add(1, Relaxed);
            }
            Ok(())
        })
    }

    pub(super) fn current(&self) -> Result<Arc<Secrets>> {
        without_fork(|| Ok(unpoisoned(self.latest.secrets.lock()).clone()))
    }

    /// A number that changes whenever [`current`](Self::current) does, and is cheaper to ask for.
    pub(crate) fn generation(&self) -> u64 {
        self.latest.generation.load(Relaxed)
    }

    /// New credentials, which share nothing with the clones of these.
    fn changed(self, change: impl FnOnce(&mut Secrets)) -> Result<Self> {
        let mut secrets = Secrets::clone(&*self.current()?);
        change(&mut secrets);
        Ok(Self {
            latest: LatestSecrets::new(Arc::new(secrets)),
            ..self
        })
    }

    /// Fails if these could not get a client in at `address`.
    pub(crate) fn check_for_client(&self, address: &Address) -> Result<()> {
        if address.is_unix() {
            return Ok(());
        }
        let secrets = self.current()?;
        let certificates = &secrets.certificates;

        if certificates.has_identity() && !certificates.has_authorities() {
            return Err(error!(
                InvalidInput,
                "a client certificate needs TLS; give the authority that signed the writer's too"
            ));
        }
        if secrets.token.is_none() && !certificates.has_identity() {
            return Err(unauthenticated(address));
        }
        Ok(())
    }

    /// Fails if a server with these should not listen at `address`, which leads to `at`.
    pub(crate) fn check_for_server(&self, address: &Address, at: &SockAddr) -> Result<()> {
        let secrets = self.current()?;
        let certificates = &secrets.certificates;
        // A key that does not fit is better reported now than to each client.
        certificates.server_session(secrets.admits_certificates())?;

        let Some(at) = at.as_socket() else {
            return Ok(());
        };
        if certificates.has_authorities() && !certificates.has_identity() {
            return Err(error!(
                InvalidInput,
                "client certificates need TLS; give the writer a certificate and key too"
            ));
        }
        if secrets.token.is_none() && !certificates.has_authorities() {
            return Err(unauthenticated(address));
        }
        if secrets.token.is_none() && !secrets.other_tokens.is_empty() {
            return Err(error!(
                InvalidInput,
                "a second token is accepted only beside the writer's own; give it one, or let \
                 clients in by their certificates alone"
            ));
        }

        if !(certificates.has_identity() || self.allows_plaintext_at(at.ip())) {
            return Err(error!(
                InvalidInput,
                "{} is beyond loopback, and there is no TLS; give the writer a certificate, or \
                 allow plaintext explicitly",
                address.text()
            ));
        }
        Ok(())
    }

    /// Fails if a server with these should not dial another at `address`. Its coordinator chose
    /// that address, and may itself come through something that adds TLS.
    pub(crate) fn check_for_pull(&self, address: &Address) -> Result<()> {
        let has_tls = self.current()?.certificates.has_authorities();
        let at = address.fixed().and_then(SockAddr::as_socket);
        if !(has_tls || at.is_some_and(|at| self.allows_plaintext_at(at.ip()))) {
            return Err(error!(
                Denied,
                "{} is beyond loopback, and this writer has no authority to check its certificate; \
                 give it one, or allow plaintext explicitly",
                address.text()
            ));
        }
        Ok(())
    }

    fn allows_plaintext_at(&self, ip: IpAddr) -> bool {
        self.allow_plaintext || ip.to_canonical().is_loopback()
    }
}

/// What a client's credentials held at one moment. Equal ones may share a connection.
#[derive(Clone)]
pub(crate) struct ClientSecrets(Arc<Secrets>);

impl ClientSecrets {
    pub(crate) fn of(credentials: &Credentials) -> Result<Self> {
        credentials.current().map(Self)
    }

    /// Credentials that no reload changes.
    pub(crate) fn to_credentials(&self) -> Credentials {
        Credentials {
            latest: LatestSecrets::new(Arc::clone(&self.0)),
            allow_plaintext: false,
        }
    }
}

impl PartialEq for ClientSecrets {
    fn eq(&self, Self(other): &Self) -> bool {
        Arc::ptr_eq(&self.0, other) || self.0.has_same_content(other)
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

#[test]
fn a_writer_pulls_in_plaintext_only_on_loopback_or_if_that_is_allowed() {
    let token = Credentials::new().token(b"a token of some length").unwrap();
    let may_pull = |credentials: &Credentials, text| {
        let address = Address::parse(text).unwrap().at_ip([127, 0, 0, 1].into());
        credentials.check_for_pull(&address).is_ok()
    };

    assert!(may_pull(&token, "writer.invalid:7070"));
    // It is the numeric address that would be dialled.
    assert!(!may_pull(&token, "192.0.2.1:7070"));
    assert!(may_pull(&token.allow_plaintext(), "192.0.2.1:7070"));
}
