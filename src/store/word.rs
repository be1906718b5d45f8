//! The packed words of entries and slots. Each changes as a whole, so that a kill leaves either
//! the old meaning or the new.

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
    pub(super) fn is_remembered(self) -> bool {
        !matches!(self, Self::Blank | Self::Withdrawn)
    }

    /// Whether a new publish may take the key.
    pub(super) fn is_replaceable(self) -> bool {
        matches!(
            self,
            Self::Blank | Self::Withdrawn | Self::WriterDied | Self::Abandoned
        )
    }

    /// Whether it is final. A cancel replaces any other, so that those who still hold a view of a
    /// consumed entry can see it, but the first such cause stands.
    pub(super) fn is_verdict(self) -> bool {
        matches!(self, Self::Finished | Self::Cancelled | Self::Failed)
    }
}

/// An entry's word: state in bits 0–2, cause 3–6, flags 7–11, writer's slot 12–27, and generation
/// 28–63. A stale copy could match again only after 2³⁶ reuses of that one entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Word(pub(super) u64);

impl Word {
    /// Views need no claim, and only the writer ends the entry.
    pub(super) const LEASED: u64 = 1 << 7;
    /// The entry closes when its writer goes.
    pub(super) const BOUND: u64 = 1 << 8;
    /// It has named claims.
    pub(super) const NAMED: u64 = 1 << 9;
    /// Rounds may hold it.
    pub(super) const PLAN: u64 = 1 << 10;
    /// It holds a plan, through its link in `Segment::plans`.
    pub(super) const ROUND: u64 = 1 << 11;

    #[inline]
    pub(super) fn state(self) -> State {
        match self.0 & 7 {
            0 => State::Free,
            1 => State::Init,
            2 => State::Reserved,
            3 => State::Live,
            _ => State::Closed,
        }
    }

    #[inline]
    pub(super) fn cause(self) -> Cause {
        Cause::ALL
            .get((self.0 >> 3 & 15) as usize)
            .copied()
            .unwrap_or(Cause::Blank)
    }

    #[inline]
    pub(super) fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }

    pub(super) fn writer(self) -> usize {
        (self.0 >> 12 & 0xffff) as usize
    }

    #[inline]
    pub(super) fn generation(self) -> u64 {
        self.0 >> 28
    }

    pub(super) fn is_open(self) -> bool {
        matches!(self.state(), State::Reserved | State::Live)
    }

    /// Whether the record was completely written in this generation.
    pub(super) fn has_record(self) -> bool {
        self.is_open() || self.cause() != Cause::Blank
    }

    pub(super) fn next_generation(self, writer: usize, flags: u64) -> Self {
        Self((self.generation() + 1) << 28 | (writer as u64) << 12 | flags | State::Init as u64)
    }

    pub(super) fn with_state(self, state: State) -> Self {
        Self(self.0 & !7 | state as u64)
    }

    pub(super) fn with_cause(self, cause: Cause) -> Self {
        Self(self.0 & !(15 << 3) | (cause as u64) << 3)
    }
}

/// A slot's word: flags in bits 0–7, and above them the incarnation, which each attach increments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SlotWord(pub(super) u64);

impl SlotWord {
    /// Attached, or dead and not yet reaped.
    pub(super) const DIRTY: u64 = 1;
    pub(super) const WRITER: u64 = 1 << 1;
    /// Reaping leaves these two set, so on a clean slot they mean that the owner died.
    pub(super) const OWNS_STORE: u64 = 1 << 2;
    pub(super) const OWNS_SESSION: u64 = 1 << 3;
    pub(super) const OWNS: u64 = Self::OWNS_STORE | Self::OWNS_SESSION;

    pub(super) fn has(self, flags: u64) -> bool {
        self.0 & flags != 0
    }

    pub(super) fn incarnation(self) -> u64 {
        self.0 >> 8 & 0xffff_ffff_ffff
    }

    pub(super) fn next_incarnation(self, flags: u64) -> Self {
        Self((self.incarnation() + 1) << 8 | Self::DIRTY | flags)
    }
}
