//! How much one turn of the writer may do before the connections get theirs.
//!
//! The core has no clock, so it counts work in bytes copied. Each kind of work does one piece before
//! it asks, so that none can starve another.

/// About a millisecond of copying.
const TURN_BYTES: usize = 2 << 20;
/// What a call under the writers' lock counts as: a few microseconds.
const CALL_BYTES: usize = 8 << 10;
/// What reading one key or one inbox counts as.
const LOOK_BYTES: usize = 512;

#[derive(Debug, Default)]
pub(crate) struct Budget {
    spent_bytes: usize,
}

impl Budget {
    pub(crate) fn is_spent(&self) -> bool {
        self.spent_bytes >= TURN_BYTES
    }

    pub(crate) fn count_bytes(&mut self, bytes: usize) {
        self.spent_bytes += bytes;
    }

    pub(crate) fn count_call(&mut self) {
        self.spent_bytes += CALL_BYTES;
    }

    /// Taking room for a content backs its first huge page, which is quicker than copying one.
    pub(crate) fn count_room(&mut self, len: u64) {
        self.spent_bytes += CALL_BYTES + len.min(TURN_BYTES as u64) as usize / 4;
    }

    pub(crate) fn count_look(&mut self) {
        self.spent_bytes += LOOK_BYTES;
    }
}
