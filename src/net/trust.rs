//! Why one end of an open connection trusts the other, and whether that still holds.
//!
//! A proof lapses when a reload withdraws its token or its authority, or when its certificate
//! expires. The connection's owner then starts nothing new on it, and closes it when it is unused.

use std::time::SystemTime;

use super::credentials::Credentials;
use super::handshake::ConnectionId;
use super::secrets::TokenKey;
use super::tls::PeerChain;
use crate::Result;
use crate::error::error;

/// What a peer has shown in its handshake.
pub(super) enum Proof {
    /// It is a process of this machine that the kernel vouches for.
    Local,
    Token(TokenKey),
    ClientCertificate(PeerChain),
    /// With the host that it must name.
    WriterCertificate(PeerChain, String),
}

pub(super) struct Trust {
    pub(super) connection: ConnectionId,
    pub(super) proof: Proof,
    credentials: Credentials,
    latest: Option<Judgement>,
}

/// The result of judging a proof, which stands until the credentials change or its time is up.
struct Judgement {
    generation: u64,
    holds_until: Result<Option<SystemTime>>,
}

impl Trust {
    pub(super) fn new(connection: ConnectionId, proof: Proof, credentials: &Credentials) -> Self {
        Self {
            connection,
            proof,
            credentials: credentials.clone(),
            latest: None,
        }
    }

    /// Fails if the proof has lapsed, and otherwise says when it expires. It is cheap enough for
    /// every turn.
    pub(super) fn check(&mut self) -> Result<Option<SystemTime>> {
        let generation = self.credentials.generation();
        let stands = |judgement: &Judgement| {
            let has_expired =
                matches!(judgement.holds_until, Ok(Some(at)) if at <= SystemTime::now());
            judgement.generation == generation && !has_expired
        };

        let judgement = self
            .latest
            .take()
            .filter(stands)
            .unwrap_or_else(|| Judgement {
                generation,
                holds_until: self.judge(),
            });
        self.latest.insert(judgement).holds_until.clone()
    }

    /// Until when the proof holds, by the credentials as they are now. `None` is for ever.
    fn judge(&self) -> Result<Option<SystemTime>> {
        let secrets = self.credentials.current()?;
        let (whose, chain, host) = match &self.proof {
            Proof::Local => return Ok(None),
            Proof::Token(shown) if secrets.accepted_keys().any(|key| key == shown) => {
                return Ok(None);
            }
            Proof::Token(_) => {
                return Err(error!(
                    Denied,
                    "this connection's token has been withdrawn; give both ends the new one, and \
                     reload their credentials"
                ));
            }
            Proof::ClientCertificate(chain) => ("client", chain, None),
            Proof::WriterCertificate(chain, host) => ("writer", chain, Some(host.as_str())),
        };

        secrets.certificates.verify(chain, host).map(Some).map_err(|why| {
            error!(
                Denied,
                "the {whose}'s certificate is no longer accepted ({why}); renew it, and reload the \
                 {whose}'s credentials"
            )
        })
    }
}
