//! Changing the hash table's chains. The writers' lock orders the relaxed accesses.
//!
//! Linking and unlinking are one store each, so a chain is whole wherever a writer dies, and needs
//! no repair. `parts::Table` says how readers walk one meanwhile.

use crate::store::format::{Bucket, State, linked_index};
use crate::store::parts::{Entries, StoreFile, Table, mark_of};
use crate::sys::crash_point;
use crate::sys::records::Records;
use crate::sys::sync::{Relaxed, Release};
use crate::{Key, Result};

pub(crate) struct Chains {
    buckets: Records<Bucket>,
    entries: Entries,
    table: Table,
    file: StoreFile,
}

impl Chains {
    pub(crate) fn new(buckets: Records<Bucket>, entries: Entries, file: StoreFile) -> Self {
        Self {
            table: Table::new(buckets.clone(), file.clone()),
            buckets,
            entries,
            file,
        }
    }

    /// Puts an entry at the head of its key's chain.
    #[inline(always)]
    pub(crate) fn link(&self, index: usize, key: Key) {
        let entry = self.entries.record(index);
        let bucket = self.table.bucket_of(key);
        let Bucket { head, marks, .. } = &self.buckets[bucket];

        // The ledger comes first, so that `unlink` finds the chain whichever step was the last.
        entry.mark.store(mark_of(key), Relaxed);
        let ledger = self.entries.ledger(index);
        ledger.bucket.store(bucket as u32 + 1, Relaxed);
        crash_point!("link.bucket");

        entry.next.store(head.load(Relaxed), Release); // Pairs with the walk in `find_where`.
        crash_point!("link.next");
        marks.store(marks.load(Relaxed) | mark_of(key), Relaxed);
        crash_point!("link.marked");
        head.store(index as u32 + 1, Release); // Pairs with the walk in `find_where`.
        crash_point!("link.head");
    }

    /// Takes an entry out of its chain, if it is in one. After a kill, the next call finishes it.
    pub(crate) fn unlink(&self, index: usize) {
        let ledger = self.entries.ledger(index);
        let Some(bucket) = self.buckets.get(linked_index(ledger.bucket.load(Relaxed))) else {
            return;
        };

        // The walk goes on to the end, to gather the marks of the entries that stay.
        let mut previous = &bucket.head;
        let mut marks = 0;
        for _ in 0..self.entries.len() {
            let mut link = previous.load(Relaxed);
            if linked_index(link) == index {
                link = self.entries.record(index).next.load(Relaxed);
                previous.store(link, Release); // Pairs with `find_where`.
                crash_point!("unlink.chain");
            }
            let Some((_, other)) = self.entries.follow(link) else {
                break;
            };
            marks |= other.mark.load(Relaxed);
            previous = &other.next;
        }
        bucket.marks.store(marks, Relaxed);
        crash_point!("unlink.unmarked");

        let sequence = bucket.sequence.load(Relaxed).wrapping_add(1);
        bucket.sequence.store(sequence, Release); // Pairs with the first load in `find_where`.
        crash_point!("unlink.sequence");
        ledger.bucket.store(0, Relaxed);
        crash_point!("unlink.done");
    }

    /// Verifies that every chain ends and holds only its own keys, and that every published entry is
    /// in one.
    pub(crate) fn check(&self) -> Result<()> {
        let mut is_linked = vec![false; self.entries.len()];
        for (number, bucket) in self.buckets.iter().enumerate() {
            let mut link = bucket.head.load(Relaxed);
            while link != 0 {
                let Some((index, entry)) = self.entries.follow(link) else {
                    let what = format!("bucket {number} links past the table");
                    return Err(self.file.damaged(&what));
                };
                self.file.require(
                    !is_linked[index],
                    format_args!("entry {index} is linked twice"),
                )?;
                is_linked[index] = true;
                self.check_member(number, index)?;
                link = entry.next.load(Relaxed);
            }
        }

        for (index, is_linked) in is_linked.into_iter().enumerate() {
            self.file.require(
                is_linked || self.entries.word(index).state() != State::Live,
                format_args!("entry {index} is in no chain"),
            )?;
        }
        Ok(())
    }

    fn check_member(&self, bucket: usize, index: usize) -> Result<()> {
        let key = self.entries.key(index);
        let noted_bucket = linked_index(self.entries.ledger(index).bucket.load(Relaxed));
        self.file.require(
            self.table.bucket_of(key) == bucket && noted_bucket == bucket,
            format_args!("entry {index} is in the wrong chain"),
        )?;

        let mark = self.entries.record(index).mark.load(Relaxed);
        self.file.require(
            mark == mark_of(key) && self.buckets[bucket].marks.load(Relaxed) & mark != 0,
            format_args!("entry {index} is not marked in its bucket"),
        )
    }
}
