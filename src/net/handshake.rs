//! The four messages that open every connection. They have fixed sizes, so a stranger can make a
//! writer hold nothing but these few bytes.
//!
//! ```text
//! client: "plancast", purpose: u8, nonce[16]
//! server: "plancast", 0: u8, nonce[16]
//! client: proof[32], or zeroes without a token
//! server: verdict: u8, proof[32] or zeroes
//! ```
//!
//! A proof is the BLAKE3 hash, keyed by the token, of its sender's role and the first two messages.

use super::Credentials;
use super::stream::Stream;
use crate::Result;
use crate::error::error;

const MAGIC: &[u8; 8] = b"plancast";
const GREETING_BYTES: usize = 25;
const PROOF_BYTES: usize = 32;
const REFUSED: u8 = 0;
const ACCEPTED: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Dispatch = 1,
    Fetch = 2,
}

pub(crate) struct Handshake {
    own_greeting: Vec<u8>,
    unsent: Vec<u8>,
    received: Vec<u8>,
    /// Whether the peer's greeting has been answered.
    answered: bool,
}

impl Handshake {
    /// With a purpose for a client, and without for a server.
    pub(crate) fn new(purpose: Option<Purpose>) -> Result<Self> {
        let nonce = [crate::sys::random()?, crate::sys::random()?].map(u64::to_le_bytes);
        let own_greeting = [
            MAGIC,
            &[purpose.map_or(0, |purpose| purpose as u8)][..],
            nonce.as_flattened(),
        ]
        .concat();
        let unsent = if purpose.is_some() {
            own_greeting.clone()
        } else {
            Vec::new()
        };
        Ok(Self {
            own_greeting,
            unsent,
            received: Vec::new(),
            answered: false,
        })
    }

    pub(crate) fn has_output(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Goes as far as the socket allows. True once the writer has let this client in.
    pub(crate) fn drive_client(
        &mut self,
        stream: &mut Stream,
        credentials: &Credentials,
    ) -> Result<bool> {
        let answer = |this: &Self| {
            proof(credentials, b"client", &this.own_greeting, &this.received)
                .unwrap_or_default()
                .to_vec()
        };
        if !self.exchange(stream, answer, 1 + PROOF_BYTES)? {
            return Ok(false);
        }
        let (greeting, rest) = self.received.split_at(GREETING_BYTES);
        if rest[0] != ACCEPTED {
            return Err(error!(
                Denied,
                "the writer refused these credentials; give both sides the same token, or a certificate that it trusts"
            ));
        }
        if !is_trusted(
            stream,
            proof(credentials, b"server", &self.own_greeting, greeting),
            &rest[1..],
        ) {
            return Err(error!(
                Denied,
                "the writer could not prove that it has the token"
            ));
        }
        Ok(true)
    }

    /// Goes as far as the socket allows. Gives the client's purpose once it has been let in.
    pub(crate) fn drive_server(
        &mut self,
        stream: &mut Stream,
        credentials: &Credentials,
    ) -> Result<Option<Purpose>> {
        if !self.exchange(stream, |this| this.own_greeting.clone(), PROOF_BYTES)? {
            return Ok(None);
        }
        let (greeting, shown) = self.received.split_at(GREETING_BYTES);
        let has_token = matches(
            proof(credentials, b"client", greeting, &self.own_greeting),
            shown,
        );
        let admitted = has_token || is_trusted(stream, None, shown);
        let own_proof =
            proof(credentials, b"server", greeting, &self.own_greeting).filter(|_| has_token);
        let mut verdict = [
            &[if admitted { ACCEPTED } else { REFUSED }][..],
            &own_proof.unwrap_or_default(),
        ]
        .concat();
        // A socket that has carried so little has room for this.
        match (
            stream.send(&mut verdict)? && admitted,
            greeting[MAGIC.len()],
        ) {
            (false, _) => Err(error!(
                Denied,
                "the client has neither the token nor a trusted certificate"
            )),
            (true, 1) => Ok(Some(Purpose::Dispatch)),
            (true, 2) => Ok(Some(Purpose::Fetch)),
            (true, other) => Err(error!(
                Protocol,
                "the client came for an unknown purpose, {other}"
            )),
        }
    }

    /// Reads the peer's greeting, answers it, and reads `then` more bytes. True once all is done.
    fn exchange(
        &mut self,
        stream: &mut Stream,
        answer: impl FnOnce(&Self) -> Vec<u8>,
        then: usize,
    ) -> Result<bool> {
        if !self.answered {
            stream.send(&mut self.unsent)?;
            let greeted = stream.expect(&mut self.received, GREETING_BYTES);
            if !MAGIC.starts_with(&self.received[..self.received.len().min(MAGIC.len())]) {
                return Err(error!(
                    Protocol,
                    "the peer is not plancast, or only one side uses TLS"
                ));
            }
            if !greeted? {
                return Ok(false);
            }
            let answer = answer(self);
            self.unsent.extend(answer);
            self.answered = true;
        }
        Ok(stream.send(&mut self.unsent)?
            && stream.expect(&mut self.received, GREETING_BYTES + then)?)
    }
}

fn proof(
    credentials: &Credentials,
    role: &[u8; 6],
    client: &[u8],
    server: &[u8],
) -> Option<[u8; PROOF_BYTES]> {
    Some(
        blake3::keyed_hash(
            credentials.token.as_ref()?,
            &[role, client, server].concat(),
        )
        .into(),
    )
}

fn matches(expected: Option<[u8; PROOF_BYTES]>, shown: &[u8]) -> bool {
    // A `Hash` compares in constant time.
    expected.is_some_and(|expected| blake3::Hash::from(expected) == *shown)
}

fn is_trusted(stream: &Stream, expected: Option<[u8; PROOF_BYTES]>, shown: &[u8]) -> bool {
    stream.is_unix || stream.peer_is_certified() || matches(expected, shown)
}
