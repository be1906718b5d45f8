//! What a peer can do beyond the first release.
//!
//! Each side sends its bits beside Hello or Welcome, and a connection has those that both sent. A
//! peer drops fields that it does not know, so whatever would be misread without a feature waits
//! for the Welcome.

use std::ops::BitOr;

/// A set of features. A bit's meaning never changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Features(pub(crate) u64);

impl Features {
    pub(crate) const NONE: Self = Self(0);
    /// Mailboxes of format 2, and `Discard`.
    pub(crate) const MAILBOX_V2: Self = Self(1 << 0);
    pub(crate) const POOLS: Self = Self(1 << 1);
    pub(crate) const ATTEMPTS: Self = Self(1 << 2);
    pub(crate) const JOBS: Self = Self(1 << 3);
    pub(crate) const ABSENT_TIMEOUT: Self = Self(1 << 4);
    pub(crate) const WORKER_LIST: Self = Self(1 << 5);
    /// Reports tell of tasks that have started, and of absent workers.
    pub(crate) const PROGRESS: Self = Self(1 << 6);
    /// The writer answers `Pull`.
    pub(crate) const RELAY: Self = Self(1 << 7);
    /// Whoever gets chunks says so with `Received`.
    pub(crate) const RECEIPTS: Self = Self(1 << 8);
    /// All that this build has.
    pub(crate) const ALL: Self = Self((1 << 9) - 1);

    pub(crate) fn contains(self, other: Self) -> bool {
        other.without(self) == Self::NONE
    }

    pub(crate) fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// What a connection has if the peer sent `bits`.
    pub(crate) fn agreed_with(self, bits: u64) -> Self {
        Self(self.0 & bits)
    }

    /// Completes "its writer is too old to …" for one of these features.
    pub(crate) fn describe(self) -> &'static str {
        const PURPOSES: [(Features, &str); 6] = [
            (Features::MAILBOX_V2, "let a task read chosen partitions"),
            (Features::POOLS, "give a task to any free worker"),
            (Features::ATTEMPTS, "run a task again"),
            (Features::JOBS, "keep a job and its outputs between rounds"),
            (
                Features::ABSENT_TIMEOUT,
                "bound the wait for an absent worker",
            ),
            (Features::WORKER_LIST, "list its workers"),
        ];
        let found = PURPOSES.iter().find(|(feature, _)| self.contains(*feature));
        found.map_or("do what was asked", |(_, purpose)| purpose)
    }
}

impl BitOr for Features {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
