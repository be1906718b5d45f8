use std::fmt;
use std::str::FromStr;

use crate::error::error;
use crate::{Error, Result};

/// What names an entry: one round of a query, or a digest of the content.
///
/// A round's key is used once. It is written `session.query.round`, with `origin.` in front unless
/// the origin is 0. A digest is written as 64 hexadecimal digits. The entry with one group's tasks is
/// shown with `/group` behind its round's key, and that text is read as the round's key.
///
/// ```
/// use plancast::Key;
///
/// assert_eq!("7.1.0".parse::<Key>()?, Key::new(7, 1, 0));
/// assert_eq!(Key::new(7, 1, 0).with_origin(42).to_string(), "42.7.1.0");
/// # Ok::<(), plancast::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    /// A digest; or origin, session, query, and the round with its group plus 1 in the upper half.
    pub(crate) words: [u64; 4],
    pub(crate) is_digest: bool,
}

impl Key {
    /// The key of one round of a query, with origin 0.
    pub const fn new(session: u64, query: u64, round: u32) -> Self {
        Self {
            words: [0, session, query, round as u64],
            is_digest: false,
        }
    }

    /// Sets the origin: a number for one life of a coordinator, so that after a restart it can
    /// reuse its session numbers and inherit nothing. A digest has none, and is left as it is.
    #[must_use]
    pub const fn with_origin(mut self, origin: u64) -> Self {
        if !self.is_digest {
            self.words[0] = origin;
        }
        self
    }

    /// The key of content with this digest. The caller vouches that equal digests mean equal
    /// bytes; in return the key may be published any number of times.
    pub fn from_digest(digest: [u8; 32]) -> Self {
        let (chunks, _) = digest.as_chunks();
        Self {
            words: std::array::from_fn(|i| u64::from_be_bytes(chunks[i])),
            is_digest: true,
        }
    }

    /// The digest that it was [made from](Self::from_digest); `None` for a round's key.
    pub fn digest(self) -> Option<[u8; 32]> {
        let bytes = std::array::from_fn(|i| self.words[i / 8].to_be_bytes()[i % 8]);
        self.is_digest.then_some(bytes)
    }

    /// Whether it names content rather than a round.
    pub fn is_digest(self) -> bool {
        self.is_digest
    }

    /// Its origin and session; `None` for a digest.
    pub fn session(self) -> Option<Session> {
        self.parts()
            .map(|(origin, number, ..)| Session { origin, number })
    }

    /// Its query's number; `None` for a digest.
    pub fn query(self) -> Option<u64> {
        self.parts().map(|(_, _, query, _)| query)
    }

    /// Its round's number; `None` for a digest.
    pub fn round(self) -> Option<u32> {
        self.parts().map(|(.., round)| round)
    }

    /// Origin, session, query and round.
    pub(crate) fn parts(self) -> Option<(u64, u64, u64, u32)> {
        if self.is_digest {
            return None;
        }

        let [origin, session, query, round] = self.words;
        Some((origin, session, query, round as u32))
    }

    /// The key of the entry that carries the tasks of one group of this round.
    #[cfg(feature = "dispatch")]
    pub(crate) fn for_group(mut self, group: u32) -> Self {
        self.words[3] |= u64::from(group.saturating_add(1)) << 32;
        self
    }

    /// Undoes `for_group`.
    pub(crate) fn of_round(self) -> Self {
        let Some((origin, session, query, round)) = self.parts() else {
            return self;
        };
        Self::new(session, query, round).with_origin(origin)
    }

    /// Part of the store's format: every build must pick the same bucket.
    #[inline]
    pub(crate) fn bucket_hash(self) -> u64 {
        self.words.iter().fold(0, |hash, word| {
            let mixed = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            mixed ^ (mixed >> 32)
        })
    }
}

/// What the keys of one client session share: an origin and a session number.
///
/// ```
/// use plancast::{Key, Session};
///
/// let key = Key::new(7, 1, 0).with_origin(42);
/// assert_eq!(key.session(), Some(Session::new(7).with_origin(42)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Session {
    origin: u64,
    number: u64,
}

impl Session {
    /// The session with this number, and origin 0.
    pub const fn new(number: u64) -> Self {
        Self { origin: 0, number }
    }

    /// Sets the [origin](Key::with_origin).
    #[must_use]
    pub const fn with_origin(self, origin: u64) -> Self {
        Self { origin, ..self }
    }

    /// Its origin.
    pub const fn origin(self) -> u64 {
        self.origin
    }

    /// Its number.
    pub const fn number(self) -> u64 {
        self.number
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((origin, session, query, round)) = self.parts() else {
            for word in self.words {
                write!(f, "{word:016x}")?;
            }
            return Ok(());
        };

        if origin != 0 {
            write!(f, "{origin}.")?;
        }
        write!(f, "{session}.{query}.{round}")?;

        // The group is stored plus 1, so 0 means none.
        match self.words[3] >> 32 {
            0 => Ok(()),
            group => write!(f, "/{}", group - 1),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Key {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text.trim()).ok_or_else(|| {
            error!(
                InvalidInput,
                "{text:?} is not a key; write session.query.round, such as 7.1.0, or \
                 origin.session.query.round, in whole numbers with a round below 2^32"
            )
        })
    }
}

fn parse(text: &str) -> Option<Key> {
    if text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        let word = |i: usize| u64::from_str_radix(&text[i * 16..][..16], 16).ok();
        return Some(Key {
            words: [word(0)?, word(1)?, word(2)?, word(3)?],
            is_digest: true,
        });
    }

    // A group has to be a number, and is then left out.
    let (text, group) = text.split_once('/').unwrap_or((text, "0"));
    group.parse::<u32>().ok()?;

    let numbers: Vec<u64> = text
        .splitn(5, '.')
        .map(|n| n.parse().ok())
        .collect::<Option<_>>()?;
    let (origin, session, query, round) = match numbers[..] {
        [session, query, round] => (0, session, query, round),
        [origin, session, query, round] => (origin, session, query, round),
        _ => return None,
    };
    Some(Key::new(session, query, round.try_into().ok()?).with_origin(origin))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_reads_back_from_its_text() {
        let digest = Key::from_digest(std::array::from_fn(|i| i as u8));
        assert!(digest.to_string().starts_with("000102"));
        for key in [
            Key::new(0, 0, 0),
            Key::new(u64::MAX, 2, u32::MAX).with_origin(9),
            digest,
        ] {
            assert_eq!(key.to_string().parse::<Key>().unwrap(), key);
        }
    }

    #[test]
    fn the_key_of_a_group_reads_as_its_rounds() {
        assert_eq!(
            "9.7.1.0/3".parse::<Key>().unwrap(),
            Key::new(7, 1, 0).with_origin(9)
        );
        for text in ["7.1.0/", "7.1.0/x", "7.1.0/1/2", "7.1/0"] {
            assert!(text.parse::<Key>().is_err(), "{text}");
        }
    }

    #[test]
    fn other_text_is_refused() {
        for text in [
            "",
            "7",
            "7.1",
            "7.1.x",
            "1.2.3.4.5",
            "7.1.4294967296",
            "-7.1.0",
            "7..0",
        ] {
            assert_eq!(
                text.parse::<Key>().unwrap_err().kind(),
                crate::ErrorKind::InvalidInput
            );
        }
    }
}
