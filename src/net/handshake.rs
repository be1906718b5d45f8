//! The four messages that open every connection. They have fixed sizes, so a client that has not
//! authenticated can make a writer hold nothing but these few bytes.
//!
//! ```text
//! client: "plancast", purpose: u8, nonce[16]
//! server: "plancast", 0: u8, nonce[16]
//! client: proof[32], or zeroes without a token
//! server: verdict: u8, proof[32] or zeroes
//! ```
//!
//! A proof is the BLAKE3 hash, keyed by the token, of its sender's role and the first two messages.

use std::sync::Arc;

use super::secrets::{Secrets, TokenKey};
use super::stream::Stream;
use crate::Result;
use crate::error::error;

const MAGIC: &[u8; 8] = b"plancast";
const GREETING_BYTES: usize = 25;
const PROOF_BYTES: usize = 32;
const NO_PROOF: [u8; PROOF_BYTES] = [0; PROOF_BYTES];
const REFUSED: u8 = 0;
const ACCEPTED: u8 = 1;

/// What a client has come for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Dispatch = 1,
    Fetch = 2,
}

impl Purpose {
    fn from_byte(byte: u8) -> Result<Self> {
        match byte {
            1 => Ok(Self::Dispatch),
            2 => Ok(Self::Fetch),
            other => Err(error!(
                Protocol,
                "the client came for an unknown purpose, {other}"
            )),
        }
    }
}

pub(super) struct ClientHandshake {
    secrets: Arc<Secrets>,
    exchange: Exchange,
}

impl ClientHandshake {
    pub(super) fn new(secrets: Arc<Secrets>, purpose: Purpose) -> Result<Self> {
        let mut exchange = Exchange::new(purpose as u8)?;
        exchange.unsent.extend(&exchange.own_greeting);
        Ok(Self { secrets, exchange })
    }

    pub(super) fn has_output(&self) -> bool {
        !self.exchange.unsent.is_empty()
    }

    /// Goes as far as the socket allows. True once the writer has let this client in.
    pub(super) fn advance(&mut self, stream: &mut Stream) -> Result<bool> {
        let key = self.secrets.own_key();
        let answer = |client: &[u8], server: &[u8]| match key {
            Some(key) => proof(key, b"client", client, server).as_bytes().to_vec(),
            None => NO_PROOF.to_vec(),
        };
        if !self.exchange.advance(stream, answer, 1 + PROOF_BYTES)? {
            return Ok(false);
        }

        let client = &self.exchange.own_greeting;
        let (server, verdict) = self.exchange.received.split_at(GREETING_BYTES);
        if verdict[0] != ACCEPTED {
            return Err(error!(
                Denied,
                "the writer refused these credentials; give both sides the same token, or a \
                 certificate that it trusts"
            ));
        }

        let has_token =
            key.is_some_and(|key| proof(key, b"server", client, server) == verdict[1..]);
        if !has_token && !stream.vouches_for_peer() {
            return Err(error!(
                Denied,
                "the writer could not prove that it has the token"
            ));
        }
        Ok(true)
    }
}

pub(crate) struct ServerHandshake {
    secrets: Arc<Secrets>,
    exchange: Exchange,
}

impl ServerHandshake {
    pub(super) fn new(secrets: Arc<Secrets>) -> Result<Self> {
        let exchange = Exchange::new(0)?;
        Ok(Self { secrets, exchange })
    }

    pub(crate) fn has_output(&self) -> bool {
        !self.exchange.unsent.is_empty()
    }

    /// Goes as far as the socket allows. Gives the client's purpose once it has been let in.
    pub(crate) fn advance(&mut self, stream: &mut Stream) -> Result<Option<Purpose>> {
        let answer = |server: &[u8], _: &[u8]| server.to_vec();
        if !self.exchange.advance(stream, answer, PROOF_BYTES)? {
            return Ok(None);
        }

        let server = &self.exchange.own_greeting;
        let (client, shown) = self.exchange.received.split_at(GREETING_BYTES);
        let mut keys = self.secrets.accepted_keys();
        let shown_key = keys.find(|key| proof(key, b"client", client, server) == *shown);
        let is_admitted = shown_key.is_some() || stream.vouches_for_peer();

        // Only a client that has a token gets a proof of it, or any could test guesses at leisure.
        let mut verdict = vec![if is_admitted { ACCEPTED } else { REFUSED }];
        match shown_key {
            Some(key) => verdict.extend(proof(key, b"server", client, server).as_bytes()),
            None => verdict.extend(NO_PROOF),
        }
        // A socket that has carried so little has room for this.
        let is_sent = stream.send(&mut verdict)?;

        if !(is_admitted && is_sent) {
            return Err(error!(
                Denied,
                "the client has neither the token nor a trusted certificate"
            ));
        }
        Purpose::from_byte(client[MAGIC.len()]).map(Some)
    }
}

/// What both ends do: read the peer's greeting, answer it, and read the peer's second message.
struct Exchange {
    own_greeting: Vec<u8>,
    unsent: Vec<u8>,
    /// The peer's greeting, and then its second message.
    received: Vec<u8>,
    has_answered: bool,
}

impl Exchange {
    fn new(purpose: u8) -> Result<Self> {
        let mut own_greeting = MAGIC.to_vec();
        own_greeting.push(purpose);
        own_greeting.extend(crate::sys::random()?.to_le_bytes());
        own_greeting.extend(crate::sys::random()?.to_le_bytes());
        Ok(Self {
            own_greeting,
            unsent: Vec::new(),
            received: Vec::new(),
            has_answered: false,
        })
    }

    /// `answer` is given this end's greeting and the peer's. True once all is done.
    fn advance(
        &mut self,
        stream: &mut Stream,
        answer: impl FnOnce(&[u8], &[u8]) -> Vec<u8>,
        second_message_bytes: usize,
    ) -> Result<bool> {
        if !self.has_answered {
            if !self.read_greeting(stream)? {
                return Ok(false);
            }
            self.unsent
                .extend(answer(&self.own_greeting, &self.received));
            self.has_answered = true;
        }

        if !stream.send(&mut self.unsent)? {
            return Ok(false);
        }
        stream.expect(&mut self.received, GREETING_BYTES + second_message_bytes)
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

/// A `Hash` compares in constant time.
fn proof(key: &TokenKey, role: &[u8; 6], client: &[u8], server: &[u8]) -> blake3::Hash {
    blake3::keyed_hash(key, &[role, client, server].concat())
}
