//! The packed word of an entry. It changes as a whole, so that a kill leaves either the old meaning
//! or the new.

/// An entry's states, in the only order in which it passes through them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// Owns no bytes. Until it is recycled, it is its key's tombstone.
    Free,
    /// A writer is filling in the record.
    Init,
    /// A writer is filling in the bytes.
    Reserved,
    Live,
    /// Gives no new views, and waits for its holders.
    Closed,
}

/// Why an entry closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// It has not closed, was never used, or closed while INIT, with its record half written.
    Blank,
    /// Its memory could not be had. It leaves no tombstone, so that the writer can try again.
    Withdrawn,
    Consumed,
    LeaseEnded,
    Expired,
    Finished,
    WriterDied,
    /// Its writer dropped the reservation.
    Abandoned,
    Cancelled,
    Failed,
}

impl Cause {
    const ALL: [Self; 10] = [
        Self::Blank,
        Self::Withdrawn,
        Self::Consumed,
        Self::LeaseEnded,
        Self::Expired,
        Self::Finished,
        Self::WriterDied,
        Self::Abandoned,
        Self::Cancelled,
        Self::Failed,
    ];

    /// Whether it leaves a tombstone.
    pub(crate) fn is_remembered(self) -> bool {
        !matches!(self, Self::Blank | Self::Withdrawn)
    }

    /// Whether a new publish may take the key.
    pub(crate) fn is_replaceable(self) -> bool {
        matches!(
            self,
            Self::Blank | Self::Withdrawn | Self::WriterDied | Self::Abandoned
        )
    }

    /// Whether it is final. A cancel replaces any other, so that those who still hold a view of a
    /// consumed entry can see it, but the first such cause stands.
    pub(crate) fn is_verdict(self) -> bool {
        matches!(self, Self::Finished | Self::Cancelled | Self::Failed)
    }
}

/// An entry's word: state in bits 0–2, cause 3–6, flags 7–11, writer's slot 12–27, and generation
/// 28–63. A stale copy could match again only after 2³⁶ reuses of that one entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EntryWord(pub(crate) u64);

impl EntryWord {
    /// Views need no claim. Only its writer ends the entry, unless it [is cached](Self::is_cached).
    pub(crate) const LEASED: u64 = 1 << 7;
    /// The entry closes when its writer goes.
    pub(crate) const BOUND: u64 = 1 << 8;
    /// It has named claims.
    pub(crate) const NAMED: u64 = 1 << 9;
    /// Rounds may hold it.
    pub(crate) const PLAN: u64 = 1 << 10;
    /// It holds a plan, through its link in the array of plan links.
    pub(crate) const ROUND: u64 = 1 << 11;

    #[inline]
    pub(crate) fn state(self) -> State {
        match self.0 & 7 {
            0 => State::Free,
            1 => State::Init,
            2 => State::Reserved,
            3 => State::Live,
            _ => State::Closed,
        }
    }

    #[inline]
    pub(crate) fn cause(self) -> Cause {
        Cause::ALL
            .get((self.0 >> 3 & 15) as usize)
            .copied()
            .unwrap_or(Cause::Blank)
    }

    #[inline]
    pub(crate) fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }

    #[cfg(feature = "dispatch")]
    pub(crate) fn flags(self) -> u64 {
        self.0 & (Self::LEASED | Self::BOUND | Self::NAMED | Self::PLAN | Self::ROUND)
    }

    /// Whether the entry belongs to the cache: its lease is no writer's, and anyone may end it.
    pub(crate) fn is_cached(self) -> bool {
        self.has(Self::LEASED) && !self.has(Self::BOUND)
    }

    pub(crate) fn writer(self) -> usize {
        (self.0 >> 12 & 0xffff) as usize
    }

    #[inline]
    pub(crate) fn generation(self) -> u64 {
        self.0 >> 28
    }

    pub(crate) fn is_open(self) -> bool {
        matches!(self.state(), State::Reserved | State::Live)
    }

    /// Whether the record was completely written in this generation.
    pub(crate) fn has_record(self) -> bool {
        self.is_open() || self.cause() != Cause::Blank
    }

    pub(crate) fn next_generation(self, writer: usize, flags: u64) -> Self {
        Self((self.generation() + 1) << 28 | (writer as u64) << 12 | flags | State::Init as u64)
    }

    pub(crate) fn with_state(self, state: State) -> Self {
        Self(self.0 & !7 | state as u64)
    }

    pub(crate) fn with_cause(self, cause: Cause) -> Self {
        Self(self.0 & !(15 << 3) | (cause as u64) << 3)
    }
}
