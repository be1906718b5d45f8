//! The bytes of a store's file: its header, its records and their packed words.

mod entry_word;
mod geometry;
mod inbox_word;
mod records;
mod signal;
mod slot_word;

pub(crate) use entry_word::{Cause, EntryWord, State};
pub(super) use geometry::{
    Array, BLOCK_BYTES, Geometry, HEADER_BYTES, Limits, MAGIC, REGION_ALIGNMENT,
};
pub(super) use inbox_word::{InboxWord, Phase};
pub(crate) use records::INLINE_OUTCOME_BYTES;
pub(super) use records::{
    AllocatorState, Bits, Bucket, CheckMark, Entry, Inbox, Ledger, REASON_BYTES, Reason, Slot,
    Status, Totals, linked_index, load_bytes, set_bits, store_bytes,
};
pub(crate) use signal::WAIT_SLICE;
pub(super) use signal::{Signal, WAKE_GROUP_SIZE, WakeGroup};
pub(super) use slot_word::SlotWord;
