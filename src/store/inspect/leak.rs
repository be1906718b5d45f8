//! Comparing the memory that the file really takes with what its records account for.

use crate::Result;
use crate::store::format::{Phase, State};
use crate::store::mapped::MappedStore;
use crate::store::parts::{Extent, Padding};
use crate::sys::file;

/// One measurement can miss a range that was taken before it, and is recorded and backed during it.
/// A leak shows in every one.
const MEASUREMENTS: usize = 4;

/// The memory of the file that belongs to no entry and no outcome. It takes no lock.
pub(super) fn leaked_bytes(store: &MappedStore) -> Result<u64> {
    // Other file systems charge a file for its metadata and for their own guesses.
    if !file::is_on_tmpfs(store.file.as_file()) {
        return Ok(0);
    }

    let mut leaked = u64::MAX;
    for _ in 0..MEASUREMENTS {
        leaked = leaked.min(measure(store)?);
        if leaked == 0 {
            break;
        }
    }
    Ok(leaked)
}

/// The records are read before the file's size: a range is punched before its record goes.
fn measure(store: &MappedStore) -> Result<u64> {
    let unit = store.tail.unit();
    let taken_before = store.tail.taken_up_to();

    let mut accounted = store.tail.start().next_multiple_of(unit);
    for (extent, padding) in overflow_entries(store).chain(long_outcomes(store)) {
        let range = store.tail.range_of(extent, padding);
        // An extent from before a remount with huge pages can start in the middle of one.
        let from_page_start = Extent {
            len: (range.end - range.start).saturating_add(extent.offset % unit),
            ..extent
        };
        accounted = accounted.saturating_add(from_page_start.rounded_len(unit));
    }

    let backed = file::backed_bytes(store.file.as_file())?;
    let taken_since = store.tail.taken_up_to().saturating_sub(taken_before);
    Ok(backed.saturating_sub(accounted.saturating_add(taken_since)))
}

fn overflow_entries(store: &MappedStore) -> impl Iterator<Item = (Extent, Padding)> {
    let has_bytes = |index: &usize| {
        let word = store.entries.word(*index);
        word.state() != State::Free && word.has_record()
    };
    (0..store.entries.len())
        .filter(has_bytes)
        .map(|index| (store.entries.extent(index), store.entries.padding(index)))
        .filter(|(extent, _)| store.tail.contains(*extent))
}

fn long_outcomes(store: &MappedStore) -> impl Iterator<Item = (Extent, Padding)> {
    store.slots.used().filter_map(|slot| {
        let word = store.inboxes.word(slot);
        if word.phase() == Phase::Idle {
            return None;
        }
        store.inboxes.long_outcome(slot, word)
    })
}
