//! The four messages that open every connection. They have fixed sizes, so a client that has not
//! authenticated can make a writer hold nothing but these few bytes.
//!
//! ```text
//! client: "plancast", version: u4, purpose: u4, nonce[16]
//! server: "plancast", version: u4, 0: u4, nonce[16]
//! client: proof[32], or zeroes without a token; for a renewal, also the connection's id[16]
//! server: verdict: u8, proof[32] or zeroes
//! ```
//!
//! A proof is the BLAKE3 hash, keyed by the token, of its sender's role, the first two messages and
//! the client's [`Assurance`]. So one that was made over plain TCP, or on another user's Unix socket,
//! is of no use on a safer link. The messages follow the TLS handshake if there is one, and an
//! engine's own transport skips them.
//!
//! The version is that of the wire, less one, in a byte's upper half. Versions need not agree on what
//! a proof covers, so without it another release would seem to have the wrong token.

use std::sync::Arc;

use super::credentials::Credentials;
use super::secrets::{Secrets, TokenKey};
use super::stream::Stream;
use super::trust::{Proof, Trust};
use crate::error::error;
use crate::{Result, WIRE_VERSION};

const MAGIC: &[u8; 8] = b"plancast";
const NONCE_BYTES: usize = 16;
const GREETING_BYTES: usize = MAGIC.len() + 1 + NONCE_BYTES;
const PROOF_BYTES: usize = 32;
const NO_PROOF: [u8; PROOF_BYTES] = [0; PROOF_BYTES];
const REFUSED: u8 = 0;
const ACCEPTED: u8 = 1;
// The purposes.
const DISPATCH: u8 = 1;
const FETCH: u8 = 2;
const RENEW: u8 = 3;

/// What both ends know a connection by: the nonce in the server's greeting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConnectionId([u8; NONCE_BYTES]);

impl ConnectionId {
    /// The one with which a whole message ends.
    fn at_end_of(message: &[u8]) -> Self {
        Self(message.last_chunk().copied().unwrap_or_default())
    }
}

/// What a client has come for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Dispatch,
    Fetch,
    /// To have what both ends show in this handshake count for another connection. Nothing follows.
    Renew(ConnectionId),
}

/// How well a client knows who has answered, when it shows its proof. A listener could pass that on
/// to a real writer, so a writer takes no proof that was made for a link less sure than its own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Assurance {
    /// A Unix socket of another user than the client's or root.
    StrangersSocket = 0,
    Plaintext = 1,
    /// The listener has shown a certificate for its address.
    Tls = 2,
}

impl Assurance {
    const ALL: [Self; 3] = [Self::StrangersSocket, Self::Plaintext, Self::Tls];

    fn of_client(stream: &Stream) -> Result<Self> {
        Ok(match stream.peer_user()? {
            Some(user) if !is_trusted_user(user) => Self::StrangersSocket,
            _ if stream.is_encrypted() => Self::Tls,
            _ => Self::Plaintext,
        })
    }

    /// What a writer accepts on `stream`. A forwarder may have taken TLS off on the way.
    fn accepted_on(stream: &Stream) -> impl Iterator<Item = Self> + use<> {
        let least = if stream.is_unix() {
            Self::StrangersSocket
        } else if stream.is_encrypted() {
            Self::Tls
        } else {
            Self::Plaintext
        };
        Self::ALL.into_iter().filter(move |it| *it >= least)
    }
}

fn is_trusted_user(user: u32) -> bool {
    user == 0 || user == rustix::process::geteuid().as_raw()
}

pub(super) struct ClientHandshake {
    credentials: Credentials,
    secrets: Arc<Secrets>,
    purpose: Purpose,
    greetings: Greetings,
}

impl ClientHandshake {
    pub(super) fn new(
        credentials: &Credentials,
        secrets: Arc<Secrets>,
        purpose: Purpose,
    ) -> Result<Self> {
        let mut greetings = Greetings::new(match purpose {
            Purpose::Dispatch => DISPATCH,
            Purpose::Fetch => FETCH,
            Purpose::Renew(_) => RENEW,
        })?;
        greetings.unsent.extend(&greetings.own);
        Ok(Self {
            credentials: credentials.clone(),
            secrets,
            purpose,
            greetings,
        })
    }

    pub(super) fn has_output(&self) -> bool {
        !self.greetings.unsent.is_empty()
    }

    /// Goes as far as the socket allows. True once the writer of `host` has let this client in, and
    /// has proved itself.
    pub(super) fn advance(&mut self, stream: &mut Stream, host: &str) -> Result<bool> {
        let key = self.secrets.own_key();
        let assurance = Assurance::of_client(stream)?;
        let answer = |client: &[u8], server: &[u8]| {
            let transcript = Transcript {
                client,
                server,
                assurance,
            };
            let shown = key.map(|key| *transcript.proof(key, b"client").as_bytes());
            let mut answer = shown.unwrap_or(NO_PROOF).to_vec();
            if let Purpose::Renew(id) = self.purpose {
                answer.extend(id.0);
            }
            answer
        };
        let verdict_end = GREETING_BYTES + 1 + PROOF_BYTES;
        if !(self.greetings.advance(stream, answer)?
            && stream.expect(&mut self.greetings.received, verdict_end)?)
        {
            return Ok(false);
        }

        let client = &self.greetings.own;
        let (server, verdict) = self.greetings.received.split_at(GREETING_BYTES);
        if verdict[0] != ACCEPTED {
            check_version(server, "writer")?;
            return Err(error!(
                Denied,
                "the writer refused these credentials; give both sides the same token or, if it \
                 has none, a certificate that it trusts"
            ));
        }

        // Whoever listens there could say as much, so the writer must prove itself too.
        let transcript = Transcript {
            client,
            server,
            assurance,
        };
        let proved = key.filter(|key| transcript.proof(key, b"server") == verdict[1..]);
        let proof = match (stream.peer_user()?, stream.peer_chain(), proved) {
            (Some(user), ..) if is_trusted_user(user) => Proof::Local,
            (_, Some(chain), _) => Proof::WriterCertificate(chain, host.into()),
            (.., Some(key)) => Proof::Token(*key),
            (Some(user), ..) => {
                let this_user = rustix::process::geteuid().as_raw();
                return Err(error!(
                    Denied,
                    "the writer on this socket runs as user {user}, and not as this one \
                     ({this_user}) or root; if it is the right writer, give both sides the same token"
                ));
            }
            (None, ..) => {
                return Err(error!(
                    Denied,
                    "the writer could not prove that it has the token"
                ));
            }
        };

        let id = ConnectionId::at_end_of(server);
        stream.trust = Some(Trust::new(id, proof, &self.credentials));
        Ok(true)
    }
}

pub(crate) struct ServerHandshake {
    credentials: Credentials,
    secrets: Arc<Secrets>,
    greetings: Greetings,
}

impl ServerHandshake {
    pub(super) fn new(credentials: &Credentials, secrets: Arc<Secrets>) -> Result<Self> {
        Ok(Self {
            credentials: credentials.clone(),
            secrets,
            greetings: Greetings::new(0)?,
        })
    }

    pub(crate) fn has_output(&self) -> bool {
        !self.greetings.unsent.is_empty()
    }

    /// Goes as far as the socket allows. Gives the client's purpose once it has been let in.
    pub(crate) fn advance(&mut self, stream: &mut Stream) -> Result<Option<Purpose>> {
        if !self
            .greetings
            .advance(stream, |server, _| server.to_vec())?
        {
            return Ok(None);
        }
        let received = &mut self.greetings.received;
        let purpose = received[MAGIC.len()] & 0xf;
        let id_bytes = if purpose == RENEW { NONCE_BYTES } else { 0 };
        if !stream.expect(received, GREETING_BYTES + PROOF_BYTES + id_bytes)? {
            return Ok(None);
        }

        let server = &self.greetings.own;
        let (client, answer) = received.split_at(GREETING_BYTES);
        let shown = Assurance::accepted_on(stream).find_map(|assurance| {
            let transcript = Transcript {
                client,
                server,
                assurance,
            };
            let mut keys = self.secrets.accepted_keys();
            let key = keys.find(|key| transcript.proof(key, b"client") == answer[..PROOF_BYTES])?;
            Some((key, transcript))
        });
        let proof = if stream.is_unix() {
            // The socket's file has let it through, and only its owner can open that to others.
            Some(Proof::Local)
        } else if self.secrets.admits_certificates() {
            stream.peer_chain().map(Proof::ClientCertificate)
        } else {
            shown.map(|(key, _)| Proof::Token(*key))
        };

        // Only a client that has a token gets a proof of it, or any could test guesses at leisure.
        let mut verdict = vec![if proof.is_some() { ACCEPTED } else { REFUSED }];
        match shown {
            Some((key, transcript)) => verdict.extend(transcript.proof(key, b"server").as_bytes()),
            None => verdict.extend(NO_PROOF),
        }
        // A socket that has carried so little has room for this.
        let is_sent = stream.send(&mut verdict)?;

        let Some(proof) = proof.filter(|_| is_sent) else {
            check_version(client, "client")?;
            return Err(if self.secrets.admits_certificates() {
                error!(Denied, "the client has no certificate")
            } else {
                error!(Denied, "the client does not have the token")
            });
        };
        let id = ConnectionId::at_end_of(server);
        stream.trust = Some(Trust::new(id, proof, &self.credentials));

        Ok(Some(match purpose {
            DISPATCH => Purpose::Dispatch,
            FETCH => Purpose::Fetch,
            RENEW => Purpose::Renew(ConnectionId::at_end_of(answer)),
            other => {
                return Err(error!(
                    Protocol,
                    "the client came for an unknown purpose, {other}"
                ));
            }
        }))
    }
}

/// Explains a refusal. A peer that is let in has its version checked by its first message.
fn check_version(greeting: &[u8], peer: &str) -> Result<()> {
    match (greeting[MAGIC.len()] >> 4) + 1 {
        WIRE_VERSION => Ok(()),
        other => Err(error!(
            WrongVersion,
            "the {peer} speaks protocol version {other}, and this process version {WIRE_VERSION}; \
             run one release of plancast on every host"
        )),
    }
}

/// What both ends do: read the peer's greeting, and answer it.
struct Greetings {
    own: Vec<u8>,
    unsent: Vec<u8>,
    /// The peer's greeting, and then its second message.
    received: Vec<u8>,
    has_answered: bool,
}

impl Greetings {
    fn new(purpose: u8) -> Result<Self> {
        let mut own = MAGIC.to_vec();
        own.push((WIRE_VERSION - 1) << 4 | purpose);
        own.extend(crate::sys::random()?.to_le_bytes());
        own.extend(crate::sys::random()?.to_le_bytes());
        Ok(Self {
            own,
            unsent: Vec::new(),
            received: Vec::new(),
            has_answered: false,
        })
    }

    /// `answer` is given this end's greeting and the peer's. True once that has been sent.
    fn advance(
        &mut self,
        stream: &mut Stream,
        answer: impl FnOnce(&[u8], &[u8]) -> Vec<u8>,
    ) -> Result<bool> {
        if !self.has_answered {
            if !self.read_greeting(stream)? {
                return Ok(false);
            }
            self.unsent.extend(answer(&self.own, &self.received));
            self.has_answered = true;
        }

        stream.send(&mut self.unsent)
    }

    fn read_greeting(&mut self, stream: &mut Stream) -> Result<bool> {
        stream.send(&mut self.unsent)?;
        let is_whole = stream.expect(&mut self.received, GREETING_BYTES);

        // Wrong bytes explain more than the hanging up that may have followed them.
        let start = &self.received[..self.received.len().min(MAGIC.len())];
        if !MAGIC.starts_with(start) {
            return Err(error!(
                Protocol,
                "the peer is not plancast, or only one side uses TLS"
            ));
        }
        is_whole
    }
}

/// What both proofs of a token are about.
#[derive(Clone, Copy)]
struct Transcript<'a> {
    /// The client's greeting.
    client: &'a [u8],
    /// The server's greeting.
    server: &'a [u8],
    assurance: Assurance,
}

impl Transcript<'_> {
    /// A `Hash` compares in constant time.
    fn proof(self, key: &TokenKey, role: &[u8; 6]) -> blake3::Hash {
        let parts = [role, self.client, self.server, &[self.assurance as u8]];
        blake3::keyed_hash(key, &parts.concat())
    }
}
