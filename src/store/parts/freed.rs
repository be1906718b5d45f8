//! The hints by which whoever frees an entry tells the allocator, without taking its lock.

use super::file::StoreFile;
use crate::store::format::{Signal, set_bits};
use crate::sys::crash_point;
use crate::sys::records::Records;
use crate::sys::sync::{Acquire, AtomicU64, Relaxed, Release};

/// The words of hints in a cache line.
const LINE_WORDS: usize = 8;

/// A bit for each entry that may have been freed since the allocator last looked.
#[derive(Clone)]
pub(crate) struct Freed {
    hints: Records<AtomicU64>,
    file: StoreFile,
}

impl Freed {
    pub(crate) fn new(hints: Records<AtomicU64>, file: StoreFile) -> Self {
        Self { hints, file }
    }

    /// Raised whenever an entry is offered.
    #[inline]
    pub(crate) fn signal(&self) -> &Signal {
        &self.file.status().space
    }

    /// The word that has an entry's hint.
    #[inline]
    pub(crate) fn word_of(&self, index: usize) -> &AtomicU64 {
        &self.hints[index / 64]
    }

    /// Tells the allocator, and whoever waits for space, that an entry is FREE.
    #[inline]
    pub(crate) fn offer(&self, index: usize) {
        // Release: pairs with the swap in `drain_words`, which then sees the FREE word.
        self.word_of(index).fetch_or(1 << (index % 64), Release);
        crash_point!("free.offered");
        self.signal().raise();
    }

    /// Clears the hints, and hands the index of each, unchecked, to `collect`.
    #[inline]
    pub(crate) fn drain(&self, collect: impl Fn(usize)) {
        // Nearly all the hints are clear, so they are tested a cache line at a time.
        let (lines, rest) = self.hints.as_chunks::<LINE_WORDS>();
        for (number, line) in lines.iter().enumerate() {
            if union(line) != 0 {
                drain_words(number * LINE_WORDS, line, &collect);
            }
        }
        if union(rest) != 0 {
            drain_words(lines.len() * LINE_WORDS, rest, &collect);
        }
    }
}

/// Kept out of line, so that the scan of the clear hints has all the registers.
#[inline(never)]
fn drain_words(first_word: usize, words: &[AtomicU64], collect: &impl Fn(usize)) {
    for (word_index, word) in (first_word..).zip(words) {
        if word.load(Relaxed) == 0 {
            continue;
        }
        let hints = word.swap(0, Acquire); // Pairs with the release in `offer`.
        crash_point!("collect.hints");
        for index in set_bits(word_index, hints) {
            collect(index);
        }
    }
}

/// Relaxed: a hint that is missed now is found next time, and its signal says when.
#[inline]
fn union(words: &[AtomicU64]) -> u64 {
    words.iter().fold(0, |any, word| any | word.load(Relaxed))
}
