//! A hold on one entry, which ends when it is dropped.

use std::sync::Arc;

use super::presence::Attachment;
use crate::store::format::{EntryWord, State};
use crate::store::parts::EntryRef;
use crate::sys::sync::{SeqCst, fence};

/// Keeps an entry from being freed. Dropping it unpins and settles.
#[derive(Debug)]
pub(crate) struct Pin {
    attachment: Arc<Attachment>,
    index: usize,
    word: EntryWord,
}

impl Pin {
    /// Pins an entry if its word is still `word`.
    #[inline(always)]
    pub(crate) fn new(
        attachment: &Arc<Attachment>,
        index: usize,
        word: EntryWord,
        now_ms: u64,
    ) -> Option<Self> {
        let pin = Self::unconfirmed(attachment, index, word, now_ms);
        fence(SeqCst); // Pairs with the fences in `settle` and `advance`.
        if attachment.store.entries.word(index) == word {
            Some(pin)
        } else {
            None
        }
    }

    /// Pins one generation of an entry if it is LIVE.
    #[inline(always)]
    pub(crate) fn live(attachment: &Arc<Attachment>, entry: EntryRef) -> Option<Self> {
        let word = attachment.store.entries.live_word(entry)?;
        // A LIVE word changes only by closing, so a failed pin is final.
        Self::new(attachment, entry.index, word, attachment.clock.now_ms())
    }

    /// Sets the handle's bit, without a look at the entry. The caller sees to it that it has `word`.
    #[inline(always)]
    pub(super) fn unconfirmed(
        attachment: &Arc<Attachment>,
        index: usize,
        word: EntryWord,
        now_ms: u64,
    ) -> Self {
        attachment.holder.hold(&attachment.store, index, now_ms);
        Self {
            attachment: Arc::clone(attachment),
            index,
            word,
        }
    }

    /// Another hold on the same entry, which this one keeps from being freed meanwhile.
    pub(crate) fn duplicate(&self) -> Self {
        let now_ms = self.attachment.clock.now_ms();
        Self::unconfirmed(&self.attachment, self.index, self.word, now_ms)
    }

    #[inline]
    pub(crate) fn attachment(&self) -> &Arc<Attachment> {
        &self.attachment
    }

    #[inline]
    pub(crate) fn entry(&self) -> EntryRef {
        EntryRef::new(self.index, self.word)
    }

    /// The entry's word when it was pinned.
    #[inline]
    pub(crate) fn word(&self) -> EntryWord {
        self.word
    }

    #[inline]
    pub(super) fn was_live(&self) -> bool {
        self.word.state() == State::Live
    }

    /// Whether the entry has closed, and this is the only hold on it. Then it stays so.
    #[cfg(feature = "dispatch")]
    pub(crate) fn is_last(&self) -> bool {
        let attachment = &*self.attachment;
        let entries = &attachment.store.entries;
        if !self.was_live() || entries.word(self.index).state() != State::Closed {
            return false;
        }

        fence(SeqCst); // Pairs with the fence in `new`: we see a pinner's bit, or it sees CLOSED.
        entries.is_held_only_by(self.index, attachment.slot())
            && attachment.holder.count(self.index) == 1
    }

    /// Takes a claim, or needs none because the entry is leased.
    #[inline]
    pub(crate) fn claim(&self, name: Option<u32>) -> bool {
        self.word.has(EntryWord::LEASED) || self.take_claim(name)
    }

    #[inline]
    pub(crate) fn take_claim(&self, name: Option<u32>) -> bool {
        let entries = &self.attachment.store.entries;
        entries.take_claim(self.index, self.word, name)
    }
}

impl Drop for Pin {
    #[inline(always)]
    fn drop(&mut self) {
        let attachment = &*self.attachment;
        if attachment.is_inherited() {
            return;
        }
        attachment.holder.release(&attachment.store, self.index);
        attachment.settler().settle(self.index);
    }
}
