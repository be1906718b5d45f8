//! The packed word of a slot.

/// A slot's word: flags in bits 0–7, and above them the incarnation, which each attach increments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SlotWord(pub(crate) u64);

impl SlotWord {
    /// Attached, or dead and not yet reaped.
    pub(crate) const DIRTY: u64 = 1;
    pub(crate) const WRITER: u64 = 1 << 1;
    /// Reaping leaves these two set, so on a clean slot they mean that the owner died.
    pub(crate) const OWNS_STORE: u64 = 1 << 2;
    pub(crate) const OWNS_SESSION: u64 = 1 << 3;
    pub(crate) const OWNS: u64 = Self::OWNS_STORE | Self::OWNS_SESSION;
    /// A worker that understands today's tasks. Those of version 0.1 leave it clear, and may set bit 4.
    pub(crate) const CURRENT_WORKER: u64 = 1 << 5;

    /// Whether it has any of `flags`.
    pub(crate) fn has(self, flags: u64) -> bool {
        self.0 & flags != 0
    }

    pub(crate) fn incarnation(self) -> u64 {
        self.0 >> 8 & 0xffff_ffff_ffff
    }

    pub(crate) fn next_incarnation(self, flags: u64) -> Self {
        Self((self.incarnation() + 1) << 8 | Self::DIRTY | flags)
    }
}
