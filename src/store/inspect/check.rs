//! The store's invariants, as code. The chains and the allocator have their own.
//!
//! It runs under the writers' lock, so records, chains and the allocator stand still, and relaxed
//! loads suffice. Readers go on, but they only move entries towards FREE and set their own bits.

use std::sync::Arc;

use super::leak::leaked_bytes;
use crate::store::attachment::{Attachment, Pace, Purpose};
use crate::store::format::{BLOCK_BYTES, EntryWord, SlotWord, State};
use crate::store::mapped::MappedStore;
use crate::sys::file;
use crate::sys::sync::{Acquire, fence};
use crate::{Deadline, Result};

pub(crate) fn check(store: &Arc<MappedStore>, deadline: Deadline) -> Result<()> {
    let attachment = Attachment::new(store, Purpose::Writer(Pace::AtOnce))?;
    attachment.sweeper().sweep();

    let guard = attachment.lock(deadline)?;
    guard.chains().check()?;
    for index in 0..store.entries.len() {
        check_holders(store, index)?;
        check_entry(store, index)?;
    }
    guard.allocator().check_queue()?;
    guard.allocator().check_memory()?;

    let leaked = leaked_bytes(store)?;
    store.file.require(
        leaked == 0,
        format_args!("its file takes {leaked} bytes of memory that belong to no entry"),
    )
}

/// Only attached slots hold an entry.
fn check_holders(store: &MappedStore, index: usize) -> Result<()> {
    for slot in store.entries.holders(index) {
        store.file.require(
            slot < store.slots.len(),
            format_args!("entry {index} is held by slot {slot}, which does not exist"),
        )?;

        // The holder may have let go and detached since its bit was read.
        let before = store.slots.word(slot);
        let is_still_held = store.entries.has_holder(index, slot);
        fence(Acquire); // Pairs with the release in `Slots::occupy`, through the pinner's fence.
        let was_detached = !before.has(SlotWord::DIRTY) && store.slots.word(slot) == before;
        store.file.require(
            !(is_still_held && was_detached),
            format_args!("entry {index} is held by slot {slot}, which is not attached"),
        )?;
    }
    Ok(())
}

fn check_entry(store: &MappedStore, index: usize) -> Result<()> {
    let word = store.entries.word(index);
    if word.state() == State::Free {
        return Ok(());
    }
    store.file.require(
        store.lock.hints().is_in_use(index),
        format_args!("entry {index} is in use but counted as free"),
    )?;

    if word.has_record() {
        check_extent(store, index, word)?;
        check_plan_link(store, index, word)?;
    }
    Ok(())
}

/// An entry's bytes are in the arena or in the part of the tail that has been taken, and once they
/// are published, in the file.
fn check_extent(store: &MappedStore, index: usize, word: EntryWord) -> Result<()> {
    let extent = store.entries.extent(index);
    if store.arena.locate(extent).is_some() {
        return Ok(());
    }

    let end = extent.offset.saturating_add(extent.len);
    let is_in_tail = store.tail.contains(extent) && end <= store.tail.taken_up_to();
    store.file.require(
        is_in_tail && extent.offset.is_multiple_of(BLOCK_BYTES),
        format_args!("entry {index} is out of bounds"),
    )?;
    store.file.require(
        word.state() != State::Live || end <= file::metadata(store.file.as_file())?.len(),
        format_args!("entry {index} runs past the end of the file"),
    )
}

/// Rounds, and nothing else, link to a published plan.
fn check_plan_link(store: &MappedStore, index: usize, word: EntryWord) -> Result<()> {
    let entries = &store.entries;
    store.file.require(
        (entries.plan_link(index) != 0) == word.has(EntryWord::ROUND),
        format_args!("entry {index} has the wrong plan link"),
    )?;

    // The round may have been freed since its word was read, and then its plan.
    let Some(plan) = entries.plan_of(index, word) else {
        return Ok(());
    };
    store.file.require(
        entries.is_published_plan(plan) || entries.word(index).state() == State::Free,
        format_args!("round {index} has lost its plan"),
    )
}
